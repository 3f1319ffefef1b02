"""Keeping MLflow's copies of runs up to date. A run never waits for its copy."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from fedq_common.concurrency import in_thread, within
from fedq_common.errors import one_line
from fedq_coordinator.monitoring.redaction import without_logins
from fedq_coordinator.tracking.contents import numbers_of, settings_of
from fedq_coordinator.tracking.store_process import NotLogged, StoreProcess
from fedq_protos.service import RunInfo

if TYPE_CHECKING:
    from fedq_coordinator.state.store import StoredRun

log = structlog.get_logger()

_PAUSE_SECONDS = 1
_RETRY_SECONDS = 5
# Less than a process has between a signal and its end.
_CLOSE_SECONDS = 15
_SLOWEST_UPLOAD = 2**20  # bytes a second
_ROUNDS_A_CALL = 100


@dataclass
class _Copy:
    """A run as MLflow has it."""

    identifier: str
    started: int  # milliseconds
    rounds: int


@dataclass
class _Tracked:
    run: "StoredRun"
    info: RunInfo
    files: list[Path]
    # MLflow's word for how it ended.
    status: str | None = None
    copy: _Copy | None = None
    failure: str | None = None


class Tracker:
    """Keeps nothing durable: at each start and after each failure, it asks MLflow what it has."""

    def __init__(self, store: StoreProcess) -> None:
        self._store, self._closing = store, asyncio.Event()
        self._runs: dict[str, _Tracked] = {}
        self._uploading = 0  # bytes

    @contextmanager
    def following(self, run: "StoredRun", info: RunInfo, files: list[Path]) -> Iterator[None]:
        """While the run trains. Those `files` that exist once it has finished are uploaded."""
        tracked = self._runs[run.id] = _Tracked(run, info, files)
        try:
            yield
            tracked.status = "FINISHED"
        except BaseException as error:
            tracked.status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise

    async def keep_up(self) -> None:
        """Until closed, and then once more."""
        while True:
            is_last, pause = self._closing.is_set(), _PAUSE_SECONDS
            for tracked in list(self._runs.values()):
                try:
                    await self._update(tracked)
                    tracked.failure = None
                except Exception as error:  # Whatever it is, training goes on.
                    self._note_failure(tracked, error)
                    pause = _RETRY_SECONDS
            if is_last:
                return
            with suppress(TimeoutError):
                await within(pause, self._closing.wait())

    async def close(self, keeping_up: asyncio.Task[None], *, hurry: bool) -> None:
        self._closing.set()
        try:
            await asyncio.wait([keeping_up], timeout=_CLOSE_SECONDS)
            if self._uploading and not hurry:
                log.warning("still sending the model to MLflow")
                await asyncio.wait([keeping_up], timeout=self._uploading / _SLOWEST_UPLOAD)
        finally:
            keeping_up.cancel()
            await asyncio.wait([keeping_up])
            await self._store.stop()
            for run, tracked in self._runs.items():
                reason = tracked.failure or "it did not answer in time"
                log.error("MLflow's copy of the run is incomplete", run=run, reason=reason)

    def _note_failure(self, tracked: _Tracked, error: Exception) -> None:
        reason = without_logins(str(error) if isinstance(error, NotLogged) else one_line(error))
        if not tracked.failure and not self._closing.is_set():
            log.warning("cannot log to MLflow; trying again", run=tracked.run.id, reason=reason)
        tracked.copy, tracked.failure, self._uploading = None, reason, 0

    async def _update(self, tracked: _Tracked) -> None:
        run, info, call = tracked.run, tracked.info, self._store.call
        status = tracked.status  # Before the rounds, so that none comes after it.
        if not tracked.copy:
            settings = settings_of(run.plan.job)
            tracked.copy = _Copy(**await call("open", run.id, info.name, info.owner, settings))
        copy, scored = tracked.copy, run.evaluated
        while copy.rounds < scored:
            last = min(scored, copy.rounds + _ROUNDS_A_CALL)
            await call("log", copy.identifier, await in_thread(_points, run, copy, last), last)
            copy.rounds = last
        if status == "FINISHED":
            files = await in_thread(_sizes, tracked.files)
            self._uploading = sum(files.values())
            for file in files:
                await call("upload", copy.identifier, str(file))
            self._uploading = 0
        if status:
            await call("end", copy.identifier, status)
            if self._runs[run.id] is tracked:  # Or it has been resumed meanwhile.
                del self._runs[run.id]


def _sizes(files: list[Path]) -> dict[Path, int]:
    return {file.absolute(): file.stat().st_size for file in files if file.exists()}


def _points(run: "StoredRun", copy: _Copy, last: int) -> list[tuple[str, float, int, int]]:
    """Those that the copy lacks. A history has no dates, so times add up from the copy's start."""
    job, clock, points = run.plan.job, copy.started, []
    for number, record in enumerate(run.history[:last], 1):
        if isinstance(seconds := record["seconds"], float) and not job.privacy:
            clock += round(1000 * seconds)
        if number > copy.rounds:
            points += [(*each, clock, number) for each in numbers_of(record, job).items()]
    return points


@asynccontextmanager
async def tracking(uri: str | None, *, hurry: bool = False) -> AsyncIterator[Tracker | None]:
    """With `hurry`, as after a signal, the end allows no extra time for a large model."""
    if not uri:
        yield None
        return
    await (store := StoreProcess(uri)).started()
    tracker, caller = Tracker(store), asyncio.current_task()
    keeping_up = asyncio.create_task(tracker.keep_up())
    try:
        yield tracker
    finally:
        await tracker.close(keeping_up, hurry=hurry or bool(caller and caller.cancelling()))
