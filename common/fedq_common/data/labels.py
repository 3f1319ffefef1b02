"""Labels written as text, and their indices. No message here quotes one."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from fedq_common.data.arrays import Array
from fedq_common.errors import InvalidInput

MAX_CLASSES = 30_000

_TRUTHS = ["false", "true"]
MISSING_MARKS = {"na", "n/a", "#n/a", "nan", "null", "?", "-", "."}
_DROP = 'in a table, missing = "drop" leaves such rows out'
_INVISIBLE = str.maketrans("", "", "\u200b\ufeff")
_PLAIN_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?")
# Wider than what can be read as a number, so that "$1,200" is refused and not made a class.
_LIKE_A_NUMBER = re.compile(r"[-+\u2212($€£\s]*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[-%$€£)\s]*")

# Words a complaint about the label in a row, counted from 0.
Complain = Callable[[int, str], InvalidInput]


def tidy(text: str) -> str:
    """The same for spellings that look the same, and for TRUE, True and true."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
    if text.startswith('"') and text.endswith('"'):  # Padding hides quotes from a CSV parser.
        text = text[1:-1].strip()
    return text.lower() if text.lower() in _TRUTHS else text


def gist(label: str) -> str:
    """The same for labels that a reader would take for one."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def is_missing(text: str) -> bool:
    return tidy(text).lower() in MISSING_MARKS


def is_gap(text: str) -> bool:
    return not tidy(text) or is_missing(text)


def is_gap_in_text(text: str) -> bool:
    """A dash alone may be a class or a level, as it is beside a plus."""
    return is_gap(text) and tidy(text) != "-"


def is_like_a_number(text: str) -> bool:
    return bool(_LIKE_A_NUMBER.fullmatch(text))


class Classes:
    """Finds labels in an agreed list. The label 3.0 is found as "3"."""

    def __init__(
        self,
        names: Sequence[str],
        complain: Complain,
        spellings: Mapping[str, Sequence[str]] | None = None,
        *,
        allows_gaps: bool = False,
    ) -> None:
        """A class is also found by its `spellings`. With `allows_gaps`, a missing label is -1."""
        self._complain, self._allows_gaps = complain, allows_gaps
        if len(set(map(tidy, names))) < len(names):
            raise InvalidInput("`classes` lists the same class twice")
        self._by_text = {tidy(name): index for index, name in enumerate(names)}
        self._by_value = {_value(name): index for name, index in self._by_text.items()}
        spelled: dict[object, int] = {}
        for index, name in enumerate(names):
            for text in map(tidy, (spellings or {}).get(name, [])):
                value = _value(text)
                if spelled.setdefault(text if value is None else value, index) != index:
                    raise InvalidInput(f"`classes` gives the label {text!r} to two classes")
                self._by_text[text] = self._by_value[value] = index
        self._by_value.pop(None, None)

    def indices(self, labels: Sequence[str], first_row: int = 0) -> Array:
        found = {}
        for label in dict.fromkeys(labels):
            text = tidy(label)
            gap = -1 if self._allows_gaps and is_gap_in_text(text) else None
            found[label] = self._by_text.get(text, self._by_value.get(_value(text), gap))
            if found[label] is None:
                cause = "a label that `classes` does not list" if text else f"no label; {_DROP}"
                raise noted(self._complain(first_row + labels.index(label), cause), repr(label))
        return np.array([found[label] for label in labels], np.int64)


def classes_in(
    parts: Iterable[Sequence[str]],
    listed: list[str] | None,
    complain: Complain,
    spellings: Mapping[str, Sequence[str]] | None = None,
    *,
    allows_gaps: bool = False,
) -> list[str] | None:
    """The sorted classes among these labels, or None if they are numbers and none are listed."""
    if listed is None:
        return _discover(parts, complain, allows_gaps)
    classes, present, row = Classes(listed, complain, spellings, allows_gaps=allows_gaps), set(), 0
    for labels in parts:
        present.update(classes.indices(labels, row).tolist())
        row += len(labels)
    return sorted(listed[index] for index in present - {-1})


def noted(error: InvalidInput, detail: str) -> InvalidInput:
    """Attach what only the data's holder may see."""
    error.add_note(f"{detail:.500}")
    return error


def _discover(
    parts: Iterable[Sequence[str]], complain: Complain, allows_gaps: bool
) -> list[str] | None:
    names: set[str] = set()
    are_numbers, row = None, 0
    for labels in parts:
        for label in dict.fromkeys(labels):
            if allows_gaps and is_gap_in_text(label):
                continue
            text = tidy(label)
            is_number = is_like_a_number(text)
            are_numbers = is_number if are_numbers is None else are_numbers
            if not is_number:
                names.add(text)
            if cause := _objection(text, is_number != are_numbers, len(names)):
                raise noted(complain(row + labels.index(label), cause), repr(label))
        row += len(labels)
    if are_numbers:
        return None
    # Both, so that true is 1 even where nothing is false.
    return list(_TRUTHS) if names and names <= set(_TRUTHS) else sorted(names)


def _objection(label: str, is_other_kind: bool, classes: int) -> str | None:
    if not label:
        return f"no label; {_DROP}"
    if is_missing(label):
        return f"a mark for a missing label; {_DROP}, or if it is a class, list it in `classes`"
    if is_other_kind:
        return "a mix of numbers and text; if all are classes, list them in `classes`"
    if classes > MAX_CLASSES:
        return f"more than {MAX_CLASSES:,} different labels, which is too many for classes"
    return None


def _value(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _PLAIN_NUMBER.fullmatch(text) else None
