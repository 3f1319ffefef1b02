"""How a dispatcher is getting on, and what it is waiting for."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import structlog
from cachetools import TTLCache

from fedq_common.transport.interface import CoordinatorLink
from fedq_common.transport.reconnect import Reconnector
from fedq_coordinator.dispatch.pending import PendingTasks
from fedq_coordinator.dispatch.wording import some, subject_of, transfer_in_words
from fedq_coordinator.monitoring.monitor import Backlog, RetryCause
from fedq_coordinator.monitoring.reporter import AtWork, RunReporter
from fedq_protos.reports import (
    Claim,
    Environment,
    HandBack,
    Heartbeat,
    Report,
    Result,
    TransferProgress,
)
from fedq_protos.tasks import Request

log = structlog.get_logger()

_QUIET_SECONDS = 10
_WATCH_SECONDS = 1
_REMINDER_SECONDS = 60
_MOST_TRANSFERS = 1000


class _LastWord(NamedTuple):
    task: str
    kind: type[Report]


class DispatchProgress:
    """Counters and observations, for people and probes. No task's fate depends on keeping them."""

    def __init__(
        self,
        pending: PendingTasks,
        reporter: RunReporter,
        reconnector: Reconnector[CoordinatorLink],
    ) -> None:
        self._pending, self._reporter, self._reconnector = pending, reporter, reconnector
        self.is_connected = False
        self.reports_heard = self.stalls = 0
        self.workers = dict.fromkeys(pending.leases_at, 0)
        self._environments: dict[str, Environment] = {}
        self._last_words: dict[str, _LastWord] = {}  # by worker
        self._counted_at = time.monotonic()
        self._heard_at: dict[str, float] = {}
        self._transfers = TTLCache[tuple[str, str], TransferProgress](
            _MOST_TRANSFERS, _QUIET_SECONDS, time.monotonic
        )

    def counted(self, site: str, workers: int) -> None:
        self.workers[site], self._counted_at = workers, time.monotonic()
        self._reporter.counted(site, workers)

    def heard(self, report: Report, site: str) -> None:
        self.reports_heard += 1
        self._heard_at[site] = time.monotonic()
        if isinstance(report, Claim):
            self._claimed(report, site)
        if site in self.workers and (environment := self._environments.get(report.worker)):
            self._last_words.pop(report.worker, None)  # The latest come last.
            self._last_words[report.worker] = _LastWord(report.task, type(report))
            self._reporter.heard(site, report.worker, environment)
        if isinstance(report, Heartbeat) and report.transfer:
            self._transfers[report.task, report.worker] = report.transfer
        elif isinstance(report, Heartbeat):
            self._transfers.pop((report.task, report.worker), None)

    def silence_of(self, site: str) -> float:
        """The seconds since any of its workers was last heard."""
        return time.monotonic() - self._heard_at.get(site, -math.inf)

    def _claimed(self, claim: Claim, site: str) -> None:
        self._environments[claim.worker] = claim.environment
        if claim.redelivered and claim.task in self._pending.leases_at.get(site, ()):
            self._redelivered(self._pending.open[claim.task])

    def _redelivered(self, task: Request) -> None:
        """A worker that dies early in a task has not claimed it, so nobody knows which it was."""
        words = reversed(self._last_words.items())
        held = (who for who, last in words if last.task == task.id and last.kind is not Result)
        worker = next(held, None)
        has_left = worker and self._last_words[worker].kind is HandBack
        what = "handed it back as it stopped" if has_left else "died or lost the broker"
        self.retried(task, "redelivered", f"its worker {what}", worker)

    def lost(self, task: Request, reason: str, worker: str | None) -> None:
        if worker:
            self._reporter.lost(task.site, worker)
        self.retried(task, "lost", reason, worker)

    def retried(self, task: Request, cause: RetryCause, reason: str, worker: str | None) -> None:
        environment = self._environments.get(worker or "")
        fields = environment.log_fields(worker) if worker and environment else {}
        if cause != "refusal":  # Those repeat twice a second, and the worker logs them.
            log.warning("task issued again", reason=reason, **fields, **task.log_fields())
        self._reporter.retried(task, cause, reason, worker and self._label(worker))

    def _label(self, worker: str) -> str:
        environment = self._environments.get(worker)
        return environment.label(worker) if environment else worker

    def has_uploads(self) -> bool:
        """Since the last commit."""
        return self._pending.traffic["bytes_up"] > 0

    def backlogs(self) -> dict[str, Backlog]:
        sites = self._pending.leases_at.items()
        return {site: Backlog(leases.waiting, leases.running) for site, leases in sites}

    def at_work(self) -> list[AtWork]:
        now, tasks = time.monotonic(), self._pending.open
        return [
            AtWork(
                site,
                worker,
                self._label(worker),
                subject_of(tasks[task]),
                now - leases.started_at(task),
                is_missed=self._reporter.is_missed(site, worker),
            )
            for site, leases in self._pending.leases_at.items()
            for worker, task in leases.holders().items()
        ]

    def busy_workers(self, site: str) -> dict[str, Environment]:
        holders = self._pending.leases_at[site].holders() if site in self._pending.leases_at else {}
        return {
            worker: its
            for worker, its in self._environments.items()
            if worker in holders and not self._reporter.is_missed(site, worker)
        }

    def awaits_a_worker(self) -> bool:
        """It has tasks, and none of them is being worked on."""
        sites = self._pending.awaited_sites()
        return bool(sites) and not any(self._pending.leases_at[site].holders() for site in sites)

    def why_unconnected(self) -> str | None:
        return None if self.is_connected else self._reconnector.outage or "connecting"

    def obstacle(self, *, figures: bool = True) -> str | None:
        """What the run is waiting for, if it is not moving."""
        now, sites = time.monotonic(), sorted(self._pending.awaited_sites())
        if self._reconnector.outage or not sites:
            return self._reconnector.outage
        if now - self._counted_at > _QUIET_SECONDS:
            return "the broker is not answering; it may have a memory or disk alarm"
        holders = {site: self._pending.leases_at[site].holders() for site in sites}
        at_work = [(task, worker) for its in holders.values() for worker, task in its.items()]
        moving = [each for each in at_work if _is_long(self._transfers.get(each))]
        said = []
        if unserved := [site for site in sites if not holders[site] and not self.workers[site]]:
            said.append(f"no worker is serving site {some(unserved)}")
        if moving or (not unserved and now - self._pending.closed_at >= _QUIET_SECONDS):
            busy = [self._described(*each, figures) for each in dict.fromkeys(moving + at_work)]
            said.append(f"waiting for {some(busy) or f'a free worker of site {some(sites)}'}")
        return "; ".join(said) or None

    def _described(self, task: str, worker: str, figures: bool) -> str:
        transfer = self._transfers.get((task, worker)) if figures else None
        about = f"{subject_of(self._pending.open[task])} on worker {self._label(worker)}"
        return f"{about} ({transfer_in_words(transfer)})" if transfer else about


def _is_long(transfer: TransferProgress | None) -> bool:
    return bool(transfer and transfer.total > _QUIET_SECONDS * transfer.bytes_per_second > 0)


async def say_what_is_awaited(
    progress: DispatchProgress, round_number: Callable[[], int]
) -> NoReturn:
    said, said_at = None, 0.0
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        obstacle = progress.obstacle(figures=False)
        if obstacle and (obstacle != said or time.monotonic() - said_at > _REMINDER_SECONDS):
            log.info(progress.obstacle(), round=round_number())
            said_at = time.monotonic()
        said = obstacle
