"""One round on the coordinator: what a strategy's server half is handed."""

from collections.abc import Callable
from functools import cache

from fedq_common.data.batches import examples_in
from fedq_common.tensors import Tensors, prefixed, under
from fedq_common.training import optimizers
from fedq_common.updates.patches import add_change
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import StoredRun
from fedq_protos.job import Job


class ServerRound:
    """The weights are read, and the participation worked out, only if the strategy asks."""

    def __init__(
        self,
        job: Job,
        number: int,
        kept: Tensors,
        shared: Tensors,
        weights: Callable[[], Tensors],
        participation: Callable[[], float],
    ) -> None:
        self._job, self.round, self.shared = job, number, shared
        self._weights, self._participation = cache(weights), cache(participation)
        self._optimizer_state = under("optimizer", kept)
        self.state = under("strategy", kept)
        self.change_to_send: Tensors | None = None

    @classmethod
    def after(cls, run: StoredRun, examples: int) -> "ServerRound":
        """The round that follows the last commit, in which this many examples were counted."""
        head, plan = run.head, run.plan

        def weights() -> Tensors:
            everything = run.blobs.load(head.weights)
            return {name: everything[name] for name in plan.parameters}

        def participation() -> float:
            if plan.job.protects == "client":  # The real share would tell who was drawn.
                return plan.job.round.fraction
            return examples / sum(map(examples_in, assign(run, list(plan.clients))))

        kept, shared = run.blobs.load(head.server_state), run.blobs.load(head.shared)
        return cls(plan.job, head.round + 1, kept, shared, weights, participation)

    @property
    def weights(self) -> Tensors:
        return self._weights()

    @property
    def participation(self) -> float:
        return self._participation()

    def moved_by(self, change: Tensors, *, send_change: bool = False) -> Tensors:
        if not send_change:
            return {name: weight + change[name] for name, weight in self.weights.items()}
        self.change_to_send = {k: change[k].to(weight.dtype) for k, weight in self.weights.items()}
        return add_change(self.weights, self.change_to_send)

    def descend(self, gradients: Tensors) -> Tensors:
        weights = {name: weight.clone() for name, weight in self.weights.items()}
        for name, weight in weights.items():
            weight.grad = gradients[name].to(weight.dtype)
        job = self._job
        optimizer = optimizers.make_optimizer(
            job.train.named_optimizer, weights, job.rates(self.round)
        )
        optimizers.load_state(optimizer, weights, self._optimizer_state)
        optimizer.step()
        self._optimizer_state = optimizers.state_of(optimizer, weights)
        return weights

    def state_to_keep(self) -> Tensors:
        return prefixed("optimizer", self._optimizer_state) | prefixed("strategy", self.state)
