"""Items of unequal shape. A table holds them padded, with their shapes in columns of their own."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from fedq_common.data.arrays import Array, Spill, spilled
from fedq_common.data.columns import IGNORED_LABEL, INPUT, TARGET, TOKEN_MASK, TOKENS, rows_in
from fedq_common.data.items import Columns, stacked
from fedq_common.data.structure import Structure, rebuilt, usual_structure
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors

_SHAPE_OF = "shape."


def is_shape_column(name: str) -> bool:
    return name.startswith(_SHAPE_OF)


def with_token_mask(item: Columns) -> Columns:
    """As transformers' collators add one, or the model would attend to the padding."""
    if TOKENS not in item or TOKEN_MASK in item:
        return item
    masked = Columns(item | {TOKEN_MASK: np.ones_like(item[TOKENS])})
    masked.structure = _with_mask_key(item.structure)
    return masked


def _with_mask_key(structure: Structure) -> Structure:
    if isinstance(structure, list):
        return [_with_mask_key(each) for each in structure]
    if isinstance(structure, dict) and TOKENS in structure.values():
        return structure | {TOKEN_MASK.removeprefix(f"{INPUT}."): TOKEN_MASK}
    return structure


def require_paddable(first: Columns, other: Columns) -> None:
    """Padding must not pass for a label."""
    for name in (name for name in first if name.partition(".")[0] == TARGET):
        if first[name].shape == other[name].shape:
            continue
        if other[name].size and other[name].dtype.kind == "f":
            raise InvalidInput(
                f'collate = "pad" can mark only whole-number labels as padding, and {name} holds '
                "floats of unequal shapes; give a collate function and a loss that masks them"
            )
        if len(tree_leaves(first.structure)) != len(tree_leaves(other.structure)):
            raise InvalidInput(f"{name} is a tuple whose length varies; make it a list or a tensor")


def padded_batch(items: Sequence[Columns]) -> Columns:
    """Each column is as large as its largest item."""
    shapes = {name: _largest([item[name].shape for item in items]) for name in items[0]}
    batch = stacked(
        [Columns({k: _padded(k, item[k], shape) for k, shape in shapes.items()}) for item in items]
    )
    batch.structure = items[0].structure
    return batch


def padded_columns(items: Iterable[Columns], scratch: Path | None) -> dict[str, Array]:
    values = defaultdict[str, Spill](lambda: Spill(scratch))
    shapes = defaultdict[str, list[tuple[int, ...]]](list)
    for item in items:
        for name, value in item.items():
            shapes[name].append(value.shape)
            if value.size:  # An empty list has no type of its own.
                values[name].append(value.ravel())
    columns = {}
    for name, own in shapes.items():
        flat, largest = values[name].finish(), _largest(own)
        ends = np.cumsum([math.prod(shape) for shape in own])
        rows = (flat[end - math.prod(s) : end].reshape(s) for end, s in zip(ends, own, strict=True))
        columns[name] = spilled((_padded(name, row, largest)[None] for row in rows), scratch)
        if len(set(own)) > 1:
            columns[_SHAPE_OF + name] = np.array(own, np.int64)
    return columns


def _largest(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*shapes, strict=True)))


def _padded(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    if value.shape == shape:
        return value
    dtype = value.dtype if value.size else np.dtype(np.int8)  # Any other type widens this one.
    is_label = name.partition(".")[0] == TARGET and dtype.kind != "f"
    whole = (
        np.full(shape, IGNORED_LABEL, np.promote_types(dtype, np.int8))
        if is_label
        else np.zeros(shape, dtype)
    )
    whole[tuple(map(slice, value.shape))] = value
    return whole


def trimmed(stored: Tensors) -> Tensors:
    """Rows of a table, padded only as far as the largest of them."""
    batch = {name: column for name, column in stored.items() if not is_shape_column(name)}
    for name in (name for name in batch if _SHAPE_OF + name in stored):
        sizes = stored[_SHAPE_OF + name].amax(0).tolist()
        batch[name] = batch[name][(slice(None), *map(slice, sizes))].contiguous()
    return batch


def items_in(stored: Tensors, structure: Structure) -> list[Any]:
    """Rows of a table, as the items that they were."""
    rows = (
        trimmed({k: v[row : row + 1] for k, v in stored.items()}) for row in range(rows_in(stored))
    )
    structure = structure or usual_structure(stored)
    items = (rebuilt(structure, {k: v[0] for k, v in row.items()}, is_batch=False) for row in rows)
    return [tuple(item) if isinstance(item, list) else item for item in items]
