"""The numbers that a user's code returns, checked before they go into the history."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_protos.metrics import is_figure_name
from fedq_protos.reports import MAX_NUMBERS


def numbers_in(returned: Mapping[Any, object], source: str) -> Tensors:
    """Tensors stay where they are, so that a GPU need not wait."""
    if len(returned) > MAX_NUMBERS:
        raise InvalidInput(f"{source} returned {len(returned)} numbers; the limit is {MAX_NUMBERS}")
    return {str(key): number(key, value, source) for key, value in returned.items()}


def number(key: object, value: object, source: str) -> Tensor:
    if not is_figure_name(key):
        raise InvalidInput(
            f"{source} returned the key {key!r:.80}, which the history cannot hold; use up to 64 "
            'letters, digits and _ . / - that are not "examples" and do not end in _uncertainty'
        )
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        value = torch.tensor(np.asarray(value, np.float64))
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64)
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).double()
    found = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else ""
    raise InvalidInput(
        f"{source} returned a {type(value).__name__}{found and ' '}{found} as {key!r}, "
        "which cannot be recorded; it must be one number"
    )


def recordable(numbers: Mapping[str, Tensor | float], source: str) -> dict[str, float]:
    values = {key: float(each) for key, each in numbers.items()}
    for key in (key for key, value in values.items() if not math.isfinite(value)):
        raise InvalidInput(f"{source} gave {values[key]} as {key!r}, which cannot be recorded")
    if len(values) > MAX_NUMBERS:
        raise InvalidInput(f"{source} gave {len(values)} numbers; the limit is {MAX_NUMBERS}")
    return values


class Means:
    """Of numbers by name, weighted by examples. Its tensors never move once they are made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # For each name, the weighted sum and then the weight.
        self.sums: Tensors = {}

    def add(self, numbers: Tensors, examples: int) -> None:
        for key, value in numbers.items():
            if key not in self.sums:
                self.sums[key] = torch.zeros(2, dtype=torch.float64, device=self._device)
            self.sums[key][0].add_(value, alpha=examples)
            self.sums[key][1].add_(examples)

    def clear(self) -> None:
        for each in self.sums.values():
            each.zero_()

    def copy(self) -> "Means":
        means = Means(self._device)
        means.sums = {key: each.clone() for key, each in self.sums.items()}
        return means

    def result(self) -> Tensors:
        return {key: each[0] / each[1] for key, each in sorted(self.sums.items()) if each[1]}
