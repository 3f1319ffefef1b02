"""What both kinds of round share: performing a task, and closing on what has come."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import structlog

from fedq_common.concurrency import in_thread
from fedq_common.errors import RunFailed
from fedq_coordinator.aggregation.aggregates import Aggregate, PlainUpdates
from fedq_coordinator.aggregation.checks import CheckedUpdate
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds.quorum import Quorum
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.store import StoredRun
from fedq_protos.privacy import PrivacySettings
from fedq_protos.reports import Result
from fedq_protos.tasks import Assignment, Task

log = structlog.get_logger()


@dataclass(frozen=True)
class RoundUpdates:
    checked_updates: list[CheckedUpdate]
    aggregate: Aggregate
    left_out: dict[str, LeftOut]
    privacy: PrivacySettings | None = None
    # Of the run so far, once this round is committed and scored.
    epsilon: float | None = None


class Checker(Protocol):
    def check(self, assignments: list[Assignment], result: Result) -> CheckedUpdate:
        """Raises LeftOut."""


class Rounds(ABC):
    def __init__(self, run: StoredRun, dispatcher: Dispatcher, checker: Checker) -> None:
        self._run, self._dispatcher, self._checker = run, dispatcher, checker

    @abstractmethod
    async def collect(self) -> RoundUpdates:
        """For the round after the last commit. Raises RunFailed if too few clients count."""

    def progress(self) -> float:
        """How much of the round being collected has come in, from 0 to 1."""
        return 0

    def tasks_carried_over(self) -> set[str]:
        """Those whose spooled files a later round will need."""
        return set()

    async def stop(self) -> None:  # noqa: B027
        """Withdraw whatever is carried over."""

    async def _perform(self, task: Task, group: list[Assignment]) -> CheckedUpdate | LeftOut:
        result = await self._dispatcher.perform(task)
        try:
            return await in_thread(self._checker.check, group, result)
        except LeftOut as why:
            # A resumed run should try again, in case the cause has been mended.
            await in_thread(self._dispatcher.spool.discard, result)
            if len(group) == 1:
                log.warning("client left out", reason=why.reason, **task.log_fields())
            return why

    async def _conclude(self, quorum: Quorum, checked_updates: list[CheckedUpdate]) -> RoundUpdates:
        run, job = self._run, self._run.plan.job
        self._dispatcher.reporter.left_out(run.plan, run.head.round + 1, quorum.left_out)
        # A secret sample may hold no example. Its round then adds only noise.
        if failure := quorum.failure(may_be_empty=job.protects == "client"):
            raise RunFailed(f"round {run.head.round + 1} failed: {failure}")
        epsilon = None
        if job.privacy:
            steps = {
                done.client: done.steps for each in checked_updates for done in each.assignments
            }
            epsilon = await in_thread(
                lambda: privacy_cost.epsilon_of(run.plan, privacy_cost.cost_so_far(run, steps))
            )
        in_order = sorted(checked_updates, key=lambda each: each.position)
        return RoundUpdates(in_order, PlainUpdates(in_order), quorum.left_out, job.privacy, epsilon)
