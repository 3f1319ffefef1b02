"""Samples and noise that nobody can predict. Nothing here takes a seed from a job or a task."""

import math
import os
import secrets

import numpy as np
import torch
from torch import Tensor

from fedq_common.data.partitions import Rows
from fedq_common.tensors import slices

# One draw leaves gaps between the floats it can give, by which a sum betrays what was added.
_DRAWS = 4
_SLICE_ELEMENTS = 2**18


def new_key() -> str:
    return secrets.token_hex(32)


def poisson_sample(population: int, rate: float, key: str | None = None) -> Rows:
    """Each index with probability `rate`, independently. The same key gives the same sample."""
    generator = np.random.default_rng(int(key or new_key(), 16))
    chosen = generator.choice(population, generator.binomial(population, rate), replace=False)
    return np.sort(chosen).astype(np.intp)


def noised(value: Tensor, deviation: float) -> Tensor:
    """Plus Gaussian noise, which is added in float64 and only then rounded."""
    flat = value.flatten().clone()
    for part in slices(len(flat), _SLICE_ELEMENTS):
        noise = _normal(_DRAWS * len(flat[part]), flat.device).view(_DRAWS, -1).sum(0)
        flat[part] = flat[part] + noise * (deviation / math.sqrt(_DRAWS))
    return flat.view(value.shape)


def _normal(count: int, device: torch.device) -> Tensor:
    """Straight from the operating system's bytes: torch's generator keeps 32 bits of a seed."""
    words = torch.frombuffer(bytearray(os.urandom(8 * count)), dtype=torch.int64).to(device)
    within_one = ((words >> 11).double() + 0.5) * 2.0**-52
    return within_one.erfinv_().mul_(math.sqrt(2))
