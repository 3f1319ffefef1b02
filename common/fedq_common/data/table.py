"""Examples as named columns on disk, and the safetensors files in which they travel."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import JsonValue, TypeAdapter
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedq_common.data.arrays import Array, chunks, mapped
from fedq_common.tensors import Tensors

# In the order in which safetensors lays tensors out, which keeps each one aligned.
_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
# NumPy has no bfloat16, so its bits are kept under a type of their own.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()} | {"BF16": BFLOAT16}
_LENGTH_BYTES = 8
_NUMBERING, _STRUCTURE = "numbering", "structure"
_JSON = TypeAdapter[JsonValue](JsonValue)


class RawFeatures(NamedTuple):
    """What a table's inputs stand for before they are prepared. A missing number is NaN."""

    names: list[str]
    # A categorical column holds places in its list here, or a negative number for another value.
    levels: dict[str, list[str]]
    # For each row, unless no row may be dropped.
    is_complete: Array | None


class Table(NamedTuple):
    source: str
    columns: dict[str, Array]
    divide_by: float = 1.0
    # The number of each class by name, if the examples came from a Dataset that says so.
    numbering: dict[str, int] | None = None
    # How its items nest their columns, unless that is as for a file.
    structure: JsonValue = None
    raw: RawFeatures | None = None

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: Tensor | Array | slice) -> Tensors:
        """These rows as tensors that share no memory with the table."""
        index = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return {name: _fresh(column[index]) for name, column in self.columns.items()}

    def write(self, path: Path, rows: Array | None = None) -> None:
        """Write these rows, or all, in the very bytes that the safetensors library would."""
        count = self.rows if rows is None else len(rows)
        kinds = list(_CODES)
        columns = sorted(self.columns.items(), key=lambda c: (kinds.index(c[1].dtype.name), c[0]))
        with path.open("wb") as file:
            notes = {_NUMBERING: self.numbering, _STRUCTURE: self.structure}
            file.write(_header(columns, count, notes))
            for _, column in columns:
                for part in chunks(column, count):
                    file.write(column[part if rows is None else rows[part]].tobytes())


def open_table(path: Path) -> Table:
    """A file that `Table.write` made."""
    return Table(str(path), map_safetensors(path), structure=structure_in(path))


def structure_in(path: Path) -> JsonValue:
    with safe_open(path, "numpy") as file:
        return _JSON.validate_json((file.metadata() or {}).get(_STRUCTURE, "null"))


def numbering_in(path: Path) -> dict[str, int]:
    """That of the table which was written there. Empty if it had none, or this is no table."""
    try:
        with safe_open(path, "numpy") as file:
            return TypeAdapter(dict[str, int]).validate_json((file.metadata() or {})[_NUMBERING])
    except (KeyError, SafetensorError, ValueError):
        return {}


def map_safetensors(path: Path) -> dict[str, Array]:
    """The file's tensors as read-only arrays, or ValueError."""
    try:
        with safe_open(path, "numpy"):  # Checks the header against the file.
            pass
    except SafetensorError as error:
        raise ValueError("it is cut short, or is not a safetensors file") from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        arrays = {}
        for name, entry in sorted(header.items()):
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"tensor {name!r:.200} has the unsupported dtype {entry['dtype']}")
            offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
            arrays[name] = mapped(file, _DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)
    return arrays


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)  # NumPy works the name out each time.
    return found


def _fresh(array: Array) -> Tensor:
    # Allocated by torch, because kernels round differently on memory that is aligned otherwise.
    tensor = torch.empty(array.shape, dtype=_torch_dtype(array.dtype), device="cpu")
    tensor.numpy()[...] = array
    return tensor


def _header(columns: list[tuple[str, Array]], rows: int, notes: Mapping[str, object]) -> bytes:
    entries: dict[str, object] = {}
    if metadata := {key: json.dumps(note) for key, note in notes.items() if note}:
        entries["__metadata__"] = metadata
    start = 0
    for name, column in columns:
        end = start + rows * column[:1].nbytes
        entries[name] = {
            "dtype": _CODES[column.dtype.name],
            "shape": [rows, *column.shape[1:]],
            "data_offsets": [start, end],
        }
        start = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
