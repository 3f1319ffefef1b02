"""The items of a user's dataset as named columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedq_common.data.arrays import Array, torch_dtype_for
from fedq_common.data.columns import TARGET, input_columns
from fedq_common.data.structure import Structure, flattened
from fedq_common.errors import InvalidInput


class Columns(dict[str, Array]):
    """An item or a batch, already as named arrays."""

    # Those made from images that have more than 8 bits, and so were not scaled.
    deep: frozenset[str] = frozenset()
    structure: Structure = None


def columns_of(item: Any, row: int) -> Columns:
    return item if isinstance(item, Columns) else _columns(item, f"item {row} of the dataset")


def columns_of_batch(batch: Any, rows: int) -> Columns:
    """Of what the user's collate function has returned."""
    columns = _columns(batch, "the batch from `collate`", is_batch=True)
    for name, value in columns.items():
        if value.shape[:1] != (rows,):
            raise InvalidInput(
                f"`collate` gave {name} the shape {value.shape} for {rows} items; "
                "each tensor of a batch needs one row for each item"
            )
    return columns


def _columns(item: Any, where: str, *, is_batch: bool = False) -> Columns:
    values, structure = flattened(item, is_batch=is_batch)
    if not input_columns(values):
        raise InvalidInput(f"{where} has no input")
    columns = Columns(
        {
            name: _array(value, f"{name} in {where}", is_label=name == TARGET)
            for name, value in values.items()
        }
    )
    columns.deep = frozenset(name for name, value in values.items() if _is_deep(value))
    columns.structure = structure
    return columns


def check_alike(first: Columns, other: Columns, row: int, *, in_shape: bool = True) -> None:
    if first.keys() != other.keys():
        raise InvalidInput(
            f"item {row} of the dataset has {', '.join(other)}, but others have {', '.join(first)}"
        )
    for name in first.deep ^ other.deep:
        raise InvalidInput(
            f"{name} is a 16-bit or 32-bit image in some items but not in others, as item {row} of "
            "the dataset shows; only 8-bit ones are divided by 255, so scale all in a transform"
        )
    for name, value in other.items():
        if value.ndim != first[name].ndim or (in_shape and value.shape != first[name].shape):
            raise InvalidInput(
                f"{name} has shape {value.shape} in item {row} of the dataset but "
                f"{first[name].shape} in others; resize or pad all items to one shape"
                + ', or set collate = "pad"'
                * in_shape
            )


def stacked(items: Sequence[Columns]) -> Columns:
    batch = Columns({name: np.stack([item[name] for item in items]) for name in items[0]})
    batch.structure = items[0].structure
    return batch


def _array(value: Any, name: str, *, is_label: bool) -> Array:
    if isinstance(value, Image.Image):
        value = _pixels(value, name, is_label=is_label)
    elif isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidInput(f"{name} has parts of different lengths") from None
    if array.dtype.name == "uint64" and (array >= 2**63).any():
        raise InvalidInput(f"{name} has a number too large for int64")
    # Always a copy, because a dataset may fill one buffer again for each item.
    array = array.astype(torch_dtype_for(array.dtype, name))
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InvalidInput(f"{name} has a NaN or an infinity")
    return array


def _is_deep(value: Any) -> bool:
    return isinstance(value, Image.Image) and value.mode.startswith(("I", "F"))


def _pixels(image: Image.Image, name: str, *, is_label: bool) -> Array:
    """As torchvision's ToTensor gives them, but it takes a palette's indices for brightness."""
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO" and not image.tell():
        raise InvalidInput(f"{name} has several frames; stack them, or take one with .copy()")
    if image.mode == "P" and not _is_grey(image):
        if is_label:  # A segmentation mask, whose indices are its classes.
            return np.asarray(image)
        raise InvalidInput(f'{name} is an image with a palette; use its .convert("RGB")')
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if pixels.dtype == bool:
        return pixels.astype(np.float32)
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def _is_grey(image: Image.Image) -> bool:
    """Whether each index is its own colour's brightness."""
    return bool((np.asarray(image.convert("RGBA"))[..., :3] == np.asarray(image)[..., None]).all())
