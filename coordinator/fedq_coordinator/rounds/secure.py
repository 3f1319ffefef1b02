"""A run's rounds, scores and label counts, each as one sum under masks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import structlog

from fedq_common.concurrency import in_thread, task_group
from fedq_common.errors import RunFailed
from fedq_common.secure import figures
from fedq_common.secure.charter import too_few
from fedq_common.secure.encoding import segments_of
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import TensorFile
from fedq_coordinator.aggregation.aggregates import MaskedUpdates
from fedq_coordinator.aggregation.checks import CheckedUpdate, NewState, require_as_assigned
from fedq_coordinator.aggregation.left_out import LeftOut
from fedq_coordinator.aggregation.secure_sums import Gathered, SecureSums, SummedTensors
from fedq_coordinator.dispatch.dispatcher import Dispatcher
from fedq_coordinator.rounds import evaluation, preparation, tasks
from fedq_coordinator.rounds.attendance import can_do_without, from_a_quorum
from fedq_coordinator.rounds.base import Rounds, RoundUpdates
from fedq_coordinator.rounds.quorum import Quorum
from fedq_coordinator.rounds.synchronous import SynchronousRounds
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.plan import MISSING_SITES, Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.reports import Failed, ReceiptOutcome, Result
from fedq_protos.secure import Purpose
from fedq_protos.tasks import Assignment, CountLabels, Task

log = structlog.get_logger()


class _Unscored(Exception):
    """Only its receipt tells whether a Flower client scores anything."""


class SecureAggregator:
    def __init__(self, run: StoredRun, dispatcher: Dispatcher) -> None:
        self._run, self._dispatcher, plan = run, dispatcher, run.plan
        self._sums = SecureSums(
            run.id,
            plan.charter(run.id),
            dispatcher,
            run,
            plan.job.round,
            partial(can_do_without, plan),
        )
        self._splits = [each for each in get_args(Purpose) if each in plan.held_out]
        for split in list(self._splits):
            if reason := plan.why_not_summed(split):
                log.warning(f"the {split} data goes unscored", reason=reason)
                self._splits.remove(split)

    def rounds(self, strategy: Strategy) -> Rounds:
        return _SecureRounds(self._run, self._dispatcher, self._sums, strategy)

    async def score(self) -> Record:
        """Only the pooled figures."""
        async with task_group() as group:
            scoring = [group.create_task(self._score(split)) for split in self._splits]
        record, missing = Record(), set[str]()
        for its_figures, its_missing in (each.result() for each in scoring):
            record, missing = record | its_figures, missing | its_missing
        return record | {MISSING_SITES: [*sorted(missing)]} if missing else record

    async def _score(self, split: Purpose) -> tuple[Record, set[str]]:
        run = self._run
        shards = run.plan.held_out[split]
        work = [
            evaluation.scoring_task(run, self._dispatcher, split, shard, client)
            for shard in shards
            for client in evaluation.models_to_score(run, shard)
        ]

        async def gather() -> Gathered:
            found = await self._gather(f"the {split} evaluation of round {run.head.round}", work)
            receipts = (each.receipt for each in found.outcomes)
            if not found.lost and (shortfall := too_few(self._sums.charter, receipts)):
                raise _Unscored(shortfall)
            return found

        try:
            gathered, opened = await self._sums.sum(run.head.round, split, gather)
        except _Unscored as reason:
            log.warning(f"the {split} data goes unscored", reason=str(reason))
            return {}, set()
        pooled = await in_thread(figures.pooled_scores, opened.figures, gathered.examples)
        if not run.plan.has_accuracy:
            pooled = pooled.model_copy(update={"accuracy": None})
        scores = [evaluation.Score(split, shards[0], 1, pooled)]
        return await in_thread(evaluation.figures_of, run.plan, split, scores), set(gathered.lost)

    async def count_labels(self) -> list[int]:
        work = [
            preparation.task_for(self._run, self._dispatcher, CountLabels, client)
            for client, shard in self._run.plan.clients.items()
            if shard.rows
        ]
        gather = partial(self._gather, "counting the labels", work)
        gathered, opened = await self._sums.sum(0, "statistics", gather)
        if gathered.lost:
            log.warning(preparation.BALANCED_WITHOUT, sites=sorted(gathered.lost))
        if "counts" not in opened.figures:
            raise RunFailed("the clients have counted different numbers of classes")
        return [*map(int, opened.figures["counts"])]

    async def _gather(self, what: str, work: Sequence[Task]) -> Gathered:
        async def receipt(task: Task) -> ReceiptOutcome:
            result = await self._dispatcher.perform(task)
            outcome = result.outcome
            if isinstance(outcome, ReceiptOutcome) and outcome.receipt.site == task.site:
                return outcome
            await in_thread(self._dispatcher.spool.discard, result)
            why = outcome.explained if isinstance(outcome, Failed) else "it gave no receipt"
            raise RunFailed(f"{what} failed at site {task.site}: {why}")

        asked = [(task.site, receipt(task)) for task in work]
        outcomes, missing = await from_a_quorum(self._run.plan, self._dispatcher, what, asked)
        return Gathered(outcomes=outcomes, lost=dict.fromkeys(missing, self._sums.late))


def _counted(assignment: Assignment, outcome: ReceiptOutcome) -> CheckedUpdate:
    states = {each.client: NewState(each.kept, None) for each in outcome.clients if each.kept}
    return CheckedUpdate(assignment.position, [assignment], outcome.clients, None, states, 0, 0)


class _SecureRounds(SynchronousRounds):
    """Sites check their own updates, and a site counts with all of its clients or with none."""

    def __init__(
        self, run: StoredRun, dispatcher: Dispatcher, sums: SecureSums, strategy: Strategy
    ) -> None:
        super().__init__(run, dispatcher, self)
        self._sums, self._strategy = sums, strategy
        self._receipts: dict[str, ReceiptOutcome] = {}
        self._left_out: dict[str, LeftOut] = {}

    def check(self, assignments: list[Assignment], result: Result) -> CheckedUpdate:
        (given,), outcome = assignments, require_as_assigned(assignments, result, ReceiptOutcome)
        receipt, (done,) = outcome.receipt, outcome.clients
        if (receipt.site, receipt.client, receipt.examples) != (
            given.shard.site,
            done.client,
            done.examples,
        ):
            raise LeftOut("its receipt is not for its task")
        if done.examples and (given.state or self._run.plan.blueprint.personal) and not done.kept:
            raise LeftOut("the result lacks the client's new state")
        self._receipts[given.client] = outcome
        return _counted(given, outcome)

    async def _gather(self) -> Gathered:
        quorum, checked = await self._train()
        if quorum.failure():
            await self._conclude(quorum, checked)
        self._left_out, shards = quorum.left_out, self._run.plan.clients
        outcomes = [
            self._receipts[client] for client in quorum.sampled if client in quorum.examples
        ]
        lost = {shards[client].site: why.reason for client, why in quorum.left_out.items()}
        return Gathered(outcomes=outcomes, lost={}).without(lost)

    async def collect(self) -> RoundUpdates:
        run, self._left_out = self._run, {}
        specs = TensorFile(run.blobs.path(run.head.weights)).specs
        tensors = SummedTensors(
            run.head.weights, segments_of(specs, run.plan.parameters, self._strategy)
        )
        gathered, opened = await self._sums.sum(run.head.round + 1, "train", self._gather, tensors)
        counted = {each.receipt.client: each for each in gathered.outcomes}
        sampled, checked = tasks.sample_clients(run), []
        quorum = Quorum(sampled, len(counted))
        for given in assign(run, sampled):
            if outcome := counted.get(given.client):
                pooled = figures.with_pooled_training(
                    outcome.clients[0], opened.figures, gathered.examples
                )
                checked.append(replace(_counted(given, outcome), outcomes=[pooled]))
                quorum.accept({given.client: pooled.examples})
            else:
                late = LeftOut(gathered.lost[given.shard.site], cause="late")
                quorum.reject(given.client, self._left_out.get(given.client, late))
        aggregate = MaskedUpdates(opened, sum(bool(each.examples) for each in checked))
        return replace(await self._conclude(quorum, checked), aggregate=aggregate)
