"""Tables whose rows name their own cells: JSONL files, and rows that are given in Python."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from fedq_common.data.database import Block, blocks_in
from fedq_common.data.jsonl import rows_of
from fedq_common.data.labels import tidy
from fedq_common.data.tabular import Tabular
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions

_MAX_FIELDS = 100_000


@dataclass
class Records(Tabular):
    """A field that a row lacks is a missing cell."""

    kind: ClassVar[str] = "a JSONL table"
    foreign_keys: ClassVar[tuple[str, ...]] = ("columns",)

    encoding: str | None = None
    # In place of the file's.
    given: Sequence[Mapping[str, Any]] | None = field(default=None, repr=False)

    def header(self, reading: ReadOptions) -> list[str]:
        return [tidy(str(name)) for name in self._fields]

    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        names = [self._fields[position] for position in positions]
        return blocks_in([_cell(row.get(name)) for name in names] for row in self._rows())

    def row_called(self, reading: ReadOptions, number: int) -> str:
        return f"row {number}"

    def known_column(self, reading: ReadOptions) -> str:
        if self.is_labelled and not reading.labels:
            raise InvalidInput(
                f"{self.path}: give `text` if its rows are text, or `label` if they are a table"
            )
        return super().known_column(reading)

    def _rows(self) -> Iterator[Mapping[str, Any]]:
        if self.given is not None:
            return iter(self.given)
        return (row.fields for row in rows_of(self.path, self.encoding))

    @cached_property
    def _fields(self) -> list[str]:
        names: dict[str, None] = {}
        for row in self._rows():
            names |= dict.fromkeys(row)
            if len(names) > _MAX_FIELDS:
                raise InvalidInput(f"{self.path} has more than the limit of {_MAX_FIELDS:,} fields")
        if not names:
            raise InvalidInput(f"{self.path} is empty")
        return list(names)


def _cell(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if type(value).__name__ in ("NAType", "NaTType"):  # They are pandas's.
        return None
    is_plain = value is None or isinstance(value, str | int | float | list | tuple)
    return value if is_plain else f"{value}"
