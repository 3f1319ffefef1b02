"""Examples from a table with named columns, whatever its format."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedq_common.data.arrays import Array, Spill
from fedq_common.data.cells import Advice, Numerals, is_text
from fedq_common.data.column_names import ColumnNames, Header
from fedq_common.data.columns import INPUT, TARGET, WEIGHT
from fedq_common.data.database import Block
from fedq_common.data.labels import Classes, Complain, classes_in, tidy
from fedq_common.data.levels import Levels, listed_levels
from fedq_common.data.table import RawFeatures, Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions

_COMPLETE = "complete"
_BLOCKS_SEARCHED_FOR_TEXT = 8
_FILL_OR_DROP = 'set missing = "mean" to fill such cells, or "drop" to leave their rows out'
_DROP = 'set missing = "drop" to leave such rows out'
_OF_LABELS = Advice(_DROP, lambda: "if the labels are classes, list them in `classes`")
_OF_WEIGHTS = Advice(_DROP, lambda: "each weight must be one")


@dataclass
class Tabular(ABC):
    """What all readers of tables share: from named columns to features, labels and weights."""

    kind: ClassVar[str]
    foreign_keys: ClassVar[tuple[str, ...]] = ()

    path: Path
    is_labelled: bool = True

    @abstractmethod
    def header(self, reading: ReadOptions) -> list[str]:
        """The tidied names of all columns, the label's among them."""

    @abstractmethod
    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        """These columns of every row."""

    def trusts_points(self, reading: ReadOptions) -> bool:
        """Whether 1.234 can be taken for a fraction without further evidence."""
        return True

    def header_may_be_a_record(self, reading: ReadOptions) -> bool:
        return False

    def row_called(self, reading: ReadOptions, number: int) -> str:
        return f"row {number}" if reading.columns else f"row {number} below the header"

    def files(self) -> list[Path]:
        return [self.path]

    def known_column(self, reading: ReadOptions) -> str:
        """A name by which its header can be told from other lines."""
        if not (
            names := reading.labels if self.is_labelled else reading.features or reading.labels
        ):
            raise InvalidInput(f"{self.path} is a table, so `label` must name its column of labels")
        return names[0]

    def named_columns(self, reading: ReadOptions) -> Header:
        self.known_column(reading)
        return Header(str(self.path), self.header(reading))

    def texts(self, reading: ReadOptions, column: str) -> Iterator[list[str]]:
        position = self.named_columns(reading).position(column)
        return (as_texts(cells) for (cells,) in self.blocks(reading, [position]))

    def complaint_about(self, reading: ReadOptions, column: str) -> Complain:
        return lambda row, cause: InvalidInput(
            f"{self.path}, column {column!r}, {self.row_called(reading, row + 1)}: {cause}"
        )

    def inspect(self, reading: ReadOptions) -> Layout:
        header, label = self.named_columns(reading), self.known_column(reading)
        features, classes = header.features(reading), None
        for name in filter(None, [reading.id, *(reading.categorical or {})]):
            header.position(name)
        if len(reading.labels) == 1:
            classes = classes_in(
                self.texts(reading, label),
                reading.classes,
                self.complaint_about(reading, label),
                reading.spellings,
                allows_gaps=reading.missing == "drop",
            )
        if reading.features is None:
            self._check_unnamed_are_empty(header.names, reading)
        dropped = [name for name in reading.drop or [] if name in header]
        return Layout(features=features, classes=classes, id=reading.id, dropped=dropped)

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        """Its inputs are raw: the table's `raw` says how."""
        features = layout.features or self.named_columns(reading).features(reading)
        examples = _Examples(self, reading, layout, features)
        spills = {name: Spill(scratch) for name in examples.nothing()}
        for parts in examples.all():
            for name, part in parts.items():
                if (spill := spills[name]).rows and part.shape[1:] != spill.row_shape:
                    raise InvalidInput(
                        f"{self.path}: a list has another length in row {spill.rows + 1}"
                    )
                spill.append(part)
        columns = {name: spill.finish() for name, spill in spills.items()}
        levels = {name: each.names for name, each in examples.levels.items()}
        raw = RawFeatures(examples.input_names, levels, columns.pop(_COMPLETE, None))
        return Table(str(self.path), columns, raw=raw)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        return self.read(self._for_new_rows(reading, layout), layout, scratch)

    def ids(self, reading: ReadOptions, layout: Layout) -> Iterator[str] | None:
        reading = self._for_new_rows(reading, layout)
        if not reading.id or reading.id not in self.named_columns(reading):
            return None
        return map(str.strip, chain.from_iterable(self.texts(reading, reading.id)))

    def _for_new_rows(self, reading: ReadOptions, layout: Layout) -> ReadOptions:
        if not layout.features:
            raise InvalidInput(f"{self.path} is a table, but the model was not trained on one")
        missing = reading.missing or layout.missing
        return reading.model_copy(update={"features": layout.features, "missing": missing})

    def _check_unnamed_are_empty(self, header: list[str], reading: ReadOptions) -> None:
        """But for a first one, which is the row number that pandas and R write."""
        unnamed = [position for position, name in enumerate(header) if position and not name]
        for block in self.blocks(reading, unnamed) if unnamed else ():
            for position, cells in zip(unnamed, block, strict=True):
                if any(map(tidy, as_texts(cells))):
                    raise InvalidInput(
                        f"{self.path}: column {position + 1} has values but no name; "
                        "to leave the column out, list the others in `features`"
                    )


