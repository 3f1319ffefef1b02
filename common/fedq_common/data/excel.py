"""Excel workbooks. The table is on the one sheet whose header names the label."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from fedq_common.data.database import Block, blocks_in
from fedq_common.data.headers import HEAD_LINES, check_above, header_among, may_be_a_record
from fedq_common.data.labels import is_like_a_number, tidy
from fedq_common.data.tabular import Tabular, as_texts
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions


class _Sheet(NamedTuple):
    title: str
    above: list[list[str]]
    names: list[str]
    # Counting from 0.
    first_example: int


@dataclass
class Excel(Tabular):
    """A formula counts as the value that was saved with it."""

    kind: ClassVar[str] = "an Excel workbook"
    foreign_keys: ClassVar[tuple[str, ...]] = ("encoding",)

    def header(self, reading: ReadOptions) -> list[str]:
        with self._workbook() as book:
            return self._sheet(book, reading).names

    def header_may_be_a_record(self, reading: ReadOptions) -> bool:
        with self._workbook() as book:
            sheet = self._sheet(book, reading)
        has_fractions = any(is_like_a_number(k) and not k.isdecimal() for k in sheet.names)
        return has_fractions or may_be_a_record(sheet.above, sheet.names)

    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        with self._workbook() as book:
            sheet = self._sheet(book, reading)
            rows = islice(enumerate(_rows(book[sheet.title]), 1), sheet.first_example, None)
            filled = (self._padded(row, number, sheet) for number, row in rows if row)
            yield from blocks_in([row[position] for position in positions] for row in filled)

    def _padded(self, row: list[Any], number: int, sheet: _Sheet) -> list[Any]:
        if len(row) > len(sheet.names):
            raise InvalidInput(f"{self.path}: row {number} has a cell beyond the last column")
        return row + [None] * (len(sheet.names) - len(row))

    def _sheet(self, book: Any, reading: ReadOptions) -> _Sheet:
        known, found = self.known_column(reading), []
        for sheet in book.worksheets:
            head = [[*map(tidy, as_texts(row))] for row in islice(_rows(sheet), HEAD_LINES)]
            if header := header_among(head, known, reading, is_labelled=self.is_labelled):
                check_above(self.path, head[: header.place], header.names)
                found.append(
                    _Sheet(sheet.title, head[: header.place], header.names, header.first_example)
                )
        if len(found) > 1:
            raise InvalidInput(f"{self.path} has a table on {len(found)} sheets; save one alone")
        if not found:
            raise InvalidInput(
                f"{self.path} has no sheet with the column {known!r} and others; "
                "if it has no header, name all its columns in `columns`"
            )
        return found[0]

    @contextmanager
    def _workbook(self) -> Iterator[Any]:
        import openpyxl  # It takes a third of a second.

        try:
            with self.path.open("rb") as file:
                with warnings.catch_warnings(action="ignore"):  # They are about styles.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                with closing(book):
                    yield book
        except (BadZipFile, KeyError, ParseError):
            raise InvalidInput(
                f"cannot read {self.path}: it is damaged, has a password, or is no .xlsx workbook"
            ) from None


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """Without the empty cells at the end of each."""
    sheet.reset_dimensions()  # Some programs save wrong ones.
    for cells in sheet.iter_rows(values_only=True):
        row = [c if c is None or isinstance(c, str | int | float) else str(c) for c in cells]
        while row and (row[-1] is None or not str(row[-1]).strip()):
            row.pop()
        yield row
