"""One client's round on a replica: what a strategy's local half is handed."""

from collections.abc import Callable, Collection
from itertools import compress
from typing import Protocol

import torch

from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors, prefixed, under
from fedq_common.updates.transforms import transforms_of
from fedq_protos.names import Blob
from fedq_protos.shards import Shard
from fedq_protos.tasks import Assignment, Train
from fedq_worker.trainer.privacy.redaction import Refused
from fedq_worker.trainer.pytorch.batch_schedule import BatchSchedule
from fedq_worker.trainer.pytorch.feeds import Feed
from fedq_worker.trainer.pytorch.lanes import Lane
from fedq_worker.trainer.pytorch.replica import Replica
from fedq_worker.trainer.pytorch.stepper import Stepper, StepRule


class ClientContext(Protocol):
    """What all the clients of one task have in common."""

    seed: int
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
        if self._strategy.uploads == "gradients" and not self._has_descended:
            self._require_unchanged_weights()
        for transform in transforms_of(self._strategy, self._work.compression):
            update = transform.encode(update, self.start.items(), self._residual)
        return update | self._now(self._context.weights.keys() - self.start)

    def state_to_keep(self) -> Tensors:
        return (
            prefixed("optimizer", self._optimizer_state if self._work.keep_optimizer_state else {})
            | prefixed("strategy", self.state)
            | prefixed("residual", self._residual)
            | prefixed("personal", self._now(self._context.personal))
        )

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
        stepper = self._stepper(
            StepRule(work.optimizer, self._strategy, frozenset(anchors), sums_gradients, descends)
        )
        self._load()
        stepper.begin(work.lr, self._optimizer_state, anchors)
        self._step_through(stepper)
        self._has_descended |= descends
        self.loss_sum = stepper.loss_sum.clone()
        if work.keep_optimizer_state:
            kept = stepper.optimizer_state()
            self._optimizer_state = {k: v.to_dense().clone() for k, v in kept.items()}
        return stepper

    def _stepper(self, rule: StepRule) -> Stepper:
        return self._lane.stepper(rule)

    def _step_through(self, stepper: Stepper) -> None:
        assignment = self._assignment
        feed = self._context.feed(assignment.shard)
        full_batch = min(assignment.batch_size, assignment.shard.rows)
        schedule = BatchSchedule(assignment, self._context.seed, shuffle=self._work.shuffle)
        planned = feed.batches(schedule.plan(seeded=feed.may_draw))
        for step, (examples, rows) in enumerate(planned, assignment.first_step):
            seed = schedule.seed("dropout", step)
            stepper.step(examples, rows, seed=seed, short=rows.numel() < full_batch)
            self._pulse()
