"""Starting a run in an output folder, or going on with the one that is there."""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import structlog

from fedq._planning.changes import changes, sources
from fedq._planning.checks import require_installed
from fedq._planning.flower import FlowerPlanner
from fedq._planning.planner import Planner, planner_of
from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, RunFailed, one_line
from fedq_common.files import scratch_folder
from fedq_coordinator.admission.admit import admit
from fedq_coordinator.admission.changes import with_waiting
from fedq_coordinator.admission.rules import Facts
from fedq_coordinator.admission.survey import AskSites
from fedq_coordinator.monitoring.ending import ending_after
from fedq_coordinator.monitoring.recording import record_of
from fedq_coordinator.monitoring.run_record import RunRecord, read_record, write_job, write_record
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.state import outputs
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.privacy_cost import calibrated
from fedq_coordinator.state.store import DATABASE, Store, StoredRun, new_run_id, open_store
from fedq_protos.job import Job
from fedq_protos.names import POOL
from fedq_protos.service import RunInfo
from fedq_protos.surveys import Survey, SurveyOutcome

log = structlog.get_logger()


def record_in(out: Path, run: StoredRun) -> RunRecord | None:
    """Unless it is garbled or of a run that this one has replaced."""
    with suppress(InvalidInput):
        if (record := read_record(out)) and record.identifier == run.id:
            return record
    return None


