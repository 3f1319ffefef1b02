"""The rows of a JSONL file. No message here quotes one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedq_common.data.decoding import NAME_THE_ENCODING, codec_for
from fedq_common.data.labels import noted
from fedq_common.errors import InvalidInput

MAX_LINE_CHARACTERS = 2**24


class Row(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]

    def complaint(self, cause: str) -> InvalidInput:
        return InvalidInput(f"{self.path}, line {self.line}: {cause}")

    def get(self, field: str) -> Any:
        if self.fields.get(field) is None:
            lack = f"its {field!r} is null" if field in self.fields else f"it has no {field!r}"
            raise noted(self.complaint(lack), f"It has: {', '.join(self.fields)}")
        return self.fields[field]

    def text(self, value: object, called: str) -> str:
        if not isinstance(value, str):
            raise self.complaint(f"{called} is {_kind_of(value)}, not text")
        try:
            value.encode()
        except UnicodeError:
            raise self.complaint(f"{called} holds half of a character, such as \\ud83d") from None
        return value


def rows_of(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Blank lines are skipped."""
    with path.open(encoding=codec_for(encoding), errors="surrogateescape") as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")
        for number, line in enumerate(lines, 1):
            if line.strip():
                row = Row(path, number, {})
                yield row._replace(fields=_parsed(line, row))


def _parsed(line: str, row: Row) -> dict[str, Any]:
    if len(line) == MAX_LINE_CHARACTERS:
        raise row.complaint(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        fields = json.loads(line.encode().decode())
    except UnicodeError:
        raise row.complaint(f"it is not UTF-8; {NAME_THE_ENCODING}") from None
    except (ValueError, RecursionError) as error:
        cause = "it is not valid JSON; each line must be one whole object"
        raise noted(row.complaint(cause), str(error)) from None
    if not isinstance(fields, dict):
        raise row.complaint(f"it is {_kind_of(fields)}, where each line must be one object")
    return fields


def _kind_of(value: object) -> str:
    kinds = {
        dict: "an object",
        list: "a list",
        str: "text",
        bool: "true or false",
        type(None): "null",
    }
    return kinds.get(type(value), "a number")
