"""One client's round on a replica: what a strategy's local half is handed."""

from collections.abc import Callable, Collection, Iterator
from itertools import compress
from typing import Protocol

import torch

from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors, prefixed, under
from fedq_common.training.context import require_room, state_left_in
from fedq_common.training.figures import Means, recordable
from fedq_common.training.own_steps import OwnObjective
from fedq_common.updates.uploads import encoded
from fedq_protos.names import Blob
from fedq_protos.shards import Shard
from fedq_protos.tasks import Assignment, Train
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch.batch_schedule import BatchSchedule
from fedq_worker.trainer.pytorch.feeds import Feed
from fedq_worker.trainer.pytorch.lanes import Lane
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Pacing, Stepper, StepRule

OWN_STATE = "own"


class ClientContext(Protocol):
    """What all the clients of one task have in common."""

    seed: int
    round: int
    weights: Tensors
    personal: Tensors
    shared: Tensors
    is_limited: bool
    updates_itself: bool
    feed: Callable[[Shard], Feed]

    def for_client(self, state: Blob | None) -> tuple[Tensors, Tensors]:
        """All that it has kept, and what its replica must hold: the weights and its own layers."""


class LocalClient:
    """Lasts for one client of one task. What must outlast it is in `state_to_keep`."""

    def __init__(
        self,
        context: ClientContext,
        work: Train,
        strategy: Strategy,
        assignment: Assignment,
        lane: Lane,
        pulse: Callable[[], None],
    ) -> None:
        self._context, self._work, self._strategy = context, work, strategy
        self._assignment, self._lane, self._pulse = assignment, lane, pulse
        kept, self._first = context.for_client(assignment.state)
        self.received = list(kept.values())
        self._optimizer_state, self._residual = under("optimizer", kept), under("residual", kept)
        self._is_loaded = self._has_descended = False
        self.id, self.steps = assignment.client, assignment.steps
        self.start = {k: v for k, v in context.weights.items() if k in lane.replica.parameters}
        self.state = under("strategy", kept)
        self.shared = context.shared
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=lane.replica.device)
        self.loss_deviation = 0.0
        self.optimizer = {"name": work.optimizer.name} | work.optimizer.args
        self.optimizer_steps = -(-self.steps // work.options.accumulate)
        self._means, self._round_numbers = Means(lane.replica.device), dict[str, torch.Tensor]()
        own_state = None if work.privacy else under(OWN_STATE, kept)
        self._own_context = lane.replica.set_context(
            self._first, round=context.round, client=self.id, lr=work.lr, state=own_state
        )

    @property
    def numbers(self) -> Callable[[], dict[str, float]]:
        """What the user's own code has returned. The call waits for the device."""
        means, for_the_round = self._means, self._round_numbers
        return lambda: recordable(means.result() | for_the_round, "training")

    def _load(self) -> None:
        """Left until the replica is used, since it copies the whole model."""
        if not self._is_loaded:
            self._lane.replica.load(self._first)
            self._is_loaded = True

    @property
    def _replica(self) -> Replica:
        self._load()
        return self._lane.replica

    @property
    def weights(self) -> Tensors:
        live = self._replica.parameters
        return {name: live[name].detach().contiguous() for name in self.start}

    @property
    def change(self) -> Tensors:
        return {name: weight - self.start[name] for name, weight in self.weights.items()}

    def train(self, anchors: Tensors | None = None) -> None:
        self._take_steps(anchors or {}, sums_gradients=False, descends=True)

    def sum_gradients(self, *, train: bool = False, anchors: Tensors | None = None) -> Tensors:
        sums = self._take_steps(anchors or {}, sums_gradients=True, descends=train).gradient_sums
        return {
            name: sums[name].to(start.dtype, copy=True).contiguous()
            for name, start in self.start.items()
        }

    def upload(self) -> Tensors:
        """Run the strategy's local half, then the job's compression. Buffers pass by both."""
        update = self._strategy.local_update(self)
        if isinstance(own := self._lane.replica.objective, OwnObjective) and self._is_loaded:
            self._replica.require_nothing_lost(own.name)
        if self._strategy.uploads == "gradients" and not self._has_descended:
            self._require_unchanged_weights()
        update = encoded(update, self._strategy, self._work.compression, self.start, self._residual)
        return update | self._now(self._context.weights.keys() - self.start)

    def state_to_keep(self) -> Tensors:
        return (
            prefixed("optimizer", self._optimizer_state if self._work.keep_optimizer_state else {})
            | prefixed("strategy", self.state)
            | prefixed("residual", self._residual)
            | prefixed("personal", self._now(self._context.personal))
            | prefixed(OWN_STATE, self._own_state())
        )

    def _own_state(self) -> Tensors:
        state = state_left_in(self._own_context) if self._own_context else {}
        if state:
            require_room(state, sum(each.nbytes for each in self._first.values()))
        return state

    def _require_unchanged_weights(self) -> None:
        moved = torch.stack([self.start[k].ne(weight).any() for k, weight in self.weights.items()])
        for name in compress(self.start, moved.tolist()):
            raise Refused(
                f"the model writes to {name} in its forward pass, and that would be lost, since "
                f"{self._work.strategy.name} sends only gradients; choose another strategy"
            )

    def _now(self, names: Collection[str]) -> Tensors:
        live = self._replica.tensors() if names and self._is_loaded else self._first
        return {name: live[name] for name in sorted(names)}

    def _take_steps(self, anchors: Tensors, *, sums_gradients: bool, descends: bool) -> Stepper:
        work = self._work
        anchored = frozenset(anchors)
        stepper = self._stepper(
            StepRule(
                work.optimizer, self._strategy, anchored, sums_gradients, descends, work.options
            )
        )
        self._load()
        stepper.begin(work.lr, self._optimizer_state, anchors, self._pacing())
        self._step_through(stepper)
        self._round_numbers = stepper.finish()
        self._has_descended |= descends
        self.loss_sum, self._means = stepper.loss_sum.clone(), stepper.numbers.copy()
        if work.keep_optimizer_state:
            kept = stepper.optimizer_state()
            self._optimizer_state = {k: v.to_dense().clone() for k, v in kept.items()}
        return stepper

    def _pacing(self) -> Pacing:
        work, its = self._work, self._assignment
        if not (schedule := work.schedule):
            return Pacing(work.group_lrs, None, its)

        def factor(steps: int) -> float:
            return schedule.factor(its.optimizer_steps_done + steps + 1, its.optimizer_steps_in_all)

        return Pacing(work.group_lrs, factor, its)

    def _stepper(self, rule: StepRule) -> Stepper:
        return self._lane.stepper(rule)

    def _step_through(self, stepper: Stepper) -> None:
        full_batch = min(self._assignment.batch_size, self._assignment.shard.rows)
        for examples, rows, seed in self._batches():
            stepper.step(examples, rows, seed=seed, short=rows.numel() < full_batch)
            self._pulse()

    def _batches(self) -> Iterator[tuple[Tensors, torch.Tensor, int]]:
        """Columns, the batch's rows in them, and the seed of its step."""
        assignment = self._assignment
        feed = self._context.feed(assignment.shard)
        schedule = BatchSchedule(assignment, self._context.seed, shuffle=self._work.shuffle)
        planned = feed.batches(schedule.plan(seeded=feed.may_draw))
        for step, (examples, rows) in enumerate(planned, assignment.first_step):
            yield examples, rows, schedule.seed("dropout", step)