class RunFolder:
    """Checks everything when made, and changes `out` only in `admitted_run`."""

    def __init__(
        self, job: Job, out: Path, resources: ExitStack, modules: Path | None = None
    ) -> None:
        """`modules` is the folder from which the job's own code is imported."""
        self._modules = modules
        self._job, self._out, self._resources = job, out, resources
        require_installed(job)
        self._sources = sources(job)
        self._planning = resources.enter_context(ExitStack())
        self._store = self._open() if (out / "state" / DATABASE).exists() else None
        self._start: StoredRun | Planner | FlowerPlanner = self._resumable() or self._planner()
        self.id = self._start.id if isinstance(self._start, StoredRun) else new_run_id()

        self.is_resumed = isinstance(self._start, StoredRun)

    def question(self, *, pool_trusts: bool) -> Survey | None:
        if not isinstance(self._start, StoredRun):
            return self._start.question(self.id, pool_trusts=pool_trusts)
        return None

    def needs_sites_to_resume(self) -> bool:
        asks = bool(self._job.privacy and self._job.data.sites)
        return asks and isinstance(self._start, StoredRun) and self._has_rounds_left(self._start)

    def _has_rounds_left(self, run: StoredRun) -> bool:
        return self._job.rounds > run.plan.job.rounds or not early_stopping.is_finished(run)

    def _open(self) -> Store:
        try:
            return self._resources.enter_context(open_store(self._out / "state"))
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise InvalidInput(f"cannot use {self._out} for --out: {error.strerror}") from error
        except (OSError, sqlite3.OperationalError) as error:
            raise RunFailed(f"cannot write under {self._out}: {error}") from error

    def _resumable(self) -> StoredRun | None:
        run = self._store.find_run() if self._store else None
        if run is None:
            return None
        if not (differences := list(changes(run.plan, self._job, self._sources))):
            run.verify()
            return run
        if run.is_untrained:  # Nothing was trained, so nothing is lost by starting afresh.
            return None
        held = f"{run.head.round} rounds" if run.head.round else "a sealed round"
        raise InvalidInput(
            f"{self._out} holds {held} of a different job:\n  "
            + "\n  ".join(differences)
            + "\nOnly `rounds` may be raised, and round.deadline, min_clients and stall_timeout "
            "changed. Undo the change or choose another --out; "
            f"model.weights can start the new run from {outputs.MODEL}."
        )

    def _planner(self) -> Planner | FlowerPlanner:
        for name in (outputs.MODEL, outputs.BEST, outputs.HISTORY, outputs.CHECKPOINTS):
            path = self._out / name
            if path.exists() and path.stat().st_size:
                raise InvalidInput(
                    f"{path} exists, but is from no run that could be resumed; "
                    "move it or choose another --out"
                )
        state = self._out / "state"
        if not self._store and state.is_dir() and any(p.name != "lock" for p in state.iterdir()):
            raise InvalidInput(f"{state} exists, but holds no run; move it or choose another --out")
        return self._planning.enter_context(planner_of(self._job))

    async def admitted_run(self, ask: AskSites, question: Survey | None = None) -> StoredRun:
        """The sites are asked only if there is a question, or `needs_sites_to_resume`."""
        try:
            if not isinstance(self._start, StoredRun):
                sites = self._job.data.sites or [POOL]
                answers = (
                    await ask(dict.fromkeys(sites, question), self._job.round.deadline)
                    if question
                    else {}
                )
                with self._planning:
                    self._start = await self._new_run(self._start, answers, ask)
            else:
                await self._resume(self._start, ask)
            await in_thread(self._keep_record, self._start)
        except (OSError, sqlite3.OperationalError) as error:
            raise RunFailed(f"cannot write under {self._out}: {error}") from error
        return self._start

    def _keep_record(self, run: StoredRun) -> None:
        """Write it now, and again as the command ends."""
        earlier = record_in(self._out, run)
        as_it_was = "finished", run.head.round, self._job.rounds
        if earlier and (earlier.state, earlier.round, earlier.rounds) == as_it_was:
            return
        started = earlier.started if earlier else None
        # Of a run from before there were records, the dates are not known.
        had_ended = not earlier and early_stopping.is_finished(run)
        created = started.timestamp() if started else 0 if run.head.round else time.time()
        info = RunInfo(
            identifier=run.id,
            kind="train",
            owner="",
            created=created,
            round=run.head.round,
            rounds=self._job.rounds,
        )

        def record_end(_kind: object, error: BaseException | None, _traceback: object) -> None:
            ending = ending_after(error)._asdict() | {"round": run.head.round}
            ended = info.model_copy(update=ending | ({"ended": None} if had_ended else {}))
            try:
                write_record(self._out, record_of(ended, run, self._job), run.blobs.folder)
            except OSError as failure:  # The run's own result or error is the one to tell.
                log.warning("cannot record how the run ended", reason=one_line(failure))

        record = record_of(info, run, self._job)
        write_job(self._out, record.job, run.blobs.folder)
        write_record(self._out, record, run.blobs.folder)
        self._resources.push(record_end)

    async def _new_run(
        self, planner: Planner | FlowerPlanner, answers: Mapping[str, SurveyOutcome], ask: AskSites
    ) -> StoredRun:
        prepared = await in_thread(lambda: planner.plan(answers, is_final=True))
        if self._job.data.sites:  # They may yet refuse, and `out` must then be as it was.
            blobs = BlobFolder(self._planning.enter_context(scratch_folder("fedq-plan-")) / "blobs")
        else:
            blobs = (await in_thread(self._store_for_new_run)).blobs
        plan, head = await in_thread(prepared.save, blobs, self._sources, self._modules)
        plan = await admit(self.id, plan, Facts.of(plan), ask, calibrated)
        store = await in_thread(self._store_for_new_run)
        for blob in plan.blobs() | head.blobs() if blobs is not store.blobs else ():
            await in_thread(store.blobs.adopt, blob, blobs.path(blob))
        return await in_thread(store.create_run, self.id, plan, head)

    async def _resume(self, run: StoredRun, ask: AskSites) -> None:
        job = with_waiting(run.plan.job, dict(self._job.round))
        job = job.model_copy(update={"rounds": self._job.rounds})
        plan = run.plan.model_copy(update={"job": job})
        if self._has_rounds_left(run):
            await admit(run.id, plan, Facts.of(plan), ask, resuming=True)
        if job != run.plan.job:
            await in_thread(run.amend, plan, {})

    def _store_for_new_run(self) -> Store:
        if not self._store:
            self._store = self._open()
            if self._store.find_run():
                raise InvalidInput(f"another coordinator has just used {self._out}")
        return self._store
