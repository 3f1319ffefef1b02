"""Starting a run in an output folder, or going on with the one that is there."""

import sqlite3
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from fedq._planning.changes import changes, sources
from fedq._planning.draft import Draft, check_strategy
from fedq_common.errors import InvalidInput, RunFailed
from fedq_coordinator.state import outputs
from fedq_coordinator.state.store import DATABASE, Store, StoredRun, new_run_id, open_store
from fedq_protos.job import Job
from fedq_protos.surveys import SurveyOutcome


class RunFolder:
    """Checks everything when made, and changes `out` only in `run`."""

    def __init__(self, job: Job, out: Path, resources: ExitStack) -> None:
        self._job, self._out, self._resources = job, out, resources
        check_strategy(job)
        self._sources = sources(job)
        self._store = self._open() if (out / "state" / DATABASE).exists() else None
        self._start: StoredRun | Draft = self._resumable() or self._draft()
        self.id = self._start.id if isinstance(self._start, StoredRun) else new_run_id()

    @property
    def draft(self) -> Draft | None:
        """None if the run is resumed."""
        return self._start if isinstance(self._start, Draft) else None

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
        if run.head.round == 0:  # Nothing was trained, so nothing is lost by starting afresh.
            return None
        raise InvalidInput(
            f"{self._out} holds {run.head.round} rounds of a different job:\n  "
            + "\n  ".join(differences)
            + "\nOnly `rounds` may be raised. Undo the change or choose another --out; "
            f"model.weights can start the new run from {outputs.MODEL}."
        )

    def _draft(self) -> Draft:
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
        return self._resources.enter_context(closing(Draft(self._job)))

    def run(self, answers: Mapping[str, SurveyOutcome] | None = None) -> StoredRun:
        """With the sites' answers to the draft's question, if it had one."""
        try:
            if isinstance(self._start, Draft):
                with closing(self._start) as draft:
                    prepared = draft.settle(answers or {})
                    store = self._store or self._open_new()
                    plan, head = prepared.save(store.blobs, self._sources)
                self._start = store.create_run(self.id, plan, head)
            elif self._job.rounds != self._start.plan.job.rounds:
                self._start.set_rounds(self._job.rounds)
        except (OSError, sqlite3.OperationalError) as error:
            raise RunFailed(f"cannot write under {self._out}: {error}") from error
        return self._start

    def _open_new(self) -> Store:
        store = self._open()
        if store.find_run():
            raise InvalidInput(f"another coordinator has just used {self._out}")
        return store
