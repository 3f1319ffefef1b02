"""Merging a round's spooled updates, a slice at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from fedq_common.secure.opening import OpenedSum
from fedq_common.strategies import takes_the_mean
from fedq_common.strategies.base import Strategy
from fedq_common.tensors import Spec, TensorFile, Tensors, slices
from fedq_common.updates.pairwise_sum import PairwiseSum, is_averaged, sum_dtype, weighted
from fedq_coordinator.aggregation.checks import CheckedUpdate

# Small enough to stay in the processor's cache while every client is added to it.
_SLICE_ELEMENTS = 2**18
# For a rule that stacks the slices of all the clients.
_STACK_ELEMENTS = 2**24


@dataclass
class _Slice:
    """The strategies' `Updates`."""

    checked_updates: list[CheckedUpdate]
    discounts: list[float]
    name: str
    part: slice

    def _read(self, checked: CheckedUpdate) -> Tensor:
        assert checked.update
        values = checked.update.read(self.name, self.part)
        return values.to(sum_dtype(values.dtype))

    def total(self) -> Tensor:
        pairwise = PairwiseSum()
        for each, discount in zip(self.checked_updates, self.discounts, strict=True):
            value = self._read(each)
            leaf = value if each.is_sum else weighted(value, each.examples * discount)
            pairwise.add(each.position, leaf)
        return pairwise.total()

    def mean(self) -> Tensor:
        first, *others = self.checked_updates
        if not others and not first.is_sum:
            # n·x/n is not always x, and one client is plain training.
            return self._read(first) * self.discounts[0]
        return self.total() / sum(each.examples for each in self.checked_updates)

    def stack(self) -> Tensor:
        return torch.stack([self._read(each) for each in self.checked_updates])


class Merged(ABC):
    """Each uploaded tensor over all of a round's clients."""

    _specs: Mapping[str, Spec]

    @abstractmethod
    def slices(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Flat, and in at least float32."""

    def whole(self) -> Tensors:
        combined = {}
        for name, spec in self._specs.items():
            flat = torch.empty(spec.numel, dtype=sum_dtype(spec.dtype))
            for part, merged in self.slices(name):
                flat[part] = merged
            combined[name] = flat.reshape(spec.shape)
        return combined


class Unmasked(Merged):
    """From their sum alone. Whole numbers get their rounded mean."""

    def __init__(
        self, opened: OpenedSum, specs: Mapping[str, Spec], start: TensorFile | None
    ) -> None:
        self._opened, self._specs, self._start = opened, specs, start

    def slices(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        for part, mean in self._opened.slices(name, self._start):
            yield part, mean if is_averaged(self._specs[name].dtype) else mean.round()


class Merge(Merged):
    """From each client's own update."""

    def __init__(
        self, strategy: Strategy, checked_updates: list[CheckedUpdate], buffers: Set[str]
    ) -> None:
        self._strategy, self._buffers = strategy, buffers
        self._counted = [each for each in checked_updates if each.update]
        self._discounts = [strategy.discount(each.staleness or 0) for each in self._counted]
        self._length = _SLICE_ELEMENTS
        if not takes_the_mean(strategy):
            self._length = max(1, min(self._length, _STACK_ELEMENTS // len(self._counted)))
        assert self._counted[0].update
        self._specs = self._counted[0].update.specs

    def slices(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        spec = self._specs[name]
        # A buffer is a value, not a change: a discount would pull it toward zero.
        discounts = [1.0] * len(self._counted) if name in self._buffers else self._discounts
        for part in slices(spec.numel, self._length):
            updates = _Slice(self._counted, discounts, name, part)
            merged = self._strategy.combine(updates) if is_averaged(spec.dtype) else updates.total()
            yield part, merged.to(sum_dtype(spec.dtype)).reshape(len(range(spec.numel)[part]))
