"""Which private sites the service's runs may use."""

import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

import structlog
from pydantic import TypeAdapter, ValidationError

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, one_line
from fedq_common.files import replacing, sync
from fedq_common.transport.interface import Delivery, Transport, WorkerLink
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_protos.names import POOL, SiteName
from fedq_protos.site_changes import SITE_CHANGES, SiteChange
from fedq_protos.wire import BadMessage, decode

log = structlog.get_logger()

_NAMES = TypeAdapter(set[SiteName])


class ServedSites:
    """Those that the command names, and those that `fedq site add` has announced.

    A change is on disk before the broker forgets it.
    """

    def __init__(self, named: Iterable[str], state: Path, monitor: Monitor) -> None:
        self._named, self._file, self._monitor = set(named), state / "sites.json", monitor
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

    @asynccontextmanager
    async def caught_up(self, transport: Transport) -> AsyncIterator[WorkerLink]:
        """A link for `follow`, once the changes that were waiting have been made."""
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
            yield link
        finally:
            await link.close()

    async def follow(self, link: WorkerLink) -> NoReturn:
        while True:
            await self._adopt(await link.next_task())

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
