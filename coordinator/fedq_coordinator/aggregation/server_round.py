"""One round on the coordinator: what a strategy's server half is handed."""

from functools import cached_property

from fedq_common.data.batches import examples_in
from fedq_common.tensors import Tensors, prefixed, under
from fedq_common.training import optimizers
from fedq_common.updates.patches import add_change
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import StoredRun


class ServerRound:
    def __init__(self, run: StoredRun, examples: int) -> None:
        self._run, self._examples = run, examples
        self.round = run.head.round + 1
        kept = run.blobs.load(run.head.server_state)
        self._optimizer_state = under("optimizer", kept)
        self.state = under("strategy", kept)
        self.shared = run.blobs.load(run.head.shared)
        self.change_to_send: Tensors | None = None

    @cached_property
    def weights(self) -> Tensors:
        everything = self._run.blobs.load(self._run.head.weights)
        return {name: everything[name] for name in self._run.plan.parameters}

    @cached_property
    def participation(self) -> float:
        if self._run.plan.job.protects == "client":  # The real share would tell who was drawn.
            return self._run.plan.job.round.fraction
        everyone = assign(self._run, list(self._run.plan.clients))
        return self._examples / sum(map(examples_in, everyone))

    def moved_by(self, change: Tensors, *, send_change: bool = False) -> Tensors:
        if not send_change:
            return {name: weight + change[name] for name, weight in self.weights.items()}
        self.change_to_send = {k: change[k].to(weight.dtype) for k, weight in self.weights.items()}
        return add_change(self.weights, self.change_to_send)

    def descend(self, gradients: Tensors) -> Tensors:
        weights = {name: weight.clone() for name, weight in self.weights.items()}
        for name, weight in weights.items():
            weight.grad = gradients[name].to(weight.dtype)
        job = self._run.plan.job
        optimizer = optimizers.make_optimizer(
            job.train.named_optimizer, weights, lr=job.lr(self.round)
        )
        optimizers.load_state(optimizer, weights, self._optimizer_state)
        optimizer.step()
        self._optimizer_state = optimizers.state_of(optimizer, weights)
        return weights

    def state_to_keep(self) -> Tensors:
        return prefixed("optimizer", self._optimizer_state) | prefixed("strategy", self.state)
