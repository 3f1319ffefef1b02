"""The lossless half of compression: the shortest exact form of a sparse or coarse tensor.

A packed tensor is msgpack: [positions, values], each a list that starts with its form's name.

    positions  ["all"]
               ["gaps", count, width, low bits, high bits]   Rice-coded gaps between nonzeros
               ["block", rows, columns]                      bitmaps over axes 0 and 1
    values     ["raw", bytes]
               ["signs", magnitude, bits]
               ["int8", step, bytes]
               ["bf16", bytes]
"""

import math
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedq_common.tensors import Spec, Tensors
from fedq_common.updates.compression import int8_step

# In a file, this marks a tensor of packed bytes that stands for the one named by the rest.
_MARK = "#"

_Form = list[Any]


def pack_all(tensors: Tensors) -> Tensors:
    """Each tensor packed, or as it is where that is no longer."""
    packed = {}
    for name, tensor in tensors.items():
        can_pack = tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all()
        if can_pack and len(content := pack(tensor)) < tensor.nbytes:
            packed[_MARK + name] = _tensor(content, torch.uint8)
        else:
            packed[name] = tensor
    return packed


def unpack_all(tensors: Tensors, specs: Mapping[str, Spec]) -> Tensors:
    """Raises ValueError. Tensors that `specs` does not name are left for the caller to find."""
    dense = {}
    for name, tensor in tensors.items():
        if name.startswith(_MARK) and (plain := name.removeprefix(_MARK)) in specs:
            try:
                dense[plain] = unpack(_bytes(tensor), specs[plain])
            except ValueError as error:
                raise ValueError(f"tensor {plain!r} is badly packed: {error}") from error
        else:
            dense[name] = tensor
    return dense


def pack(tensor: Tensor) -> bytes:
    """Exact for finite tensors, but for the sign of zero."""
    nonzero = tensor != 0
    if nonzero.all():
        return msgpack.packb([["all"], _pack_values(tensor.flatten())])
    index = nonzero.flatten().nonzero().flatten()
    forms = [[_pack_gaps(index.cpu().numpy()), _pack_values(tensor.flatten()[index])]]
    if 2 * len(index) > tensor.numel():
        forms.append([["all"], _pack_values(tensor.flatten())])
    if tensor.ndim >= 2:
        grid = nonzero.reshape(*tensor.shape[:2], -1).any(2)
        rows, columns = grid.any(1), grid.any(0)
        if 2 * len(index) > rows.sum() * columns.sum() * tensor[0, 0].numel():
            bitmaps = _bits(rows.cpu().numpy()), _bits(columns.cpu().numpy())
            forms.append([["block", *bitmaps], _pack_values(tensor[rows][:, columns].flatten())])
    return min(map(msgpack.packb, forms), key=len)


def unpack(content: bytes, spec: Spec) -> Tensor:
    """Raises ValueError. Allocates in proportion to `spec` and `content`, whatever that claims."""
    if not spec.dtype.is_floating_point:
        raise ValueError("only floating-point tensors are packed")
    try:
        positions, form = msgpack.unpackb(content)
        dense = torch.zeros(spec.shape, dtype=spec.dtype)
        match positions:
            case ["all"]:
                return _unpack_values(form, spec.numel, spec.dtype).reshape(spec.shape)
            case ["gaps", int(count), int(width), bytes(low), bytes(high)]:
                index = torch.from_numpy(_unpack_gaps(count, width, low, high, spec.numel))
                dense.view(-1)[index] = _unpack_values(form, count, spec.dtype)
            case ["block", bytes(row_bits), bytes(column_bits)]:
                rows = torch.from_numpy(np.flatnonzero(_unbits(row_bits, spec.shape[0])))
                columns = torch.from_numpy(np.flatnonzero(_unbits(column_bits, spec.shape[1])))
                shape = (len(rows), len(columns), *spec.shape[2:])
                block = _unpack_values(form, math.prod(shape), spec.dtype)
                dense[rows[:, None], columns] = block.reshape(shape)
            case _:
                raise ValueError("unknown form of positions")
    except (TypeError, IndexError, RuntimeError, msgpack.UnpackException) as error:
        raise ValueError(str(error)) from error
    return dense


def _pack_gaps(index: NDArray[np.int64]) -> _Form:
    """Each gap's low bits at a fixed width, and apart from them its high bits in unary."""
    gaps = np.diff(index, prepend=-1) - 1
    mean = gaps.mean() if len(gaps) else 0
    width = max(0, round(math.log2(math.log(2) * mean))) if mean else 0
    ends = ((gaps >> width) + 1).cumsum() - 1
    high = np.zeros(ends[-1] + 1 if len(ends) else 0, bool)
    high[ends] = True
    low = np.array([(gaps >> bit & 1).astype(bool) for bit in range(width)], bool)
    return ["gaps", len(index), width, _bits(low), _bits(high)]


def _unpack_gaps(count: int, width: int, low: bytes, high: bytes, numel: int) -> NDArray[np.int64]:
    ends = np.flatnonzero(_unbits(high, 8 * len(high)))
    if len(ends) != count or not 0 <= width <= numel.bit_length() or count > numel:
        raise ValueError("its positions do not match their count")
    if count and (int(ends[-1]) + 1 - count) << width >= numel:
        raise ValueError("a position lies outside the tensor")
    gaps = (np.diff(ends, prepend=-1) - 1) << width
    for bit, plane in enumerate(_unbits(low, width * count).reshape(width, count)):
        gaps |= plane.astype(np.int64) << bit
    index: NDArray[np.int64] = (gaps + 1).cumsum() - 1
    return index


def _pack_values(values: Tensor) -> _Form:
    if not len(values):
        return ["raw", b""]
    if (values.abs() == values[0].abs()).all():
        return ["signs", values[0].abs().item(), _bits((values < 0).cpu().numpy())]
    step = int8_step(values)
    counts = (values.float() / step).to(torch.int8)
    if _multiples(counts, step, values.dtype).equal(values):
        return ["int8", step, _bytes(counts)]
    if (halves := values.bfloat16()).to(values.dtype).equal(values):
        return ["bf16", _bytes(halves)]
    return ["raw", _bytes(values)]


def _unpack_values(form: _Form, count: int, dtype: torch.dtype) -> Tensor:
    match form:
        case ["raw", bytes(content)] if len(content) == count * dtype.itemsize:
            return _tensor(content, dtype)
        case ["signs", float(magnitude), bytes(bits)]:
            signs = 1 - 2 * torch.from_numpy(_unbits(bits, count)).to(torch.int8)
            return signs.to(dtype) * magnitude
        case ["int8", float(step), bytes(content)] if len(content) == count:
            return _multiples(_tensor(content, torch.int8), step, dtype)
        case ["bf16", bytes(content)] if len(content) == 2 * count:
            return _tensor(content, torch.bfloat16).to(dtype)
    raise ValueError("its values do not match their positions")


def _multiples(counts: Tensor, step: float, dtype: torch.dtype) -> Tensor:
    return (counts.float() * step).to(dtype)


def _bits(flags: NDArray[np.bool_]) -> bytes:
    return np.packbits(flags).tobytes()


def _unbits(content: bytes, count: int) -> NDArray[np.uint8]:
    if len(content) != -(-count // 8):
        raise ValueError("a bitmap has the wrong length")
    return np.unpackbits(np.frombuffer(content, np.uint8), count=count)


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _tensor(content: bytes, dtype: torch.dtype) -> Tensor:
    return (
        torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0).to(dtype)
    )
