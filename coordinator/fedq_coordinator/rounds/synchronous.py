"""Rounds that wait for every sampled client, or for the deadline."""

import asyncio
from contextlib import suppress

from fedq_common.concurrency import race, task_group
from fedq_coordinator.aggregation.checks import CheckedUpdate
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.base import Rounds, RoundUpdates
from fedq_coordinator.rounds.quorum import Quorum
from fedq_coordinator.state.assignments import assign
from fedq_protos.tasks import Assignment


class SynchronousRounds(Rounds):
    """Every sampled client starts from the last commit, and the round waits for them."""

    _quorum: Quorum | None = None
    _follows = 0

    def progress(self) -> float:
        if (
            self._quorum is None
            or not self._quorum.sampled
            or self._follows != self._run.head.round
        ):
            return 0
        return 1 - len(self._quorum.pending) / len(self._quorum.sampled)

    async def collect(self) -> RoundUpdates:
        return await self._conclude(*await self._train())

    async def _train(self) -> tuple[Quorum, list[CheckedUpdate]]:
        run, settings = self._run, self._run.plan.job.round
        tasks.require_calibration(run)
        sampled, self._follows = tasks.sample_clients(run), run.head.round
        quorum = self._quorum = Quorum(sampled, min(settings.min_clients or 0, len(sampled)))
        checked_updates: list[CheckedUpdate] = []
        decided = asyncio.Event()

        async def attend_all(groups: list[list[Assignment]]) -> None:
            async with task_group() as attending:
                for group in groups:
                    attending.create_task(attend(group))

        async def attend(group: list[Assignment]) -> None:
            task = tasks.training_task(run, self._dispatcher.inbox, group, run.head.round + 1)
            answer = await self._perform(task, group)
            if isinstance(answer, CheckedUpdate):
                if quorum.accept(answer.examples_by_client):
                    checked_updates.append(answer)
            elif len(group) > 1:  # Singly, the clients that are not to blame get counted.
                await attend_all([[each] for each in group])
            else:
                quorum.reject(group[0].client, answer)
            if quorum.is_decided:
                decided.set()

        async def decision() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.deadline):
                    await decided.wait()
            if settings.deadline:
                quorum.expire(settings.deadline)

        groups = tasks.groups(assign(run, sampled), run.head.clients_per_task)
        if (
            settings.deadline
        ):  # If workers are too few, it must not always cut off the same clients.
            rank = {client: place for place, client in enumerate(tasks.draw_clients(run))}
            groups.sort(key=lambda group: rank[group[0].client])
        await race(attend_all(groups), decision())
        return quorum, checked_updates
