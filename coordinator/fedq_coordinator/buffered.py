"""Asynchronous rounds: a round is the next few results, whenever their tasks were issued."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fedq_coordinator import tasks
from fedq_coordinator.checks import Checker, Contribution
from fedq_coordinator.dispatcher import Dispatcher
from fedq_coordinator.rounds import Harvest, Rounds
from fedq_coordinator.store import StoredRun
from fedq_coordinator.tally import LeftOut, Tally
from fedq_protos.tasks import Task


class _Outstanding(NamedTuple):
    task: Task
    answer: asyncio.Task[Contribution | LeftOut]


class BufferedRounds(Rounds):
    """A client has one task out until its result is committed, so its state advances once."""

    def __init__(self, run: StoredRun, dispatcher: Dispatcher, checker: Checker, size: int) -> None:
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

    async def collect(self) -> Harvest:
        settings = self._run.plan.job.round
        self._put_idle_clients_to_work()
        size = min(self._size, len(self._outstanding))  # Fewer clients may have examples.
        buffer: list[str] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.deadline):
                while len(buffer) < size:
                    buffer.append(await self._answered.get())

        # Past the deadline, the clients that have been out longest are the ones that were missed.
        late = [client for client in self._outstanding if client not in buffer]
        tally = Tally((buffer + late)[:size], settings.min_clients)
        contributions = []
        for position, client in enumerate(buffer):
            task, answering = self._outstanding.pop(client)
            if isinstance(answer := answering.result(), LeftOut):
                tally.reject(client, answer)
            elif tally.accept(answer.examples_by_client):
                staleness = self._run.head.round + 1 - task.round
                contributions.append(replace(answer, position=position, staleness=staleness))
        if settings.deadline:
            tally.expire(settings.deadline)
        return self._harvest(tally, contributions)

    def _put_idle_clients_to_work(self) -> None:
        run = self._run
        with_examples = (c for c in tasks.draw_clients(run) if run.plan.clients[c].rows)
        idle = [client for client in with_examples if client not in self._outstanding]
        wanted = run.plan.job.clients_per_round - len(self._outstanding)
        for assignment in tasks.assign(run, idle[:wanted]):
            task = tasks.training_task(run, self._dispatcher.inbox, [assignment])
            answer = asyncio.create_task(self._perform(task, [assignment]))
            answer.add_done_callback(partial(self._note_answer, assignment.client))
            self._outstanding[assignment.client] = _Outstanding(task, answer)

    def _note_answer(self, client: str, _answer: object) -> None:
        self._answered.put_nowait(client)
