"""IDX files, as MNIST and its relatives come: images, and their labels beside them."""

import gzip
import math
import re
from pathlib import Path
from typing import IO, ClassVar, cast

import numpy as np

from fedq_common.data.arrays import Array, mapped, numbers, unpacked
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.source import layout_of, targets
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import PREDICT, Layout, ReadOptions

IMAGES_NAME = re.compile(r"images([-.])idx\d")
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx:
    kind: ClassVar[str] = "IDX files"
    foreign_keys: ClassVar[tuple[str, ...]] = ("label", "sample_weight", "features", "decimal")

    def __init__(self, path: Path, split: str) -> None:
        self.path = path
        self.images = _images_in(path, split) if path.is_dir() else path
        self.labels = self.images.with_name(IMAGES_NAME.sub(r"labels\1idx1", self.images.name))
        if split != PREDICT and not self.labels.is_file():
            raise InvalidInput(
                f"{self.labels}, which would hold the labels of {self.images.name}, does not exist"
            )

    def files(self) -> list[Path]:
        return [self.images, self.labels]

    def inspect(self, reading: ReadOptions) -> Layout:
        return layout_of(_array(self.labels, None), str(self.labels), reading)

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        inputs = self.read_inputs(reading, layout, scratch)
        y = targets(_array(self.labels, scratch), str(self.labels), layout, scratch)
        if inputs.rows != len(y):
            raise InvalidInput(f"{self.images} has {inputs.rows} images but {len(y)} labels")
        return inputs._replace(columns=inputs.columns | {TARGET: y})

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        x = numbers(_array(self.images, scratch), str(self.images), scratch)
        # As torchvision does: a channel axis, and pixels between 0 and 1.
        columns = {INPUT: x[:, None] if x.ndim == 3 else x}
        return Table(str(self.path), columns, 255.0 if x.dtype == np.uint8 else 1.0)


def _images_in(folder: Path, split: str) -> Path:
    pattern = f"*{'train' if split == 'train' else 't10k'}-images[-.]idx*"
    found = sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))
    # One file may lie there both packed and unpacked; two different ones are ambiguous.
    if len({file.name.removesuffix(".gz") for file in found}) != 1:
        raise InvalidInput(f"{folder} must hold exactly one IDX file named like {pattern}")
    return found[0]


def _array(path: Path, scratch: Path | None) -> Array:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as packed:
            content = unpacked(cast(IO[bytes], packed), scratch)
    else:
        with path.open("rb") as file:
            content = mapped(file, np.uint8, (path.stat().st_size,))
    magic = content[:4].tobytes()
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES:
        raise ValueError(f"{path.name} does not start like an IDX file (gzipped ones end in .gz)")
    dtype, start = np.dtype(_DTYPES[magic[2]]), 4 + 4 * magic[3]
    if len(content) < start:
        raise ValueError(f"{path.name} ends within its header")
    shape = content[4:start].view(">u4").tolist()
    if len(content) != (promised := start + math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{path.name} has {len(content)} bytes, but its header says {promised}")
    return content[start:].view(dtype).reshape(shape)
