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
from fedq_coordinator.monitoring.incidents import Incidents
from fedq_coordinator.monitoring.recording import bare_record, record_of
from fedq_coordinator.monitoring.run_record import RunRecord
from fedq_coordinator.monitoring.status_source import (
    RECENT_ROUNDS,
    History,
    StatusSource,
    WaitingRequest,
    last_scored,
)
from fedq_coordinator.service.budgets import Budgets
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog, DataEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.state import outputs
from fedq_coordinator.state.store import StoredRun
from fedq_protos.privacy import Balance
from fedq_protos.service import RunInfo

log = structlog.get_logger()

_BALANCE_SECONDS = 1
_REMEMBERED_RUNS = 200
# One damaged run must not hide the others.
_UNREADABLE = FedqError, OSError, ValueError, sqlite3.Error


class ServiceState(Protocol):
    has_started: bool

    def why_unready(self) -> str | None: ...

    def waiting_callers(self) -> list[Caller]: ...


class ServiceStatusSource(StatusSource):
    """Reads the catalog, histories and ledgers for viewers. It keeps only copies."""

    def __init__(
        self,
        catalog: Catalog,
        folders: Folders,
        budgets: Budgets,
        runs: RunSupervisor,
        incidents: Incidents,
        service: ServiceState,
    ) -> None:
        self._catalog, self._folders, self._budgets, self._runs = catalog, folders, budgets, runs
        self._incidents, self._service = incidents, service
        self._has_recalled = False
        self._balances: dict[str, Balance] = {}
        self._records = LRUCache[str, tuple[RunInfo, RunRecord]](_REMEMBERED_RUNS)
        # By run and the time of its end, since it may be resumed.
        self._last_scores = LRUCache[tuple[str, float | None], History](_REMEMBERED_RUNS)

    @property
    def knows_its_runs(self) -> bool:
        return self._has_recalled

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
        with suppress(*_UNREADABLE):
            return await in_thread(outputs.read_history, self._folders.run(run.identifier))
        return []

    async def recent(self, run: RunInfo) -> History:
        if (live := self._live_history(run)) is not None:
            return live[-RECENT_ROUNDS:]
        if (key := (run.identifier, run.ended)) not in self._last_scores:
            recent: History = []
            with suppress(*_UNREADABLE):
                folder = self._folders.run(run.identifier)
                recent = await in_thread(outputs.read_last_records, folder, RECENT_ROUNDS)
            self._last_scores[key] = [last_scored(recent), recent[-1]] if recent else []
        return self._last_scores[key]

    def _live_history(self, run: RunInfo) -> History | None:
        stored = self._live_store(run)
        return stored.history[: stored.evaluated] if stored else None

    def _live_store(self, run: RunInfo) -> StoredRun | None:
        live = self._runs.live.get(run.identifier)
        return live.stored if live and run.kind == "train" else None

    async def record(self, run: RunInfo) -> RunRecord:
        as_of, record = self._records.get(run.identifier, (None, None))
        if record is None or as_of != run:
            self._records[run.identifier] = run, (record := await self._record(run))
        return record

    async def _record(self, run: RunInfo) -> RunRecord:
        if stored := self._live_store(run):
            return await in_thread(record_of, run, stored)
        is_private = True
        with suppress(*_UNREADABLE):
            entry = self._catalog.get(RunEntry, run.identifier)
            if run.kind == "train" and not entry.discarded:
                async with self._runs.reading(run.identifier) as stored:
                    return await in_thread(record_of, run, stored)
            is_private = run.kind == "train" or bool(entry.bill)
        return bare_record(run, is_private=is_private)

    def waiting_requests(self) -> list[WaitingRequest]:
        obstacles = ((each.user, each.obstacle()) for each in self._service.waiting_callers())
        return [WaitingRequest(user, obstacle) for user, obstacle in obstacles if obstacle]

    async def recall(self) -> None:
        """What only the runs' own folders know. This needs no broker, which may be away."""
        for run in self._catalog.all(RunEntry):
            name = run.info.identifier
            await self._incidents.restore(self._folders.run(name) / "state")
            if run.info.state == "running" and run.info.kind == "train":
                with suppress(*_UNREADABLE):
                    async with self._runs.reading(name) as stored:
                        self._runs.rounds_at_start[name] = stored.head.round
        self._has_recalled = True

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
