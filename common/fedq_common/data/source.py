"""What every format's reader provides, and what those that hold arrays have in common."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Protocol

from fedq_common.data.arrays import Array, check_rows, chunks, numbers, spilled, torch_dtype_for
from fedq_common.data.labels import Classes, Complain, classes_in
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions


class Source(Protocol):
    # For messages, as in "an image folder".
    kind: ClassVar[str]
    # The keys of `ReadOptions` that mean nothing to this format.
    foreign_keys: ClassVar[tuple[str, ...]]

    def files(self) -> list[Path]: ...

    def inspect(self, reading: ReadOptions) -> Layout: ...

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        """With the format's own `divide_by`, and not yet reshaped."""

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        """Likewise, from a source that need not have labels."""


def layout_of(labels: Array, name: str, reading: ReadOptions) -> Layout:
    check_rows(labels, name)
    if not _is_text(labels) and reading.classes is None:
        return Layout(classes=None if len(labels) else [])
    texts = (part for _, part in _texts(labels, name))
    return Layout(classes=classes_in(texts, reading.classes, _complaint_about(name)))


def targets(labels: Array, name: str, layout: Layout, scratch: Path) -> Array:
    """Numbers as they are, or indices where there are classes."""
    check_rows(labels, name)
    if layout.classes is not None:
        classes = Classes(layout.classes, _complaint_about(name))
        return spilled((classes.indices(part, row) for row, part in _texts(labels, name)), scratch)
    if _is_text(labels) and len(labels):
        raise InvalidInput(
            f"{name} holds numbers written as text; save them as numbers, or list them in `classes`"
        )
    return numbers(labels if len(labels) else _no_text(labels), name, scratch)


def _is_text(labels: Array) -> bool:
    return labels.dtype.kind in "SU"


def _no_text(empty: Array) -> Array:
    return empty.astype("int64") if _is_text(empty) else empty


def _texts(labels: Array, name: str) -> Iterator[tuple[int, list[str]]]:
    if not _is_text(labels):
        torch_dtype_for(labels.dtype, name)
    if labels.size != len(labels):
        raise InvalidInput(f"{name} has shape {labels.shape}, not one class for each example")
    for start in range(0, max(1, len(labels)), step := min(next(chunks(labels)).stop, 65_536)):
        part = labels[start : start + step].ravel().tolist()
        yield start, [each.decode() if isinstance(each, bytes) else str(each) for each in part]


def _complaint_about(name: str) -> Complain:
    return lambda row, cause: InvalidInput(f"{name}, row {row} (counting from 0): {cause}")
