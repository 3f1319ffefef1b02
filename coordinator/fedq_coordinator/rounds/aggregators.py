"""How a run adds up what its clients compute: in the open, or under masks."""

from typing import NamedTuple, Protocol

from fedq_common.strategies.base import Strategy
from fedq_coordinator.aggregation.checks import UpdateChecker
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import evaluation, preparation
from fedq_coordinator.rounds.asynchronous import AsynchronousRounds
from fedq_coordinator.rounds.base import Rounds
from fedq_coordinator.rounds.secure import SecureAggregator
from fedq_coordinator.rounds.synchronous import SynchronousRounds
from fedq_coordinator.state.plan import Record
from fedq_coordinator.state.store import StoredRun


class Aggregator(Protocol):
    def rounds(self, strategy: Strategy) -> Rounds: ...

    async def score(self) -> Record:
        """Of the last commit."""

    async def count_labels(self) -> list[int]: ...


class _PlainAggregator(NamedTuple):
    run: StoredRun
    dispatcher: Dispatcher

    def rounds(self, strategy: Strategy) -> Rounds:
        checker = UpdateChecker(self.run, strategy, self.dispatcher.spool)
        if size := strategy.results_per_round(self.run.plan.job):
            return AsynchronousRounds(self.run, self.dispatcher, checker, size)
        return SynchronousRounds(self.run, self.dispatcher, checker)

    async def score(self) -> Record:
        return await evaluation.score(self.run, self.dispatcher)

    async def count_labels(self) -> list[int]:
        return await preparation.count_labels(self.run, self.dispatcher)


def aggregator_of(run: StoredRun, dispatcher: Dispatcher) -> Aggregator:
    return (SecureAggregator if run.plan.job.secure_aggregation else _PlainAggregator)(
        run, dispatcher
    )
