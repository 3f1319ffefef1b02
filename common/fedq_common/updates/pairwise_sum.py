"""The sum of n·x over a round's clients, in an order fixed by their positions alone.

Positions are the leaves of a binary tree, and missing leaves are skipped. A worker that sums an
aligned range of 2^k positions therefore computes the very subtree that the coordinator would.
"""

import torch
from torch import Tensor


def is_averaged(dtype: torch.dtype) -> bool:
    """Integer and boolean tensors, such as BatchNorm's counter, take their maximum instead."""
    return dtype.is_floating_point or dtype.is_complex


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if is_averaged(dtype) else dtype


def weighted(value: Tensor, weight: float) -> Tensor:
    """A new leaf. Multiplying apart from adding rules out a fused, differently rounded step."""
    return value.to(sum_dtype(value.dtype)) * weight if is_averaged(value.dtype) else value.clone()


class PairwiseSum:
    """Takes leaves or subtrees by rising position, and holds at most one tensor a level."""

    def __init__(self) -> None:
        self._position = 0
        # Each partial sum, with the level at which it meets the one to its left.
        self._stack: list[tuple[int, Tensor]] = []

    def add(self, position: int, value: Tensor) -> None:
        """Takes ownership of `value`."""
        level = (position ^ self._position).bit_length()
        while len(self._stack) > 1 and self._stack[-1][0] < level:
            self._merge_last_two()
        self._stack.append((level, value))
        self._position = position

    def total(self) -> Tensor:
        while len(self._stack) > 1:
            self._merge_last_two()
        return self._stack[0][1]

    def _merge_last_two(self) -> None:
        _, right = self._stack.pop()
        _, left = self._stack[-1]
        if is_averaged(left.dtype):
            left.add_(right)
        else:
            torch.maximum(left, right, out=left)