class _Examples:
    """One pass over a table's cells, which turns them into numbers."""

    def __init__(
        self, table: Tabular, reading: ReadOptions, layout: Layout, features: list[str]
    ) -> None:
        self._table, self._reading, self._features = table, reading, features
        self._labels = reading.labels if table.is_labelled else []
        self._weight = reading.sample_weight if table.is_labelled else None
        self._drops, self._classes = reading.missing == "drop", None
        if layout.classes and self._labels:
            complain = table.complaint_about(reading, self._labels[0])
            self._classes = Classes(
                layout.classes, complain, reading.spellings, allows_gaps=self._drops
            )
        asked = {k: listed_levels(k, v) or None for k, v in (reading.categorical or {}).items()}
        spelled = ColumnNames(features).spelling
        listed = {name: v for k, v in asked.items() if (name := spelled(k))} | layout.levels
        self.levels = {
            name: Levels(listed[name], table.complaint_about(reading, name))
            for name in features
            if name in listed
        }
        self.input_names = features
        self._numerals = Numerals(reading.decimal, trusts_points=table.trusts_points(reading))
        self._start = 0

    def nothing(self) -> dict[str, Array]:
        """The columns of a table without rows."""
        columns: dict[str, Array] = {INPUT: np.empty((0, len(self._features)), np.int64)}
        if self._labels:
            columns[TARGET] = np.empty(0, np.int64)
        if self._weight:
            columns[WEIGHT] = np.empty(0)
        return columns | ({_COMPLETE: np.empty(0, bool)} if self._drops else {})

    def all(self) -> Iterator[dict[str, Array]]:
        yield self.nothing()
        names = [*self._labels, *self._features, *filter(None, [self._weight])]
        positions = self._table.named_columns(self._reading).positions(names, self._reading)
        for block in self._table.blocks(self._reading, positions):
            self._cells = dict(zip(names, block, strict=True))
            self._is_complete = np.ones(len(block[0]), bool)
            yield self._of_block()
            self._start += len(block[0])
        self._numerals.check_settled()

    def _of_block(self) -> dict[str, Array]:
        inputs = {name: self._inputs(name) for name in self._features}
        if not self._start:
            self.input_names = [
                name if values.ndim == 1 else f"{name}[{place}]"
                for name, values in inputs.items()
                for place in range(values[0].size)
            ]
        x = np.hstack([values.reshape(len(values), -1) for values in inputs.values()])
        examples = {INPUT: _whole_if_so(x)}
        if self._labels:
            examples[TARGET] = self._targets()
        if self._weight:
            examples[WEIGHT] = self._weights(self._weight)
        return examples | ({_COMPLETE: self._is_complete} if self._drops else {})

    def _inputs(self, name: str) -> Array:
        if name in self.levels:
            for row in (
                n for n, cell in enumerate(self._cells[name]) if isinstance(cell, list | tuple)
            ):
                complain = self._table.complaint_about(self._reading, name)
                raise complain(self._start + row, "a list, where `categorical` needs one value")
            codes, is_missing = self.levels[name].codes(as_texts(self._cells[name]), self._start)
            self._is_complete &= ~is_missing
            return codes
        allows_gaps = self._reading.missing in ("mean", "drop")
        advice = Advice(_FILL_OR_DROP, lambda: self._advice_on_text(name))
        return self._numbers(name, advice, allows_gaps)

    def _targets(self) -> Array:
        """That of a row which is dropped is 0."""
        if self._classes:
            indices = self._classes.indices(as_texts(self._cells[self._labels[0]]), self._start)
            self._is_complete &= indices >= 0
            return indices.clip(min=0)
        first, *more = (self._numbers(name, _OF_LABELS, self._drops) for name in self._labels)
        return _whole_if_so(np.nan_to_num(np.column_stack([first, *more]) if more else first))

    def _weights(self, name: str) -> Array:
        weights = np.nan_to_num(self._numbers(name, _OF_WEIGHTS, self._drops))
        complain = self._table.complaint_about(self._reading, name)
        if weights.ndim > 1:
            raise complain(self._start, "a list in place of one weight")
        if (negative := weights < 0).any():
            raise complain(self._start + int(negative.argmax()), "a negative weight")
        return weights

    def _numbers(self, name: str, advice: Advice, allows_gaps: bool) -> Array:
        complain, cells = self._table.complaint_about(self._reading, name), self._cells[name]
        values = self._numerals.read(cells, self._start, complain, advice, allows_gaps=allows_gaps)
        if self._drops:
            self._is_complete &= ~np.isnan(values).reshape(len(values), -1).any(1)
        return values

    def _advice_on_text(self, first: str) -> str:
        """Names every such column, so that one change mends them all."""
        numeric, found = [name for name in self._features if name not in self.levels], {first}
        positions = self._table.named_columns(self._reading).positions(numeric, self._reading)
        for block in islice(
            self._table.blocks(self._reading, positions), _BLOCKS_SEARCHED_FOR_TEXT
        ):
            pairs = zip(numeric, block, strict=True)
            found.update(name for name, cells in pairs if any(map(is_text, cells)))
        names = [name for name in self._features if name in found or name in self.levels]
        listed = json.dumps(names, ensure_ascii=False)
        return (
            f"for the columns that hold text, set categorical = {listed}, "
            "or leave any of them out with `drop` or `features`"
        )


def as_texts(cells: Sequence[Any]) -> list[str]:
    # A list of targets is several numbers, and is spelled so that no class can be made of it.
    return [
        "" if cell is None else "0 0" if isinstance(cell, list | tuple) else str(cell)
        for cell in cells
    ]


def _whole_if_so(values: Array) -> Array:
    """Token ids and class indices stay whole numbers, whether written as 3 or as 3.0."""
    is_whole = (values == values.round()).all() and (np.abs(values) <= 2**53).all()
    return values.astype(np.int64) if is_whole else values
