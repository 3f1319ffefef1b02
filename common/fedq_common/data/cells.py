"""A table's cells as numbers, where a point or a comma may mark decimals or group thousands."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedq_common.data.arrays import Array
from fedq_common.data.labels import Complain, is_like_a_number, is_missing, noted, tidy
from fedq_common.errors import InvalidInput

_TRUTHS = {"false": 0.0, "true": 1.0}
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {mark: re.compile(rf"\s*[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+\s*") for mark in ".,"}
# Python would read 1_2 as twelve.
_PLAIN = str.maketrans({",": ".", "\N{MINUS SIGN}": "-", "_": " "})
_SET_DECIMAL = 'set `decimal` to "." or ","'


class Numerals:
    """Reads one file's numbers. Unless `decimal` is given, the whole file must settle its mark."""

    def __init__(self, decimal: str | None, *, trusts_points: bool) -> None:
        self._decimal = decimal
        self._settled = {"."} if trusts_points else set()
        self._first_use: dict[str, Callable[[str], InvalidInput]] = {}

    def read(self, cells: Sequence[Any], first_row: int, complain: Complain, advice: str) -> Array:
        """A row of float64 for each cell. `advice` is for a column that holds text."""
        plain = cells
        if all(isinstance(cell, str) for cell in cells):
            plain = self._plain(cells, first_row, complain)
        try:
            values = np.array(plain, np.float64)
        except ValueError:
            values = _one_by_one(plain, lambda row, cause: complain(first_row + row, cause), advice)
        if not (finite := np.isfinite(values)).all():
            row = int(np.unravel_index(finite.argmin(), values.shape)[0])
            cause = "an empty cell" if cells[row] is None else "a NaN or an infinity"
            raise complain(first_row + row, cause)
        return values

    def check_settled(self) -> None:
        """Call after the last cell."""
        if len(self._first_use) == 2:
            raise self._first_use[","](f"a comma, while other numbers have a point; {_SET_DECIMAL}")
        for mark, complain in self._first_use.items():
            if mark not in self._settled:
                raise complain(f'a "{mark}" that may mark decimals or thousands; {_SET_DECIMAL}')

    def _plain(self, cells: Sequence[str], start: int, complain: Complain) -> Sequence[str]:
        text = "".join(cells)
        marks = [mark for mark in ".," if mark in text]
        if self._decimal is None:
            for mark in marks:
                self._witness(mark, cells, start, complain)
        elif (grouping := _OTHER_MARK[self._decimal]) in marks:
            cells = [_ungrouped(cell, grouping) for cell in cells]
        if any(chr(odd) in text for odd in _PLAIN):
            return [cell.translate(_PLAIN) for cell in cells]
        return cells

    def _witness(self, mark: str, cells: Sequence[str], start: int, complain: Complain) -> None:
        if mark not in self._first_use:
            row = start + next(row for row, cell in enumerate(cells) if mark in cell)
            self._first_use[mark] = lambda cause: complain(row, cause)
        if mark not in self._settled and any(
            mark in cell and not _GROUPED[mark].fullmatch(cell) for cell in cells
        ):
            self._settled.add(mark)


def _ungrouped(cell: str, grouping: str) -> str:
    """The cell without its thousands' marks. A misplaced one is doubled, so that it fails."""
    whole = cell.partition(_OTHER_MARK[grouping])[0]
    is_grouped = _GROUPED[grouping].fullmatch(whole) and grouping not in cell[len(whole) :]
    return cell.replace(grouping, "" if is_grouped else grouping * 2)


def _one_by_one(cells: Sequence[Any], complain: Complain, advice: str) -> Array:
    values = []
    for row, cell in enumerate(cells):
        if cell is None:
            raise complain(row, "an empty cell")
        try:
            plain = _TRUTHS.get(tidy(cell), tidy(cell)) if isinstance(cell, str) else cell
            values.append(np.array(plain, np.float64))
        except ValueError:
            raise noted(complain(row, _why_not(cell, advice)), repr(cell)) from None
        if values[-1].shape != values[0].shape:
            raise complain(row, "a list of another length than those before it")
    return np.stack(values)


def _why_not(cell: Any, advice: str) -> str:
    if not isinstance(cell, str):
        return "lists of different lengths"
    if not tidy(cell):
        return "an empty cell"
    if is_missing(cell):
        return "a mark for a missing value"
    if is_like_a_number(cell):
        return (
            "a number that is not plain; remove units and spaces, "
            f"and if it groups thousands, {_SET_DECIMAL}"
        )
    return f"text in place of a number; {advice}"
