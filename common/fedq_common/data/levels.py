"""The values of a categorical column, as numbers. No message here quotes one."""

import re
from collections.abc import Sequence

import numpy as np

from fedq_common.data.arrays import Array
from fedq_common.data.labels import Complain, is_gap_in_text, tidy
from fedq_common.errors import InvalidInput
from fedq_protos.tables import MAX_LEVELS

MISSING_LEVEL = ""
# The codes of values that a list lacks.
OTHER, UNLISTED_GAP = -1, -2

_MAX_CHARACTERS = 200
# 1,000 may be a thousand, so after a comma only one or two zeros are decimals.
_IDLE_ZEROS = re.compile(r"(-?\d+)(?:\.0*|,00?)|(-?\d*\.\d*[1-9])0+")


def level_of(cell: str) -> str:
    """The same for 1 and 1.0."""
    if is_gap_in_text(text := tidy(cell)):
        return MISSING_LEVEL
    number = _IDLE_ZEROS.fullmatch(text)
    return number[1] or number[2] if number else text


def listed_levels(column: str, cells: Sequence[str]) -> list[str]:
    """As they are written, so that NA can be a level, and 1.1 differ from 1.10."""
    levels = [MISSING_LEVEL if text == "?" else text for text in map(tidy, cells)]
    if len(set(levels)) < len(levels):
        raise InvalidInput(f"`categorical` lists a level of {column!r} twice")
    return levels


class Levels:
    """Numbers a column's values by a list, or else as they come."""

    def __init__(self, listed: Sequence[str] | None, complain: Complain) -> None:
        self._places = {level: place for place, level in enumerate(listed or [])}
        self._by_value = {level_of(k): place for k, place in self._places.items() if level_of(k)}
        self._is_listed, self._complain = listed is not None, complain

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def codes(self, cells: Sequence[str], first_row: int) -> tuple[Array, Array]:
        """And whether each cell is missing."""
        places, gaps = {}, set()
        for cell in dict.fromkeys(cells):
            level = text if (text := tidy(cell)) in self._places else level_of(cell)
            if level == MISSING_LEVEL:
                gaps.add(cell)
            if not (self._is_listed or level in self._places):
                if cause := self._objection(level):
                    raise self._complain(first_row + cells.index(cell), cause)
                self._places[level] = len(self._places)
            other = self._by_value.get(level, OTHER) if level else UNLISTED_GAP
            places[cell] = self._places.get(level, other)
        codes = np.array([places[cell] for cell in cells], np.float64)
        return codes, np.array([cell in gaps for cell in cells], bool)

    def _objection(self, level: str) -> str | None:
        mend = "list those that count in `categorical`, or the column in `drop`"
        if len(self._places) == MAX_LEVELS:
            return f"more than the limit of {MAX_LEVELS:,} levels; {mend}"
        if len(level) > _MAX_CHARACTERS:
            return f"a level longer than the limit of {_MAX_CHARACTERS} characters; {mend}"
        return None
