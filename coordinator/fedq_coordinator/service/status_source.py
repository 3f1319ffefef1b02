"""The service, as its metrics and its status page see it."""

import asyncio
import sqlite3
from contextlib import suppress
from typing import NoReturn, Protocol

import structlog
from cachetools import LRUCache
from obstore.exceptions import BaseError

from fedq_common.concurrency import in_thread
from fedq_common.errors import FedqError, one_line
from fedq_coordinator.monitoring.status_source import History, Round, StatusSource
from fedq_coordinator.service.budgets import Budgets
from fedq_coordinator.service.catalog import Catalog, DataEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.state import outputs
from fedq_protos.privacy import Balance
from fedq_protos.service import RunInfo, latest_figures

log = structlog.get_logger()

_BALANCE_SECONDS = 1
_REMEMBERED_ENDINGS = 1000


class Readiness(Protocol):
    has_started: bool

    def why_unready(self) -> str | None: ...


class ServiceStatusSource(StatusSource):
    """Reads the catalog, histories and ledgers for viewers. It keeps only copies."""

    def __init__(
        self,
        catalog: Catalog,
        folders: Folders,
        budgets: Budgets,
        runs: RunSupervisor,
        service: Readiness,
    ) -> None:
        self._catalog, self._folders, self._budgets, self._runs = catalog, folders, budgets, runs
        self._service = service
        self._balances: dict[str, Balance] = {}
        # By run and the time of its end, since it may be resumed with other settings.
        self._was_private: LRUCache[tuple[str, float | None], bool] = LRUCache(_REMEMBERED_ENDINGS)

    @property
    def has_started(self) -> bool:
        return self._service.has_started

    def why_unready(self) -> str | None:
        return self._service.why_unready()

    def runs(self) -> list[RunInfo]:
        return [self._runs.current(run) for run in self._catalog.all(RunEntry)]

    async def history(self, run: RunInfo) -> History:
        if (live := self._live_history(run)) is not None:
            return live
        with suppress(OSError, ValueError):  # One damaged file must not hide the other runs.
            return await in_thread(outputs.read_history, self._folders.run(run.identifier))
        return []

    async def latest(self, run: RunInfo) -> Round:
        if (live := self._live_history(run)) is not None:
            return live[-1] if live else {}
        with suppress(OSError, ValueError):
            folder = self._folders.run(run.identifier)
            return latest_figures(await in_thread(outputs.read_last_records, folder, 2))
        return {}

    def _live_history(self, run: RunInfo) -> History | None:
        live = self._runs.live.get(run.identifier)
        stored = live.stored if live and run.kind == "train" else None
        return stored.history[: stored.evaluated] if stored else None

    async def error(self, run: RunInfo) -> str | None:
        if (ending := (run.identifier, run.ended)) not in self._was_private:
            self._was_private[ending] = await self._may_be_private(run)
        return None if self._was_private[ending] else run.error

    async def _may_be_private(self, run: RunInfo) -> bool:
        try:
            if run.kind != "train":
                return bool(self._catalog.get(RunEntry, run.identifier).bill)
            async with self._runs.reading(run.identifier) as stored:
                return bool(stored.plan.job.privacy)
        except (FedqError, OSError, ValueError, sqlite3.Error):
            return True

    def balances(self) -> dict[tuple[str, str], Balance]:
        return {
            (name, upload.info.name): balance
            for name, balance in self._balances.items()
            if (upload := self._catalog.find(DataEntry, name))
        }

    async def keep_balances(self, wanted: asyncio.Event) -> NoReturn:
        """One may take seconds to work out, so that is done after a change, not for a scrape."""
        await wanted.wait()
        seen: dict[str, tuple[int, float | None]] = {}
        while True:
            for upload in (each for each in self._catalog.all(DataEntry) if not each.parents):
                name = upload.info.identifier
                if seen.get(name) != (state := (self._budgets.changes[name], upload.privacy_limit)):
                    seen[name] = state
                    await self._work_out(upload)
            await asyncio.sleep(_BALANCE_SECONDS)

    async def _work_out(self, upload: DataEntry) -> None:
        name = upload.info.identifier
        try:
            if balance := await in_thread(self._budgets.own_balance, upload):
                self._balances[name] = balance
        except (FedqError, BaseError, OSError) as error:
            log.warning("cannot read a ledger", upload=name, reason=one_line(error))
            self._balances.pop(name, None)
