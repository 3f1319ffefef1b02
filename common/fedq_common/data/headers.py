"""Which of a table's first lines is its header, or its first example if it has none."""

from pathlib import Path
from typing import NamedTuple

from fedq_common.data.column_names import ColumnNames
from fedq_common.data.labels import is_like_a_number, tidy
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions

HEAD_LINES = 100


class FoundHeader(NamedTuple):
    place: int
    names: list[str]
    # Or else the names come from `columns`, and the line is an example.
    is_written: bool

    @property
    def first_example(self) -> int:
        return self.place + self.is_written


def header_among(
    records: list[list[str]], known: str, reading: ReadOptions, *, is_labelled: bool
) -> FoundHeader | None:
    """The first line that names the `known` column and another. A title has only one cell."""
    least = 1 if not is_labelled and len(reading.features or []) == 1 else 2
    full = [(place, cells) for place, cells in enumerate(records) if sum(map(bool, cells)) >= least]
    if not reading.columns:
        named = [(place, cells) for place, cells in full if known in ColumnNames(cells)]
        exact = [(place, cells) for place, cells in named if tidy(known) in cells]
        return next((FoundHeader(*each, is_written=True) for each in exact or named), None)
    if not full:
        return None
    (place, cells), columns = full[0], [*map(tidy, reading.columns)]
    # Or a job could pass a site's first record off as the header, and be told it as names.
    is_header = not is_labelled or all(name in ColumnNames(columns) for name in cells if name)
    if is_header and known in ColumnNames(cells):
        return FoundHeader(place, cells, is_written=True)
    labels = ColumnNames([] if is_labelled else reading.labels)
    # A sheet's rows end at their last value.
    widest = max(len(cells) for _, cells in full)
    for names in (columns, [name for name in columns if name not in labels]):
        if len(names) in (len(cells), widest):
            return FoundHeader(place, names, is_written=False)
    return None


def may_be_a_record(above: list[list[str]], names: list[str]) -> bool:
    """Whether a line above the supposed header is as full as the true one would be."""
    return any(sum(map(bool, cells)) > max(1, len(names) / 2) for cells in above)


def check_above(path: Path, above: list[list[str]], names: list[str]) -> None:
    for line, cells in enumerate(above, 1):
        is_full = len(cells) == len(names) and 2 * sum(map(bool, cells)) > len(cells)
        if is_full and any(map(is_like_a_number, cells)):
            raise InvalidInput(
                f"{path}: line {line} looks like an example, but lies above the header"
            )
