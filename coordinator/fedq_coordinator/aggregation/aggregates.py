"""What a server step can learn of a round's updates, whether or not they are masked."""

from typing import NamedTuple, Protocol

from fedq_common.secure.encoding import uploaded_specs
from fedq_common.secure.opening import OpenedSum
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import TensorFile, Tensors
from fedq_coordinator.aggregation import central_dp
from fedq_coordinator.aggregation.checks import CheckedUpdate
from fedq_coordinator.aggregation.merge import Merge, Merged, Unmasked
from fedq_coordinator.state.store import StoredRun


class Aggregate(Protocol):
    def merged(self, run: StoredRun, strategy: Strategy) -> Merged: ...

    def clipped_sum(self, run: StoredRun, strategy: Strategy) -> Tensors:
        """For client-level privacy."""


class PlainUpdates(NamedTuple):
    checked: list[CheckedUpdate]

    def merged(self, run: StoredRun, strategy: Strategy) -> Merged:
        buffers = TensorFile(run.blobs.path(run.head.weights)).specs.keys() - run.plan.parameters
        return Merge(strategy, self.checked, buffers)

    def clipped_sum(self, run: StoredRun, strategy: Strategy) -> Tensors:
        return central_dp.clipped_sum(run, strategy, self.checked)


class MaskedUpdates(NamedTuple):
    opened: OpenedSum
    # Those with examples.
    clients: int

    def merged(self, run: StoredRun, strategy: Strategy) -> Merged:
        start = TensorFile(run.blobs.path(run.head.weights))
        return Unmasked(
            self.opened, uploaded_specs(start.specs, run.plan.parameters, strategy), start
        )

    def clipped_sum(self, run: StoredRun, strategy: Strategy) -> Tensors:
        """The sites have clipped, and weighed their clients equally."""
        specs = TensorFile(run.blobs.path(run.head.weights)).specs
        means = Unmasked(self.opened, {name: specs[name] for name in run.plan.parameters}, None)
        return {name: mean.mul_(self.clients) for name, mean in means.whole().items()}
