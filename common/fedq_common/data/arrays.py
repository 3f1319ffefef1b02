"""Arrays that may be larger than memory: mapped from files, and visited a chunk at a time."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fedq_common.errors import InvalidInput

Array = NDArray[Any]

CHUNK_BYTES = 8 * 2**20
# Each map holds a file descriptor, of which thousands of small clients would run out.
_SMALLEST_MAP = 2**20


def chunks(array: Array, rows: int | None = None) -> Iterator[slice]:
    """Slices of bounded size over the array's rows, or that many such rows. Never none."""
    step = max(1, CHUNK_BYTES // max(1, array.itemsize * math.prod(array.shape[1:])))
    for start in range(0, max(1, len(array) if rows is None else rows), step):
        yield slice(start, start + step)


def mapped(file: IO[bytes], dtype: DTypeLike, shape: tuple[int, ...], offset: int = 0) -> Array:
    """A read-only array that stays valid after the file is closed."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    if size >= _SMALLEST_MAP:
        return np.asarray(np.memmap(file, dtype, "r", offset, shape))
    file.seek(offset)
    return np.frombuffer(file.read(size), dtype).reshape(shape)


class Spill:
    """Builds an array on disk. Its file has no name, so the space is freed with the array."""

    def __init__(self, scratch: Path | None) -> None:
        self._scratch = scratch
        self._start(np.empty(0))

    def _start(self, like: Array) -> None:
        self._file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        self._dtype, self.row_shape, self.rows = like.dtype, like.shape[1:], 0

    def append(self, chunk: Array) -> None:
        """Add rows of the same shape as before. A wider type widens the earlier rows too."""
        if not self.rows:
            self._dtype, self.row_shape = chunk.dtype, chunk.shape[1:]
        elif (wider := np.promote_types(self._dtype, chunk.dtype)) != self._dtype:
            earlier = self.finish()
            self._start(earlier)
            for part in chunks(earlier):
                self.append(earlier[part].astype(wider))
        self._file.write(chunk.astype(self._dtype, copy=False).tobytes())
        self.rows += len(chunk)

    def finish(self) -> Array:
        with self._file as file:
            file.flush()
            return mapped(file, self._dtype, (self.rows, *self.row_shape))


def spilled(parts: Iterable[Array], scratch: Path | None) -> Array:
    spill = Spill(scratch)
    for part in parts:
        spill.append(part)
    return spill.finish()


def converted(array: Array, convert: Callable[[Array], Array], scratch: Path | None) -> Array:
    return spilled((convert(array[part]) for part in chunks(array)), scratch)


def unpacked(stream: IO[bytes], scratch: Path | None) -> Array:
    """The rest of a stream, as an array of bytes."""
    blocks = iter(lambda: stream.read(CHUNK_BYTES), b"")
    return spilled((np.frombuffer(block, np.uint8) for block in blocks), scratch).view(np.uint8)


def torch_dtype_for(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        held = "text" if dtype.kind in "SU" else dtype.name
        raise InvalidInput(f"{name} holds {held}; it must hold numbers")
    is_wide_unsigned = dtype.kind == "u" and dtype.itemsize > 1
    return np.dtype(np.int64 if is_wide_unsigned else dtype.name)


def check_rows(array: Array, name: str) -> None:
    if array.ndim == 0:
        raise InvalidInput(f"{name} is a single value, not one row for each example")
    if 0 in array.shape[1:]:
        raise InvalidInput(f"{name} has shape {array.shape}, so its rows are empty")


def numbers(array: Array, name: str, scratch: Path) -> Array:
    """The array in a form that torch takes, or an error that says why it has none."""
    check_rows(array, name)
    dtype = torch_dtype_for(array.dtype, name)
    if dtype.kind == "f":
        _refuse(array, lambda part: ~np.isfinite(part), f"{name} has a NaN or an infinity")
    elif array.dtype.name == "uint64":
        _refuse(array, lambda part: part >= 2**63, f"{name} has a number too large for int64")
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    return converted(array, lambda part: part.astype(dtype), scratch)


def weights(array: Array, name: str, scratch: Path) -> Array:
    array = numbers(array, name, scratch)
    if array.size != len(array):
        raise InvalidInput(f"{name} has shape {array.shape}, not one weight for each example")
    _refuse(array, lambda part: part < 0, f"{name} has a negative weight")
    flat = array.reshape(len(array))
    return flat if flat.dtype.kind == "f" else converted(flat, lambda part: part * 1.0, scratch)


def _refuse(array: Array, is_wrong: Callable[[Array], Array], complaint: str) -> None:
    for part in chunks(array):
        if (wrong := is_wrong(array[part])).any():
            row = part.start + np.unravel_index(wrong.argmax(), wrong.shape)[0]
            raise InvalidInput(f"{complaint} in row {row} (counting from 0)")
