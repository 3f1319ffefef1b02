"""The runs that are going on: each is an engine on its own folder, with its own inbox."""

import asyncio
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import structlog
from obstore.exceptions import BaseError

from fedq_common.concurrency import in_thread, race
from fedq_common.errors import FedqError, NotFound, one_line, users_traceback
from fedq_common.transport.interface import Transport
from fedq_coordinator.admission.changes import with_waiting
from fedq_coordinator.dispatch.dispatcher import Dispatcher, inbox_of
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.engine import Engine
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.reporter import RunReporter
from fedq_coordinator.service import fit_schedule, inference
from fedq_coordinator.service.billing import RunBilling
from fedq_coordinator.service.budgets import Bill, Budgets
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog, DatasetEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.state import outputs
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import Blob
from fedq_protos.service import PREDICTIONS, Done, RunInfo, RunState, Stop

log = structlog.get_logger()

_FULL_DISK_SECONDS = 5


@dataclass
class Live:
    stored: StoredRun | None = None
    dispatcher: Dispatcher | None = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # The round after this one may have results from before a stop or a restart.
    spooled_after: int | None = None

    def has_seen_updates(self) -> bool:
        """Whether any has come for a round that is not committed."""
        if not (self.stored and self.dispatcher):
            return False
        done, is_uploaded = self.stored.head.round, self.dispatcher.progress.has_uploads()
        return done < self.stored.plan.job.rounds and (is_uploaded or self.spooled_after == done)


