"""Which private sites the service's runs may use."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import structlog
from pydantic import TypeAdapter, ValidationError

from fedq_common.concurrency import in_thread, within
from fedq_common.errors import InvalidInput, one_line
from fedq_common.files import replacing, sync
from fedq_common.transport.interface import Delivery, LinkLost, Transport
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_protos.names import POOL, SiteName
from fedq_protos.site_changes import SITE_CHANGES, SiteChange
from fedq_protos.wire import BadMessage, decode

log = structlog.get_logger()

_START_SECONDS = 10
_RETRY_SECONDS = 2
_NAMES = TypeAdapter(set[SiteName])


class ServedSites:
    """Those that the command names, and those that `fedq site add` has announced.

    A change is on disk before the broker forgets it.
    """

    def __init__(self, named: Iterable[str], state: Path, monitor: Monitor) -> None:
        self._named, self._file, self._monitor = set(named), state / "sites.json", monitor
        self._has_tried = asyncio.Event()
        try:
            self._added = _NAMES.validate_json(
                self._file.read_bytes() if self._file.exists() else "[]"
            )
        except ValidationError:
            raise InvalidInput(
                f"{self._file} is damaged; delete it, and repeat `fedq site add` for each site"
            ) from None
        self._show()

    @property
    def names(self) -> list[str]:
        return sorted((self._named | self._added) - {POOL})

    async def start_following(self, transport: Transport, background: asyncio.TaskGroup) -> None:
        """Returns once the changes that were waiting have been made, or could not be fetched."""
        background.create_task(self._keep_following(transport))
        with suppress(TimeoutError):
            await within(_START_SECONDS, self._has_tried.wait())

    async def _keep_following(self, transport: Transport) -> NoReturn:
        """The service goes on without news of sites, as when the broker limits its connections."""
        while True:
            try:
                await self._follow(transport)
            except LinkLost as error:
                if not self._has_tried.is_set():
                    log.warning("cannot hear of new sites yet", reason=str(error))
            self._has_tried.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, transport: Transport) -> NoReturn:
        counting = await transport.coordinator_link(f"sites-{secrets.token_hex(8)}", [SITE_CHANGES])
        try:
            waiting = (await counting.queue_stats(SITE_CHANGES)).queued
            await counting.delete_inbox()
        finally:
            await counting.close()
        link = await transport.worker_link(SITE_CHANGES)
        try:
            for _ in range(waiting):
                await self._adopt(await link.next_task())
            self._has_tried.set()
            while True:
                await self._adopt(await link.next_task())
        finally:
            await link.close()

    async def _adopt(self, delivery: Delivery) -> None:
        try:
            change = decode(delivery.body, SiteChange)
        except BadMessage as error:
            log.warning("cannot read a change of sites", reason=str(error))
        else:
            (self._added.add if change.is_served else self._added.discard)(change.site)
            self._show()
            try:
                await in_thread(self._save)
            except OSError as error:
                log.error("this change of sites will not outlast a restart", reason=one_line(error))
            log.info("site added" if change.is_served else "site removed", site=change.site)
        await delivery.ack()

    def _show(self) -> None:
        self._monitor.sites[:] = [POOL, *self.names]

    def _save(self) -> None:
        with replacing(self._file) as draft:
            draft.write_bytes(_NAMES.dump_json(self._added))
        sync(self._file.parent)
