"""The one way from a run to its monitor, and so the one place that decides what may be told."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from fedq_coordinator.dispatch.wording import some, subject_of
from fedq_coordinator.monitoring.incidents import Incident
from fedq_coordinator.monitoring.monitor import Backlog, Monitor, Phase, RetryCause
from fedq_protos.reports import Environment
from fedq_protos.tasks import Request

if TYPE_CHECKING:
    from fedq_coordinator.aggregation.left_out import LeftOut
    from fedq_coordinator.dispatch.progress import DispatchProgress
    from fedq_coordinator.state.plan import Plan

_REASON_CHARACTERS = 2_000


class AtWork(NamedTuple):
    site: str
    worker: str
    label: str
    subject: str
    seconds: float
    # It holds the task until its silence has lasted, but seems to be gone.
    is_missed: bool


class RunReporter:
    """Of one dispatcher. `run` is empty for one that only asks sites a question."""

    def __init__(self, monitor: Monitor, run: str = "", *, uses_dp: bool = False) -> None:
        self.run, self._monitor, self._uses_dp = run, monitor, uses_dp

    @contextmanager
    def attending(self, progress: "DispatchProgress") -> Iterator[None]:
        self._progress = progress
        self._monitor.reporters.append(self)
        try:
            yield
        finally:
            self._monitor.reporters.remove(self)

    def counted(self, site: str, workers: int) -> None:
        self._monitor.roster.count(site, workers)

    def committed(self) -> None:
        self._monitor.rounds += 1

    def heard(self, site: str, worker: str, environment: Environment) -> None:
        self._monitor.roster.hear(site, worker, environment)

    def lost(self, site: str, worker: str) -> None:
        self._monitor.roster.lose(site, worker)

    def is_missed(self, site: str, worker: str) -> bool:
        return self._monitor.roster.is_missed(site, worker)

    def moved(self, kind: str, size: int) -> None:
        self._monitor.bytes[kind] += size

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        with self._monitor.phases[phase].measuring():
            yield

    def retried(self, task: Request, cause: RetryCause, reason: str, worker: str | None) -> None:
        self._monitor.retries[task.site, cause] += 1
        what = f"task for {subject_of(task)} issued again"
        what += f" after a try on {worker}" if worker else ""
        is_a_workers = cause in ("crash", "refusal")
        self._note(task.round, what, self._told(reason) if is_a_workers else reason, is_retry=True)

    def left_out(self, plan: "Plan", number: int, clients: Mapping[str, "LeftOut"]) -> None:
        by_reason = defaultdict[str, list[str]](list)
        for client, why in clients.items():
            self._monitor.refusals[plan.clients[client].site, why.cause] += 1
            by_reason[why.reason].append(client)
        for reason, alike in by_reason.items():
            self._note(number, f"left out client {some(alike)}", self._told(reason), is_retry=False)

    def _told(self, reason: str) -> str | None:
        """A worker's own words may quote a record."""
        return None if self._uses_dp else reason[:_REASON_CHARACTERS]

    def _note(self, number: int, what: str, reason: str | None, *, is_retry: bool) -> None:
        self._monitor.incidents.note(Incident(self.run, number, what, reason, is_retry))

    async def keep_incidents(self, folder: Path) -> NoReturn:
        await self._monitor.incidents.keep(self.run, folder)

    def backlogs(self) -> dict[str, Backlog]:
        return self._progress.backlogs()

    def at_work(self) -> list[AtWork] | None:
        """The longest first. None if that is a secret."""
        return sorted(self._progress.at_work(), key=lambda each: -each.seconds)

    def obstacle(self) -> str | None:
        return self._progress.obstacle()


class RedactingReporter(RunReporter):
    """Of a run with client-level privacy, whose accounting relies on nobody knowing who was
    drawn, or how many. It tells only what would be the same for any draw.
    """

    def __init__(self, monitor: Monitor, run: str, plan: "Plan") -> None:
        super().__init__(monitor, run, uses_dp=True)
        clients = Counter(shard.site for shard in plan.clients.values())
        self._expected = {
            site: Backlog(waiting=math.ceil(plan.job.round.fraction * count))
            for site, count in clients.items()
        }

    def heard(self, site: str, worker: str, environment: Environment) -> None:
        pass

    def lost(self, site: str, worker: str) -> None:
        pass

    def is_missed(self, site: str, worker: str) -> bool:
        """Its heartbeats are not passed on, so the roster's doubts say nothing."""
        return False

    def moved(self, kind: str, size: int) -> None:
        pass

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        yield

    def retried(self, task: Request, cause: RetryCause, reason: str, worker: str | None) -> None:
        pass

    def left_out(self, plan: "Plan", number: int, clients: Mapping[str, "LeftOut"]) -> None:
        pass

    def backlogs(self) -> dict[str, Backlog]:
        """That of an average round, so that an autoscaler still provides the workers."""
        return self._expected

    def at_work(self) -> None:
        return None

    def obstacle(self) -> str | None:
        return self._progress.why_unconnected()


def reporter_for_training(monitor: Monitor, run: str, plan: "Plan") -> RunReporter:
    if plan.job.protects == "client":
        return RedactingReporter(monitor, run, plan)
    return RunReporter(monitor, run, uses_dp=bool(plan.job.privacy))