class RunSupervisor:
    """Starts, stops and ends runs. After a crash it starts those that are listed as running."""

    def __init__(
        self,
        catalog: Catalog,
        folders: Folders,
        budgets: Budgets,
        transport: Transport,
        background: asyncio.TaskGroup,
        monitor: Monitor,
    ) -> None:
        self._catalog, self._folders, self._budgets = catalog, folders, budgets
        self._transport, self._background, self._monitor = transport, background, monitor
        self._billing = RunBilling(catalog, folders, budgets)
        self.live: dict[str, Live] = {}
        # The catalog has a run's round only as of its launch, until it ends.
        self.rounds_at_start: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def at_rest(self, run: str) -> asyncio.Lock:
        """Held to open, read or remove the run's store. Take it after the catalog's lock."""
        return self._locks.setdefault(run, asyncio.Lock())

    @asynccontextmanager
    async def reading(self, run: str) -> AsyncIterator[StoredRun]:
        """The last commit, which stays whole until the block ends."""
        async with self.at_rest(run):
            if self._catalog.get(RunEntry, run).discarded:
                raise NotFound(f"the checkpoints of run {run} went when its model was fitted anew")
            with ExitStack() as files:
                live = self.live.get(run)
                yield (live and live.stored) or await in_thread(self._folders.open_run, run, files)

    def current(self, run: RunEntry) -> RunInfo:
        live = self.live.get(run.info.identifier)
        if live and live.stored and run.info.kind == "train":
            return run.info.model_copy(update={"round": live.stored.evaluated})
        if run.info.state == "running" and (done := self.rounds_at_start.get(run.info.identifier)):
            return run.info.model_copy(update={"round": max(done, run.info.round)})
        return run.info

    async def take_up(self) -> None:
        """Go on where the last process left off."""
        for name, uploads in (await in_thread(self._budgets.open_runs)).items():
            await self.cancel_reservation(name, uploads)
        for run in self._catalog.all(RunEntry):
            if run.info.state == "running":
                self.launch(run)
            else:
                await self.tidy(run)

    async def cancel_reservation(self, name: str, uploads: Iterable[str]) -> None:
        """Unless the run is going on. What it has released is charged."""
        released: Bill = {upload: [] for upload in uploads}
        if run := self._catalog.find(RunEntry, name):
            if run.info.state == "running":
                return
            async with self.at_rest(name):
                released |= await in_thread(self._billing.released, run, None)
        await in_thread(self._budgets.settle, name, released)

    def launch(self, run: RunEntry) -> None:
        live = self.live[run.info.identifier] = Live()
        self._background.create_task(self._attend(run, live))

    async def stop(self, caller: Caller, call: Stop) -> RunInfo:
        """Stopping a run that has ended changes nothing."""
        caller.must_own(self._catalog.get(RunEntry, call.run).info, "stop the run")
        if live := self.live.get(call.run):
            live.stop.set()
            await live.ended.wait()
        async with self._catalog.changing:
            return await self._catalog.record(caller, self._catalog.get(RunEntry, call.run).info)

    async def tidy(self, run: RunEntry) -> None:
        """Free what an ended run has no use for. It must not keep a dataset from going."""
        name = run.info.identifier

        def remove(paths: list[Path]) -> None:
            try:
                for path in paths:
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            except OSError as error:  # The next start tries again.
                log.error("cannot tidy a run", run=name, reason=one_line(error))

        if run.discarded or run.info.kind != "train":
            kept = (outputs.HISTORY, PREDICTIONS)
            rubbish = [path for path in self._folders.run(name).glob("*") if path.name not in kept]
        else:
            rubbish = [self._folders.run_blobs(name) / blob.sha256 for blob in self._data(run)]
        async with self.at_rest(name):
            await in_thread(remove, rubbish)

    def _data(self, run: RunEntry) -> dict[Blob, Path]:
        found = (self._catalog.find(DatasetEntry, each) for each in run.info.datasets.values())
        return {
            blob: self._folders.item(dataset.info.identifier) / blob.sha256
            for dataset in filter(None, found)
            for blob in (dataset.blob, *dataset.shards)
        }

    async def _attend(self, run: RunEntry, live: Live) -> None:
        """Whatever goes wrong in one run ends that run alone."""

        async def until_stopped() -> RunState:
            await live.stop.wait()
            return "stopped"

        structlog.contextvars.bind_contextvars(run=run.info.identifier)
        log.info("run started", kind=run.info.kind, owner=run.info.owner)
        error = None
        with ExitStack() as files:
            try:
                state = await race(self._carry_out(run, live, files), until_stopped())
            except FedqError as failure:
                state, error = "failed", str(failure)
            except Exception as failure:
                log.error("a run raised", traceback=users_traceback(failure))
                state, error = "failed", f"the service failed: {one_line(failure)}"
        log.info(f"run {state}", reason=error)
        await self._close(run, live, {"state": state, "error": error, "ended": time.time()})

    async def _close(self, run: RunEntry, live: Live, ending: dict[str, object]) -> None:
        if live.stored and run.info.kind == "train":
            ending["round"] = live.stored.head.round
        elif ending["state"] == "finished":
            ending["round"] = 1
        else:
            ending["round"] = self.current(run).round
        run = run.model_copy(update={"info": run.info.model_copy(update=ending)})
        while True:
            try:
                async with self._catalog.changing:
                    async with self.at_rest(run.info.identifier):
                        seen = live.has_seen_updates()
                        await in_thread(
                            self._billing.settle, run, live.stored, has_seen_updates=seen
                        )
                    await self._catalog.record(None, Done(), put=[run])
                    del self.live[run.info.identifier]
                    await self.tidy(run)
                return live.ended.set()
            except (sqlite3.OperationalError, BaseError, OSError) as error:
                log.error("cannot record the end of a run", reason=str(error))
                await asyncio.sleep(_FULL_DISK_SECONDS)

    async def _carry_out(self, run: RunEntry, live: Live, files: ExitStack) -> RunState:
        info, at_rest = run.info, self.at_rest(run.info.identifier)
        out = self._folders.run(info.identifier)
        async with self._catalog.changing:  # A crash may have come after its ledgers were settled.
            await in_thread(self._budgets.reserve, info.identifier, run.bill)
        async with at_rest:
            stored = live.stored = await in_thread(self._ready, run, files)
        if info.kind == "train":
            engine = Engine(
                stored,
                self._transport,
                out,
                device=info.device,
                checkpoint_due=partial(fit_schedule.is_checkpoint_due, info.leg, info.rounds),
                at_rest=at_rest,
                monitor=self._monitor,
            )
            live.dispatcher = engine.dispatcher
            if await in_thread(engine.dispatcher.spool.recorded):
                live.spooled_after = stored.head.round
            await engine.execute()
        else:
            inbox, sites = inbox_of(info.identifier, stored.folder), inference.sites_of(stored)
            reporter = RunReporter(
                self._monitor, info.identifier, uses_dp=bool(stored.plan.privacy)
            )
            live.dispatcher = Dispatcher(
                self._transport, inbox, sites, stored.folder, Timeouts(), info.device, reporter
            )
            await inference.carry_out(info, stored, live.dispatcher, out)
        return "finished"

    def _ready(self, run: RunEntry, files: ExitStack) -> StoredRun:
        stored = self._folders.open_run(run.info.identifier, files)
        named = stored.plan.blobs()
        for blob, path in self._data(run).items():
            if blob in named:
                stored.blobs.link(blob, path)
        if course := run.course:
            plan = stored.plan.model_copy(update=dict(course))
            stored.amend(plan, fit_schedule.carried_over(stored.plan, course.job, stored.clients))
        if run.waiting:
            job = with_waiting(stored.plan.job, run.waiting)
            stored.amend(stored.plan.model_copy(update={"job": job}), {})
        if run.info.kind == "train":
            stored.verify()
        return stored
