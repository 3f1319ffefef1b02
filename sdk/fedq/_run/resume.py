"""Starting a run in an output folder, or going on with the one that is there."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedq._run.prepare import Prepared, check_strategy, prepare, sources
from fedq_common.errors import InvalidInput, RunFailed
from fedq_coordinator import outputs
from fedq_coordinator.plan import Plan
from fedq_coordinator.store import DATABASE, Store, StoredRun, open_store
from fedq_protos.job import Job

# Compared by content, through their hashes.
_PATH_KEYS = {"data.train", "data.test", "data.validation", "model.weights"}


class Opening:
    """Checks everything when made, and changes `out` only in `run`."""

    def __init__(self, job: Job, out: Path, resources: ExitStack) -> None:
        self._job, self._out, self._resources = job, out, resources
        check_strategy(job)
        self._sources = sources(job)
        self._store = self._open() if (out / "state" / DATABASE).exists() else None
        self._start: StoredRun | Prepared = self._resumable() or self._prepare()

    @property
    def resumes(self) -> bool:
        return isinstance(self._start, StoredRun)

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
        if not (changes := list(_changes(run.plan, self._job, self._sources))):
            run.verify()
            return run
        if run.head.round == 0:  # Nothing was trained, so nothing is lost by starting afresh.
            return None
        raise InvalidInput(
            f"{self._out} holds {run.head.round} rounds of a different job:\n  "
            + "\n  ".join(changes)
            + "\nOnly `rounds` may be raised. Undo the change or choose another --out; "
            f"model.weights can start the new run from {outputs.MODEL}."
        )

    def _prepare(self) -> Prepared:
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
        return prepare(self._job)

    def run(self) -> StoredRun:
        try:
            if isinstance(self._start, Prepared):
                self._start = self._start.store_in(self._store or self._open_new(), self._sources)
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


def _changes(plan: Plan, job: Job, hashes: dict[str, str]) -> Iterator[str]:
    before, after = _flat(plan.job.model_dump()), _flat(job.model_dump())
    for key in before | after:
        was, now = before.get(key), after.get(key)
        if key == "rounds" and job.rounds >= plan.job.rounds:
            continue
        if was != now and (key not in _PATH_KEYS or not (was and now)):
            yield f"{key.replace('strategy.args', 'strategy')} was {_shown(was)}, now {_shown(now)}"
        elif plan.sources.get(key) != hashes.get(key):
            yield f"{key}: the content behind {_shown(now)} has changed"


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_table else {f"{prefix}{key}": value}
    return flat


def _shown(value: object) -> str:
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    return "not set" if single is None else repr(single)
