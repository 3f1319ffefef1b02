"""What a worker knows about itself, as plain data that can go to the process which serves it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal, Protocol, get_args

from pydantic import BaseModel, Field

from fedq_common.monitoring.timing import Timing
from fedq_protos.reports import Failed, Outcome
from fedq_protos.tasks import Request, Task
from fedq_worker.orders import GpuMemory

Phase = Literal["download", "compute", "upload"]
Ending = Literal["done", "error", "crash", "refusal", "dropped"]


class Vitals(BaseModel):
    site: str
    why_unready: str | None = None
    tasks: dict[Ending, int] = Field(default_factory=lambda: dict.fromkeys(get_args(Ending), 0))
    phases: dict[Phase, Timing] = Field(
        default_factory=lambda: {phase: Timing() for phase in get_args(Phase)}
    )
    memory: GpuMemory | None = None


class HasVitals(Protocol):
    def vitals(self) -> Vitals | None:
        """None from a process that has not told any yet."""


class Logbook:
    """A task's time and memory can tell of its records. Those of a private one are left out."""

    def __init__(self, site: str) -> None:
        self._vitals = Vitals(site=site)
        self._counts, self._times, self._weighs = True, False, True

    @contextmanager
    def entry_for(self, request: Request) -> Iterator[None]:
        if isinstance(request, Task):
            self._counts = not request.is_secret
            # Stays off after the task, whose memory the allocator keeps.
            self._weighs = not (request.is_secret or request.is_private or request.is_limited)
            self._times = self._weighs
        try:
            yield
        finally:
            self._counts, self._times = True, False

    def timing(self, phase: Phase) -> AbstractContextManager[None]:
        return self._vitals.phases[phase].measuring() if self._times else nullcontext()

    def count(self, outcome: Outcome) -> None:
        self._vitals.tasks[outcome.cause if isinstance(outcome, Failed) else "done"] += self._counts

    def count_dropped(self) -> None:
        self._vitals.tasks["dropped"] += self._counts

    def vitals(self, why_unready: str | None, memory: GpuMemory | None) -> Vitals:
        self._vitals.why_unready = why_unready
        if self._weighs:
            self._vitals.memory = memory
        return self._vitals
