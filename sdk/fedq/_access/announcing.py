"""Telling the service of a site. The broker keeps the news for one that is not running."""

import secrets

from fedq_common.transport.interface import LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import unreachable
from fedq_protos.site_changes import SITE_CHANGES, SiteChange
from fedq_protos.wire import encode


async def announce(broker: str, site: str, *, is_served: bool) -> str:
    """What to tell the administrator, whose user may have rights on the HTTP API alone."""
    transport = RabbitTransport(broker)
    try:
        link = await transport.coordinator_link(f"sites-{secrets.token_hex(8)}", [SITE_CHANGES])
        try:
            await link.send_task(SITE_CHANGES, encode(SiteChange(site=site, is_served=is_served)))
            await link.delete_inbox()
        finally:
            await link.close()
    except LinkLost as error:
        untold = f"The service was not told: {unreachable(transport.address, error)}."
        if is_served:
            return f"{untold} Mend that and repeat this command, or start it with `--site {site}`."
        return f"{untold} It will go on listing the site."
    if is_served:
        return f"Jobs that are submitted to the service can now use {site}."
    return f"The service no longer takes jobs for it, unless started with `--site {site}`."
