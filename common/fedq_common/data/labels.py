"""Labels written as text, and their indices. No message here quotes one."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

import numpy as np

from fedq_common.data.arrays import Array
from fedq_common.errors import InvalidInput

MAX_CLASSES = 30_000

_TRUTHS = ["false", "true"]
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "?", "-", "."}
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
    return tidy(text).lower() in _MISSING


def is_like_a_number(text: str) -> bool:
    return bool(_LIKE_A_NUMBER.fullmatch(text))


class Classes:
    """Finds labels in an agreed list. The label 3.0 is found as "3"."""

    def __init__(self, names: Sequence[str], complain: Complain) -> None:
        self._complain = complain
        self._by_text = {tidy(name): index for index, name in enumerate(names)}
        self._by_value = {_value(name): index for name, index in self._by_text.items()}
        self._by_value.pop(None, None)
        if len(self._by_text) < len(names):
            raise InvalidInput("`classes` lists the same class twice")

    def indices(self, labels: Sequence[str], first_row: int = 0) -> Array:
        found = {}
        for label in dict.fromkeys(labels):
            text = tidy(label)
            found[label] = self._by_text.get(text, self._by_value.get(_value(text)))
            if found[label] is None:
                cause = "a label that `classes` does not list" if text else "no label"
                raise noted(self._complain(first_row + labels.index(label), cause), repr(label))
        return np.array([found[label] for label in labels], np.int64)


def classes_in(
    parts: Iterable[Sequence[str]], listed: list[str] | None, complain: Complain
) -> list[str] | None:
    """The sorted classes among these labels, or None if they are numbers and none are listed."""
    if listed is None:
        return _discover(parts, complain)
    classes, present, row = Classes(listed, complain), set(), 0
    for labels in parts:
        present.update(classes.indices(labels, row).tolist())
        row += len(labels)
    return sorted(listed[index] for index in present)


def noted(error: InvalidInput, detail: str) -> InvalidInput:
    """Attach what only the data's holder may see."""
    error.add_note(f"{detail:.500}")
    return error


def _discover(parts: Iterable[Sequence[str]], complain: Complain) -> list[str] | None:
    names: set[str] = set()
    are_numbers, row = None, 0
    for labels in parts:
        for label in dict.fromkeys(labels):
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
        return "no label"
    if is_missing(label):
        return "a mark for a missing label; if it is a class, list the classes in `classes`"
    if is_other_kind:
        return "a mix of numbers and text; if all are classes, list them in `classes`"
    if classes > MAX_CLASSES:
        return f"more than {MAX_CLASSES:,} different labels, which is too many for classes"
    return None


def _value(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _PLAIN_NUMBER.fullmatch(text) else None
