"""Examples from a table with named columns, whose rows DuckDB supplies."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import duckdb
import numpy as np

from fedq_common.data.arrays import Array, Spill
from fedq_common.data.cells import Numerals
from fedq_common.data.columns import INPUT, TARGET, WEIGHT
from fedq_common.data.labels import Classes, Complain, classes_in, noted, tidy
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout, ReadOptions

# Some of a table's rows, column by column.
Block = list[tuple[Any, ...]]

_CELLS_PER_BLOCK = 2**16
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_LEAVE_OUT = "to leave the column out, list the others in `features`"
_LIST_CLASSES = "if the labels are classes, list them in `classes`"


@dataclass
class Tabular(ABC):
    """What all readers of tables share: from named columns to features, labels and weights."""

    kind: ClassVar[str]
    foreign_keys: ClassVar[tuple[str, ...]] = ()

    path: Path

    @abstractmethod
    def header(self, reading: ReadOptions) -> list[str]:
        """The tidied names of all columns, the label's among them."""

    @abstractmethod
    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        """These columns of every row."""

    def trusts_points(self, reading: ReadOptions) -> bool:
        """Whether 1.234 can be taken for a fraction without further evidence."""
        return True

    def files(self) -> list[Path]:
        return [self.path]

    def inspect(self, reading: ReadOptions) -> Layout:
        label, header = self.label(reading), self.header(reading)
        features = self._own_features(header, reading)
        positions = self._positions(header, [label, *features])
        labels = (_as_texts(column) for (column,) in self.blocks(reading, positions[:1]))
        classes = classes_in(labels, reading.classes, self._complaint_about(label))
        if reading.features is None:
            self._check_unnamed_are_empty(header, reading)
        return Layout(features=features, classes=classes)

    def read(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        features = layout.features or self._own_features(self.header(reading), reading)
        nothing: dict[str, Array] = {
            INPUT: np.empty((0, len(features)), np.int64),
            TARGET: np.empty(0, np.int64),
        }
        if reading.sample_weight:
            nothing[WEIGHT] = np.empty(0)
        return self._spill(nothing, self._examples(reading, features, layout.classes), scratch)

    def read_inputs(self, reading: ReadOptions, layout: Layout, scratch: Path) -> Table:
        if not (features := layout.features):
            raise InvalidInput(f"{self.path} is a table, but the model was not trained on one")
        # A header is known by the label's name, for which the first feature's stands in.
        reading = ReadOptions(label=features[0], features=features, decimal=reading.decimal)
        nothing: dict[str, Array] = {INPUT: np.empty((0, len(features)), np.int64)}
        return self._spill(nothing, self._examples(reading, features, labelled=False), scratch)

    def _spill(
        self, nothing: dict[str, Array], parts: Iterator[dict[str, Array]], scratch: Path
    ) -> Table:
        spills = {column: Spill(scratch) for column in nothing}
        for examples in chain([nothing], parts):
            for column, part in examples.items():
                spill = spills[column]
                if spill.rows and part.shape[1:] != spill.row_shape:
                    raise InvalidInput(
                        f"{self.path}: a list has another length in row {spill.rows + 1}"
                    )
                spill.append(part)
        return Table(str(self.path), {column: spill.finish() for column, spill in spills.items()})

    def label(self, reading: ReadOptions) -> str:
        if reading.label is None:
            raise InvalidInput(f"{self.path} is a table, so `label` must name its column of labels")
        return reading.label

    @contextmanager
    def database(self) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
        """A connection, and a name for the file that DuckDB cannot take for a pattern or a URL."""
        with tempfile.TemporaryDirectory(prefix="fedq-table-") as folder:
            alias = Path(folder, "table")
            alias.symlink_to(self.path.absolute())
            settings: dict[str, Any] = {
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "temp_directory": folder,
                "threads": 1,
            }
            try:
                with duckdb.connect(config=settings) as connection:
                    connection.execute("SET enable_progress_bar = false")
                    yield connection, str(alias)
            except duckdb.Error as error:  # Its message may quote a line.
                complaint = InvalidInput(f"cannot read {self.path}: {self.explain(error)}")
                raise noted(complaint, str(error)) from None

    def explain(self, error: duckdb.Error) -> str:
        if isinstance(error, duckdb.OutOfMemoryException):
            return "there is not enough memory"
        return f"it is cut short, damaged, or not {self.kind}"

    def _own_features(self, header: list[str], reading: ReadOptions) -> list[str]:
        others = [tidy(name) for name in (reading.label, reading.sample_weight) if name]
        if reading.features is None:
            features = [n for n in header if n and n not in others and not _PANDAS_INDEX.match(n)]
        else:
            positions = self._positions(header, reading.features)
            features = [name for _, name in sorted(zip(positions, reading.features, strict=True))]
        if not features:
            raise InvalidInput(f"{self.path} has no column to use as a feature")
        self._positions(header, [*others, *features])
        return features

    def _positions(self, header: list[str], names: list[str]) -> list[int]:
        wanted = [tidy(name) for name in names]
        present, asked = Counter(header), Counter(wanted)
        for name in wanted:
            if not present[name]:
                raise noted(InvalidInput(f"{self.path} has no column {name!r}"), f"It has {header}")
            if present[name] > 1:
                raise InvalidInput(f"{self.path} has {present[name]} columns named {name!r}")
            if asked[name] > 1:
                raise InvalidInput(
                    f"{self.path}: the column {name!r} is named twice "
                    "among `label`, `sample_weight` and `features`"
                )
        position = {name: index for index, name in enumerate(header)}
        return [position[name] for name in wanted]

    def _check_unnamed_are_empty(self, header: list[str], reading: ReadOptions) -> None:
        """But for a first one, which is the row number that pandas and R write."""
        unnamed = [position for position, name in enumerate(header) if position and not name]
        for block in self.blocks(reading, unnamed) if unnamed else ():
            for position, cells in zip(unnamed, block, strict=True):
                if any(map(tidy, _as_texts(cells))):
                    raise InvalidInput(
                        f"{self.path}: column {position + 1} has values but no name; {_LEAVE_OUT}"
                    )

    def _examples(
        self,
        reading: ReadOptions,
        features: list[str],
        classes: list[str] | None = None,
        *,
        labelled: bool = True,
    ) -> Iterator[dict[str, Array]]:
        label, weight = self.label(reading), reading.sample_weight
        names = [*([label] if labelled else []), *features, *([weight] if weight else [])]
        numerals = Numerals(reading.decimal, trusts_points=self.trusts_points(reading))
        known = Classes(classes, self._complaint_about(label)) if classes else None
        start = 0

        def numbers(name: str, advice: str) -> Array:
            return numerals.read(cells[name], start, self._complaint_about(name), advice)

        for block in self.blocks(reading, self._positions(self.header(reading), names)):
            cells, rows = dict(zip(names, block, strict=True)), len(block[0])
            inputs = [numbers(name, _LEAVE_OUT).reshape(rows, -1) for name in features]
            examples = {INPUT: _whole_if_so(np.hstack(inputs))}
            if known:
                examples[TARGET] = known.indices(_as_texts(cells[label]), start)
            elif labelled:
                examples[TARGET] = _whole_if_so(numbers(label, _LIST_CLASSES))
            if weight:
                examples[WEIGHT] = numbers(weight, "each weight must be one")
                _check_weights(examples[WEIGHT], start, self._complaint_about(weight))
            yield examples
            start += rows
        numerals.check_settled()

    def _complaint_about(self, column: str) -> Complain:
        return lambda row, cause: InvalidInput(
            f"{self.path}, column {column!r}, row {row + 1} below the header: {cause}"
        )


def blocks_of(result: duckdb.DuckDBPyConnection) -> Iterator[Block]:
    size = 1
    while rows := result.fetchmany(size):
        yield list(zip(*rows, strict=True))
        size = max(1, _CELLS_PER_BLOCK // max(1, _count_cells(list(rows[0]))))


def _count_cells(cell: Any) -> int:
    return sum(map(_count_cells, cell)) if isinstance(cell, list | tuple) else 1


def _as_texts(cells: Sequence[Any]) -> list[str]:
    # A list of targets is several numbers, and is spelled so that no class can be made of it.
    return [
        "" if cell is None else "0 0" if isinstance(cell, list | tuple) else str(cell)
        for cell in cells
    ]


def _check_weights(weights: Array, start: int, complain: Complain) -> None:
    if weights.ndim > 1:
        raise complain(start, "a list in place of one weight")
    if (negative := weights < 0).any():
        raise complain(start + int(negative.argmax()), "a negative weight")


def _whole_if_so(values: Array) -> Array:
    """Token ids and class indices stay whole numbers, whether written as 3 or as 3.0."""
    is_whole = (values == values.round()).all() and (np.abs(values) <= 2**53).all()
    return values.astype(np.int64) if is_whole else values
