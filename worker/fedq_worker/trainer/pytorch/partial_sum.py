"""A group's sum of n·x: its subtree of the round's fold, in few operations a client."""

from collections import defaultdict

import torch
from torch import Tensor

from fedq_common.errors import InvalidInput
from fedq_common.tensors import Spec, Tensors, mismatches
from fedq_common.updates.pairwise_sum import PairwiseSum, weighted

# Up to here, an operation costs more to launch than to do.
_SMALL_ELEMENTS = 2**16


class PartialSum:
    """Small tensors of one dtype are joined and summed as one, which changes no bit."""

    def __init__(self) -> None:
        self._specs: dict[str, Spec] = {}
        self._sums: list[tuple[list[str], PairwiseSum]] = []

    def add(self, position: int, update: Tensors, weight: int) -> None:
        if not self._specs:
            self._specs = _specs_of(update)
            self._sums = [(names, PairwiseSum()) for names in _bundles(self._specs)]
        if self._specs != {name: (each.dtype, each.shape) for name, each in update.items()}:
            problem, *_ = mismatches(self._specs, _specs_of(update)).values()
            raise InvalidInput(f"the updates of a group's clients differ: {problem}")
        for names, pairwise in self._sums:
            pairwise.add(position, weighted(_joined([update[name] for name in names]), weight))

    def total(self) -> Tensors:
        total: Tensors = {}
        for names, pairwise in self._sums:
            parts = pairwise.total().split([self._specs[name].numel for name in names])
            total |= {n: p.view(self._specs[n].shape) for n, p in zip(names, parts, strict=True)}
        return total


def _specs_of(update: Tensors) -> dict[str, Spec]:
    return {name: Spec.of(tensor) for name, tensor in update.items()}


def _bundles(specs: dict[str, Spec]) -> list[list[str]]:
    bundles = defaultdict[object, list[str]](list)
    for name, spec in specs.items():
        bundles[spec.dtype if spec.numel <= _SMALL_ELEMENTS else name].append(name)
    return list(bundles.values())


def _joined(tensors: list[Tensor]) -> Tensor:
    flat = [tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]
