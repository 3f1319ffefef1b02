"""From a round's spooled updates to its new weights, a slice at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedq_common.fold import Fold, is_averaged, sum_dtype, weighted
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Tensors, slices
from fedq_coordinator.checks import Contribution

# Small enough to stay in the processor's cache while every client is added to it.
_SLICE_ELEMENTS = 2**18


@dataclass
class _Slice:
    """The strategies' `Updates`."""

    contributions: list[Contribution]
    name: str
    part: slice

    def _read(self, contribution: Contribution) -> Tensor:
        assert contribution.update
        return contribution.update.read(self.name, self.part)

    def total(self) -> Tensor:
        fold = Fold()
        for each in self.contributions:
            value = self._read(each)
            fold.add(each.position, value if each.is_sum else weighted(value, each.examples))
        return fold.total()

    def mean(self) -> Tensor:
        first, *others = self.contributions
        if not others and not first.is_sum:
            return self._read(first)  # n·x/n is not always x, and one client is plain training.
        return self.total() / sum(each.examples for each in self.contributions)


def combine(strategy: Strategy, contributions: list[Contribution]) -> Tensors:
    """Each uploaded tensor over all the clients, in at least float32."""
    counted = sorted((c for c in contributions if c.update), key=lambda each: each.position)
    assert counted[0].update
    combined = {}
    for name, spec in counted[0].update.specs.items():
        flat = torch.empty(spec.numel, dtype=sum_dtype(spec.dtype))
        for part in slices(spec.numel, _SLICE_ELEMENTS):
            updates = _Slice(counted, name, part)
            flat[part] = strategy.combine(updates) if is_averaged(spec.dtype) else updates.total()
        combined[name] = flat.reshape(spec.shape)
    return combined
