"""Collecting one round's updates."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import structlog

from fedq_common.concurrency import in_thread, race, task_group
from fedq_common.errors import RunFailed
from fedq_coordinator import tasks
from fedq_coordinator.checks import Checker, Contribution
from fedq_coordinator.dispatcher import Dispatcher
from fedq_coordinator.store import StoredRun
from fedq_coordinator.tally import LeftOut, Tally
from fedq_protos.tasks import Assignment

log = structlog.get_logger()


@dataclass(frozen=True)
class Harvest:
    contributions: list[Contribution]
    left_out: dict[str, LeftOut]


class Round:
    """The round after the last commit."""

    def __init__(self, run: StoredRun, dispatcher: Dispatcher, checker: Checker) -> None:
        self._run, self._dispatcher, self._checker = run, dispatcher, checker
        self.number = run.head.round + 1
        sampled = tasks.sample_clients(run.plan, self.number)
        self.tally = Tally(sampled, run.plan.job.round.min_clients)
        self._contributions: list[Contribution] = []
        self._decided = asyncio.Event()

    async def collect(self) -> Harvest:
        """Raises RunFailed if too few clients can be counted."""
        assignments = tasks.assign(self._run, self.tally.sampled)
        groups = tasks.groups(assignments, self._run.head.clients_per_task)
        await race(self._attend_all(groups), self._decision())
        if failure := self.tally.failure():
            raise RunFailed(f"round {self.number} failed: {failure}")
        in_order = sorted(self._contributions, key=lambda each: each.position)
        return Harvest(in_order, self.tally.left_out)

    async def _decision(self) -> None:
        deadline = self._run.plan.job.round.deadline
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline):
                await self._decided.wait()
        if deadline:
            self.tally.expire(deadline)

    async def _attend_all(self, groups: list[list[Assignment]]) -> None:
        async with task_group() as attending:
            for group in groups:
                attending.create_task(self._attend(group))

    async def _attend(self, group: list[Assignment]) -> None:
        task = tasks.training_task(self._run, self._dispatcher.inbox, group)
        result = await self._dispatcher.perform(task)
        try:
            contribution = await in_thread(self._checker.check, group, result)
        except LeftOut as why:
            # A resumed run should try again, in case the cause has been mended.
            await in_thread(self._dispatcher.spool.discard, result)
            if len(group) > 1:
                # Singly, the clients that are not to blame get counted.
                return await self._attend_all([[each] for each in group])
            log.warning("client left out", reason=why.reason, **task.log_fields())
            self.tally.reject(group[0].client, why)
        else:
            if self.tally.accept({each.client: each.examples for each in contribution.outcomes}):
                self._contributions.append(contribution)
        if self.tally.is_decided:
            self._decided.set()
        return None
