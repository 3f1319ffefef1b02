"""Named arrays in .npz and safetensors files."""

import math
import struct
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
from numpy.lib import format as npy

from fedq_common.data import arrays
from fedq_common.data.arrays import Array
from fedq_common.data.columns import INPUT, TARGET, WEIGHT, input_columns
from fedq_common.data.labels import noted
from fedq_common.data.source import layout_of, targets
from fedq_common.data.table import BFLOAT16, Table, map_safetensors
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions

# The end of a zip member's own header: the lengths of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass
class _Archive(ABC):
    """A reader of any file that holds named arrays. It keeps nothing open between calls."""

    foreign_keys: ClassVar[tuple[str, ...]] = ("features", "decimal")
    example: ClassVar[str]

    path: Path

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def array(self, name: str, scratch: Path | None) -> Array: ...

    def files(self) -> list[Path]:
        return [self.path]

    def inspect(self, reading: ReadOptions) -> Layout:
        if not (label := self._roles(reading).get(TARGET)):
            return Layout()
        return layout_of(self.array(label, None), f"{self.path}: {label}", reading)

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        return self._read(self._roles(reading), layout, scratch)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        return self._read(self._inputs(reading), layout, scratch)

    def _read(self, roles: dict[str, str], layout: Layout, scratch: Path) -> Table:
        columns, last = {}, list(roles)[-1]
        for column, name in roles.items():
            array, called = self.array(name, scratch), f"{self.path}: {name}"
            if column == TARGET:
                columns[column] = targets(array, called, layout, scratch)
            else:
                check = arrays.weights if column == WEIGHT else arrays.numbers
                columns[column] = check(array, called, scratch)
        for column, array in columns.items():
            if len(array) != len(columns[last]):
                raise InvalidInput(
                    f"{self.path}: {roles[column]} has {len(array)} rows "
                    f"but {roles[last]} has {len(columns[last])}"
                )
        return Table(str(self.path), columns)

    def _roles(self, reading: ReadOptions) -> dict[str, str]:
        """The name of the array for each column."""
        is_unlabelled = self.names() and len(input_columns(self.names())) == len(self.names())
        others = (
            {} if is_unlabelled and not reading.label else {TARGET: reading.only_label or TARGET}
        )
        if reading.sample_weight:
            others[WEIGHT] = reading.sample_weight
        for name in others.values():
            if name not in self.names() or name == INPUT:
                raise self._lacks(name)
        return self._inputs(reading) | others

    def _lacks(self, name: str) -> InvalidInput:
        complaint = f"{self.path} needs an array named {name}; save it with {self.example}"
        return noted(InvalidInput(complaint), f"It has: {', '.join(self.names()) or 'none'}")

    def _inputs(self, reading: ReadOptions) -> dict[str, str]:
        others = reading.only_label, reading.sample_weight
        if not (inputs := [name for name in input_columns(self.names()) if name not in others]):
            raise self._lacks(INPUT)
        numbered = [name for name in inputs if name[2:].isdigit()]
        in_order = [f"{INPUT}.{position}" for position in range(len(inputs))]
        if (numbered and numbered != in_order) or (INPUT in inputs and len(inputs) > 1):
            raise InvalidInput(
                f"{self.path} has the inputs {', '.join(inputs):.200}; name a single one x, "
                "and several either x.0, x.1 and so on or x.NAME"
            )
        return {name: name for name in inputs}


class Safetensors(_Archive):
    kind: ClassVar[str] = "a safetensors file"
    example = 'save_file({"x": ..., "y": ...}, path)'

    def names(self) -> list[str]:
        return list(map_safetensors(self.path))

    def array(self, name: str, scratch: Path | None) -> Array:
        array = map_safetensors(self.path)[name]
        if array.dtype != BFLOAT16:
            return array
        arrays.check_rows(array, f"{self.path}: {name}")
        return arrays.converted(array, _widen_bfloat16, scratch)


class Npz(_Archive):
    kind: ClassVar[str] = "an .npz file"
    example = "numpy.savez(path, x=..., y=...)"

    def names(self) -> list[str]:
        if not zipfile.is_zipfile(self.path):
            raise ValueError("it is cut short, or was not written by numpy.savez")
        with zipfile.ZipFile(self.path) as archive:
            return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

    def array(self, name: str, scratch: Path | None) -> Array:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as member:
            entry = archive.getinfo(f"{name}.npy")
            shape, is_fortran, dtype = _npy_header(member, name)
            start, size = member.tell(), math.prod(shape) * dtype.itemsize
            if entry.file_size - start != size:
                raise ValueError(f"{name} is not as long as its header says")
            if entry.compress_type == zipfile.ZIP_STORED:
                while member.read(arrays.CHUNK_BYTES):  # zipfile verifies the checksum at the end.
                    pass
                content = self._in_place(entry, start, size)
            else:
                content = arrays.unpacked(member, scratch)
        return np.ndarray(shape, dtype, content, order="F" if is_fortran else "C")

    def _in_place(self, entry: zipfile.ZipInfo, start: int, size: int) -> Array:
        with self.path.open("rb") as file:
            file.seek(entry.header_offset)
            lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            return arrays.mapped(file, np.uint8, (size,), file.tell() + sum(lengths) + start)


def _npy_header(member: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        is_first_version = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(member)
    except ValueError:  # Its message quotes the bytes that it found.
        raise ValueError(f"{name} was not written by numpy.savez") from None
    if dtype.hasobject:
        raise ValueError(
            f"{name} holds Python objects, which are never unpickled; "
            "save it with .astype(float), or .astype(str) for text labels"
        )
    return shape, is_fortran, dtype


def _widen_bfloat16(bits: Array) -> Array:
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
