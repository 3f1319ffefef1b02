"""What a worker knows about itself, as plain data that can go to the process which serves it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, Protocol, get_args

from pydantic import BaseModel, Field

from fedq_common.monitoring.timing import Timing
from fedq_protos.tasks import Task, TaskHeader
from fedq_worker.trainer_protocol import GpuMemory

Phase = Literal["download", "compute", "upload"]
Ending = Literal["done", "error", "crash", "refusal", "dropped"]


class WorkerStats(BaseModel):
    site: str
    why_unready: str | None = None
    tasks: dict[Ending, int] = Field(default_factory=lambda: dict.fromkeys(get_args(Ending), 0))
    phases: dict[Phase, Timing] = Field(
        default_factory=lambda: {phase: Timing() for phase in get_args(Phase)}
    )
    memory: GpuMemory | None = None


class HasStats(Protocol):
    def stats(self) -> WorkerStats | None:
        """None from a process that has not told any yet."""


class StatsRecorder:
    """Under DP, a task's time and memory could tell of its records, so they are left out."""

    def __init__(self, site: str) -> None:
        self._stats = WorkerStats(site=site)
        self._may_count, self._may_time, self._may_show_memory = True, False, True

    @contextmanager
    def entry_for(self, task: TaskHeader) -> Iterator[None]:
        if isinstance(task, Task):
            self._may_count = not task.is_secret
            self._may_time = not (task.is_secret or task.uses_dp or task.is_limited)
            # Until the next task, since the allocator keeps this one's memory.
            self._may_show_memory = self._may_time
        try:
            yield
        finally:
            self._may_count, self._may_time = True, False

    def timing(self, phase: Phase) -> AbstractContextManager[None]:
        return self._stats.phases[phase].measuring() if self._may_time else nullcontext()

    def count(self, ending: Ending) -> None:
        """Only a task's first, as one may be dropped while its result is on the way."""
        if self._may_count:
            self._stats.tasks[ending] += 1
        self._may_count = False

    def stats(self, why_unready: str | None, memory: GpuMemory | None) -> WorkerStats:
        self._stats.why_unready = why_unready
        if self._may_show_memory:
            self._stats.memory = memory
        return self._stats
