"""Collecting a round's updates."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import structlog

from fedq_common.concurrency import in_thread, race, task_group, within
from fedq_common.errors import RunFailed
from fedq_coordinator import costs, tasks
from fedq_coordinator.checks import Checker, Contribution
from fedq_coordinator.dispatcher import Dispatcher
from fedq_coordinator.store import StoredRun
from fedq_coordinator.tally import LeftOut, Tally
from fedq_protos.privacy import PrivacySettings
from fedq_protos.tasks import Assignment, Task

log = structlog.get_logger()


@dataclass(frozen=True)
class Harvest:
    contributions: list[Contribution]
    left_out: dict[str, LeftOut]
    privacy: PrivacySettings | None = None
    # Of the run so far, once this round is committed and scored.
    epsilon: float | None = None


class Rounds(ABC):
    def __init__(self, run: StoredRun, dispatcher: Dispatcher, checker: Checker) -> None:
        self._run, self._dispatcher, self._checker = run, dispatcher, checker

    @abstractmethod
    async def collect(self) -> Harvest:
        """For the round after the last commit. Raises RunFailed if too few clients count."""

    def progress(self) -> float:
        """How much of the round being collected has come in, from 0 to 1."""
        return 0

    def tasks_carried_over(self) -> set[str]:
        """Those whose spooled files a later round will need."""
        return set()

    async def stop(self) -> None:  # noqa: B027
        """Withdraw whatever is carried over."""

    async def _perform(self, task: Task, group: list[Assignment]) -> Contribution | LeftOut:
        result = await self._dispatcher.perform(task)
        try:
            return await in_thread(self._checker.check, group, result)
        except LeftOut as why:
            # A resumed run should try again, in case the cause has been mended.
            await in_thread(self._dispatcher.spool.discard, result)
            if len(group) == 1:
                log.warning("client left out", reason=why.reason, **task.log_fields())
            return why

    async def _harvest(self, tally: Tally, contributions: list[Contribution]) -> Harvest:
        run, job = self._run, self._run.plan.job
        self._dispatcher.witness.left_out(run.plan, run.head.round + 1, tally.left_out)
        # A secret sample may hold no example. Its round then adds only noise.
        if failure := tally.failure(may_be_empty=job.protects == "client"):
            raise RunFailed(f"round {run.head.round + 1} failed: {failure}")
        epsilon = None
        if job.privacy:
            steps = {done.client: done.steps for each in contributions for done in each.assignments}
            epsilon = await in_thread(
                lambda: costs.epsilon_of(run.plan, costs.cost_so_far(run, steps))
            )
        in_order = sorted(contributions, key=lambda each: each.position)
        return Harvest(in_order, tally.left_out, job.privacy, epsilon)


class SynchronousRounds(Rounds):
    """Every sampled client starts from the last commit, and the round waits for them."""

    _tally: Tally | None = None
    _follows = 0

    def progress(self) -> float:
        if self._tally is None or not self._tally.sampled or self._follows != self._run.head.round:
            return 0
        return 1 - len(self._tally.pending) / len(self._tally.sampled)

    async def collect(self) -> Harvest:
        run, settings = self._run, self._run.plan.job.round
        tasks.require_calibration(run)
        sampled, self._follows = tasks.sample_clients(run), run.head.round
        tally = self._tally = Tally(sampled, min(settings.min_clients or 0, len(sampled)))
        contributions: list[Contribution] = []
        decided = asyncio.Event()

        async def attend_all(groups: list[list[Assignment]]) -> None:
            async with task_group() as attending:
                for group in groups:
                    attending.create_task(attend(group))

        async def attend(group: list[Assignment]) -> None:
            task = tasks.training_task(run, self._dispatcher.inbox, group, run.head.round + 1)
            answer = await self._perform(task, group)
            if isinstance(answer, Contribution):
                if tally.accept(answer.examples_by_client):
                    contributions.append(answer)
            elif len(group) > 1:  # Singly, the clients that are not to blame get counted.
                await attend_all([[each] for each in group])
            else:
                tally.reject(group[0].client, answer)
            if tally.is_decided:
                decided.set()

        async def decision() -> None:
            with suppress(TimeoutError):
                await within(settings.deadline, decided.wait())
            if settings.deadline:
                tally.expire(settings.deadline)

        groups = tasks.groups(tasks.assign(run, sampled), run.head.clients_per_task)
        if (
            settings.deadline
        ):  # If workers are too few, it must not always cut off the same clients.
            rank = {client: place for place, client in enumerate(tasks.draw_clients(run))}
            groups.sort(key=lambda group: rank[group[0].client])
        await race(attend_all(groups), decision())
        return await self._harvest(tally, contributions)
