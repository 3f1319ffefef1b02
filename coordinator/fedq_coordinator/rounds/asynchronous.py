"""Asynchronous rounds: a round is the next few results, whenever their tasks were issued."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from fedq_coordinator.aggregation.checks import CheckedUpdate, UpdateChecker
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import tasks
from fedq_coordinator.rounds.base import Rounds, RoundUpdates
from fedq_coordinator.rounds.quorum import Quorum
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import StoredRun
from fedq_protos.tasks import Assignment, Task


class _Outstanding(NamedTuple):
    task: Task
    answer: asyncio.Task[CheckedUpdate | LeftOut]


class AsynchronousRounds(Rounds):
    """A client has one task out until its result is committed, so its state advances once."""

    def __init__(
        self, run: StoredRun, dispatcher: Dispatcher, checker: UpdateChecker, size: int
    ) -> None:
        super().__init__(run, dispatcher, checker)
        self._size = size
        self._outstanding: dict[str, _Outstanding] = {}
        self._answered: asyncio.Queue[str] = asyncio.Queue()

    def tasks_carried_over(self) -> set[str]:
        return {each.task.id for each in self._outstanding.values()}

    async def stop(self) -> None:
        answers = [each.answer for each in self._outstanding.values()]
        self._outstanding.clear()
        for answer in answers:
            answer.cancel()
        await asyncio.gather(*answers, return_exceptions=True)

    async def collect(self) -> RoundUpdates:
        settings = self._run.plan.job.round
        tasks.require_calibration(self._run)
        self._take_up_spooled_results()
        self._put_idle_clients_to_work()
        size = min(self._size, len(self._outstanding))  # Fewer clients may have examples.
        usable: dict[str, CheckedUpdate] = {}
        unusable: dict[str, LeftOut] = {}
        # Failures come fastest, so they must not fill the buffer. By default, one is too many.
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.deadline):
                while len(usable) < size and self._outstanding:
                    task, answering = self._outstanding.pop(client := await self._answered.get())
                    if isinstance(answer := answering.result(), CheckedUpdate):
                        staleness = self._run.head.round + 1 - task.round
                        usable[client] = replace(answer, position=len(usable), staleness=staleness)
                    else:
                        unusable[client] = answer
                        if not settings.min_clients:
                            return await self._close(usable, unusable, [], minimum=len(usable) + 1)
        # Past the deadline, the clients that have been out longest are the ones that were missed.
        late = list(self._outstanding)[: size - len(usable)]
        return await self._close(usable, unusable, late, minimum=settings.min_clients or size)

    async def _close(
        self,
        usable: dict[str, CheckedUpdate],
        unusable: dict[str, LeftOut],
        late: list[str],
        minimum: int,
    ) -> RoundUpdates:
        quorum = Quorum([*usable, *unusable, *late], minimum)
        for checked in usable.values():
            quorum.accept(checked.examples_by_client)
        for client, why in unusable.items():
            quorum.reject(client, why)
        quorum.expire(self._run.plan.job.round.deadline or 0)
        return await self._conclude(quorum, list(usable.values()))

    def _take_up_spooled_results(self) -> None:
        """After a restart. A committed result no longer matches its client's step counter."""
        run, spooled = self._run, self._dispatcher.spooled()
        for number in {tasks.round_of(task) for task in spooled}:
            for assignment in assign(run, list(run.clients)):
                task = self._task(assignment, number)
                if task.id in spooled and assignment.client not in self._outstanding:
                    self._start(task, assignment)
        for task_id in spooled.keys() - self.tasks_carried_over():
            del spooled[task_id]

    def _put_idle_clients_to_work(self) -> None:
        run = self._run
        with_examples = (c for c in tasks.draw_clients(run) if run.plan.clients[c].rows)
        idle = [client for client in with_examples if client not in self._outstanding]
        wanted = max(0, run.plan.job.clients_per_round - len(self._outstanding))
        for assignment in assign(run, idle[:wanted]):
            self._start(self._task(assignment, run.head.round + 1), assignment)

    def _task(self, assignment: Assignment, number: int) -> Task:
        unplaced = assignment.model_copy(update={"position": 0})  # Arrival decides its place.
        return tasks.training_task(self._run, self._dispatcher.inbox, [unplaced], number)

    def _start(self, task: Task, assignment: Assignment) -> None:
        answer = asyncio.create_task(self._perform(task, [assignment]))
        answer.add_done_callback(lambda _: self._answered.put_nowait(assignment.client))
        self._outstanding[assignment.client] = _Outstanding(task, answer)
