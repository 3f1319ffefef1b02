"""A table's cells as numbers, where a point or a comma may mark decimals or group thousands."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedq_common.data.arrays import Array
from fedq_common.data.labels import MISSING_MARKS, Complain, is_gap, is_like_a_number, noted, tidy
from fedq_common.errors import InvalidInput

_TRUTHS = {"false": 0.0, "true": 1.0}
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {mark: re.compile(rf"\s*[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+\s*") for mark in ".,"}
# Python would read 1_2 as twelve.
_PLAIN = str.maketrans({",": ".", "\N{MINUS SIGN}": "-", "_": " "})
_NO_BREAK_SPACES = "\u00a0\u202f\u2009"
_GROUPING_SPACE = re.compile(rf"(?<=\d)[{_NO_BREAK_SPACES}](?=\d{{3}}(?!\d))")
_USUAL_GAPS = frozenset({"", *MISSING_MARKS, *map(str.upper, MISSING_MARKS)})
_SET_DECIMAL = 'set `decimal` to "." or ","'


class Advice(NamedTuple):
    """What to do about a column's missing cells, and about text in it."""

    gap: str
    text: Callable[[], str]


class Numerals:
    """Reads one file's numbers. Unless `decimal` is given, the whole file must settle its mark."""

    def __init__(self, decimal: str | None, *, trusts_points: bool) -> None:
        self._decimal = decimal
        self._settled = {"."} if trusts_points else set()
        self._first_use: dict[str, Callable[[str], InvalidInput]] = {}

    def read(
        self,
        cells: Sequence[Any],
        first_row: int,
        complain: Complain,
        advice: Advice,
        *,
        allows_gaps: bool = False,
    ) -> Array:
        """A row of float64 for each cell. With `allows_gaps`, a missing one is NaN."""
        plain, kinds = cells, set(map(type, cells))
        if kinds == {str}:
            plain = self._plain(cells, first_row, complain)
        elif str in kinds:
            texts = [cell if isinstance(cell, str) else "" for cell in cells]
            pairs = zip(cells, self._plain(texts, first_row, complain), strict=True)
            plain = [text if isinstance(cell, str) else cell for cell, text in pairs]

        def refusal(row: int, cause: str) -> InvalidInput:
            return noted(complain(first_row + row, cause), repr(cells[row]))

        try:
            values = np.array(plain, np.float64)
        except (ValueError, TypeError, OverflowError):
            values = _one_by_one(plain, refusal, advice)
        if (is_wrong := np.isinf(values) if allows_gaps else ~np.isfinite(values)).any():
            place = np.unravel_index(is_wrong.argmax(), values.shape)
            cause = _kind_of_gap(cells[row := int(place[0])])
            raise refusal(row, cause if np.isinf(values[place]) else f"{cause}; {advice.gap}")
        return values

    def check_settled(self) -> None:
        """Call after the last cell."""
        if len(self._first_use) == 2:
            raise self._first_use[","](f"a comma, while other numbers have a point; {_SET_DECIMAL}")
        for mark, complain in self._first_use.items():
            if mark not in self._settled:
                raise complain(f'a "{mark}" that may mark decimals or thousands; {_SET_DECIMAL}')

    def _plain(self, cells: Sequence[str], start: int, complain: Complain) -> Sequence[str]:
        if not _USUAL_GAPS.isdisjoint(cells):
            cells = ["nan" if cell in _USUAL_GAPS else cell for cell in cells]
        text = "".join(cells)
        if any(space in text for space in _NO_BREAK_SPACES):
            cells = [_GROUPING_SPACE.sub("", cell) for cell in cells]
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


def is_text(cell: Any) -> bool:
    if not isinstance(cell, str) or is_gap(cell) or tidy(cell) in _TRUTHS:
        return False
    return not is_like_a_number(cell) and tidy(cell).lower().lstrip("+-") not in ("inf", "infinity")


def _one_by_one(cells: Sequence[Any], complain: Complain, advice: Advice) -> Array:
    values = []
    for row, cell in enumerate(cells):
        plain = cell
        if isinstance(cell, str):
            plain = np.nan if is_gap(cell) else _TRUTHS.get(tidy(cell), tidy(cell))
        try:
            values.append(np.array(plain, np.float64))
        except (ValueError, TypeError, OverflowError):
            raise complain(row, _why_not(cell, advice)) from None
        if values[-1].shape != values[0].shape:
            other = "a list of another length than those before it"
            raise complain(row, "an empty cell" if cell is None else other)
    return np.stack(values)


def _kind_of_gap(cell: Any) -> str:
    if cell is None or (isinstance(cell, str) and not tidy(cell)):
        return "an empty cell"
    is_mark = isinstance(cell, str) and is_gap(cell) and tidy(cell).lower() != "nan"
    return "a mark for a missing value" if is_mark else "a NaN or an infinity"


def _why_not(cell: Any, advice: Advice) -> str:
    if isinstance(cell, int):
        return "a number that is too large"
    if not isinstance(cell, str):
        return "lists of different lengths, or of other things than numbers"
    if is_like_a_number(cell):
        return (
            "a number that is not plain; remove units and spaces, "
            f"and if it groups thousands, {_SET_DECIMAL}"
        )
    return f"text in place of a number; {advice.text()}"
