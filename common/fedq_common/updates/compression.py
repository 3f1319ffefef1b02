"""The lossy half of compression: rounding a tensor, on its device, to one that packs well."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedq_common.tensors import Tensors
from fedq_protos.tasks import Compression

_INT8_LIMIT = 127
_SMALLEST_EXPONENT = -126  # of a normal float32


def with_error_feedback(
    compress: Callable[[Tensor], Tensor], update: Tensors, residual: Tensors
) -> Tensors:
    """Compress update + residual, and leave in `residual` what that lost."""
    compressed = {}
    for name, change in update.items():
        owed = change + residual[name] if name in residual else change
        # Compression could hide a NaN, which the coordinator should see and name.
        compressed[name] = compress(owed) if owed.numel() and owed.isfinite().all() else owed
        residual[name] = owed - compressed[name]
    return compressed


def largest(tensor: Tensor, count: int) -> Tensor:
    """A mask of exactly `count` largest magnitudes. Of equal ones, lower indices go first."""
    magnitudes = tensor.abs().flatten()
    if 2 * count <= len(magnitudes):
        cut = magnitudes.topk(count, sorted=False).values.min()
    else:
        cut = magnitudes.topk(len(magnitudes) - count + 1, largest=False, sorted=False).values.max()
    kept = magnitudes > cut
    ties = (magnitudes == cut).nonzero().flatten()
    kept[ties[len(ties) - (count - int(kept.sum())) :]] = True
    return kept.reshape(tensor.shape)


def int8_step(tensor: Tensor) -> float:
    """The least power of two of which 127 reach every value. Its multiples are exact."""
    mantissa, exponent = math.frexp(tensor.abs().max().item() / _INT8_LIMIT)
    return 2.0 ** max(exponent - (mantissa == 0.5), _SMALLEST_EXPONENT)


def approximate(settings: Compression, tensor: Tensor) -> Tensor:
    if settings.top_k:
        tensor = tensor * largest(tensor, max(1, round(settings.top_k * tensor.numel())))
    if tensor.is_complex():
        return torch.view_as_complex(_rounded(settings, torch.view_as_real(tensor)))
    return _rounded(settings, tensor)


def _rounded(settings: Compression, tensor: Tensor) -> Tensor:
    if settings.dtype == "bf16":
        return tensor.bfloat16().to(tensor.dtype)
    if settings.dtype == "int8":
        step = int8_step(tensor)
        return ((tensor.float() / step).round() * step).to(tensor.dtype)
    return tensor
