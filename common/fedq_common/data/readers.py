"""Examples from .npz and IDX files."""

import gzip
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedq_common.errors import InvalidInput

_IDX_IMAGES = re.compile(r"images([-.])idx\d")
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Examples(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]
    # What the format itself says x should be divided by.
    divide_by: float = 1.0


def files_of(path: Path, split: str) -> list[Path]:
    """The files that `path` stands for: one archive, or IDX images and their labels."""
    if path.is_dir():
        pattern = f"*{'train' if split == 'train' else 't10k'}-images[-.]idx*"
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        # One file may lie there both packed and unpacked; two different ones are ambiguous.
        if len({file.name.removesuffix(".gz") for file in found}) != 1:
            raise InvalidInput(f"{path} must hold exactly one IDX file named like {pattern}")
        path = found[0]
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist")
    if path.suffix.lower() == ".npz":
        return [path]
    if not _IDX_IMAGES.search(path.name):
        raise InvalidInput(
            f"{path} is neither an .npz file nor IDX images named like train-images-idx3-ubyte.gz"
        )
    labels = path.with_name(_IDX_IMAGES.sub(r"labels\1idx1", path.name))
    if not labels.is_file():
        raise InvalidInput(f"{labels}, which would hold the labels of {path.name}, does not exist")
    return [path, labels]


def read_examples(path: Path, split: str) -> Examples:
    files = files_of(path, split)
    try:
        x, y, divide_by = _read_npz(*files) if len(files) == 1 else _read_idx_pair(*files)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from error
    x, y = _numbers(x, f"{path}: x"), _numbers(y, f"{path}: y")
    if len(x) != len(y):
        raise InvalidInput(f"{path}: x has {len(x)} rows but y has {len(y)}")
    return Examples(x, y, divide_by)


def _read_npz(path: Path) -> Examples:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is cut short, or was not written by numpy.savez")
    with np.load(path) as archive:
        if not {"x", "y"} <= set(archive.files):
            raise ValueError(
                f"it needs arrays named x and y, but has {', '.join(archive.files) or 'none'}; "
                "save it with numpy.savez(path, x=..., y=...)"
            )
        return Examples(archive["x"], archive["y"])


def _read_idx_pair(images: Path, labels: Path) -> Examples:
    x = _read_idx(images)
    # As torchvision does: a channel axis, and pixels between 0 and 1.
    divide_by = 255.0 if x.dtype == np.uint8 else 1.0
    return Examples(x[:, None] if x.ndim == 3 else x, _read_idx(labels), divide_by)


def _read_idx(path: Path) -> NDArray[Any]:
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_DTYPES:
        raise ValueError(f"{path.name} does not start like an IDX file (gzipped ones end in .gz)")
    dtype, start = np.dtype(_IDX_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = np.frombuffer(content[4:start], ">u4").tolist()
    if len(content) != (promised := start + math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{path.name} has {len(content)} bytes, but its header says {promised}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).copy()


def _numbers(array: NDArray[Any], name: str) -> NDArray[Any]:
    """The array in a form that torch takes, or an error that says why it has none."""
    if array.ndim == 0:
        raise InvalidInput(f"{name} is a single value, not one row for each example")
    if 0 in array.shape[1:]:
        raise InvalidInput(f"{name} has shape {array.shape}, so its rows are empty")
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        held = "text" if array.dtype.kind in "SU" else array.dtype.name
        raise InvalidInput(f"{name} holds {held}; it must hold numbers")
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        row = np.unravel_index(finite.argmin(), array.shape)[0]
        raise InvalidInput(f"{name} has a NaN or an infinity in row {row} (counting from 0)")
    wide_unsigned = array.dtype.kind == "u" and array.dtype.itemsize > 1
    return np.ascontiguousarray(array, np.int64 if wide_unsigned else array.dtype.newbyteorder("="))
