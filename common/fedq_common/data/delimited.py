"""CSV and TSV files: finding the header, and accounting for every line below it."""

import csv
import gzip
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import IO, ClassVar, NamedTuple

import duckdb

from fedq_common.data.labels import is_like_a_number, noted, tidy
from fedq_common.data.tabular import Block, Tabular, blocks_of
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions

_SEPARATORS = ",;\t|"
_HEAD_LINES = 100
_MAX_LINE = 2_000_000  # DuckDB's own limit.
_BATCH_ROWS = 2048
_MAX_REJECTS = 100_000
_NOT_BLANK = re.compile(r"[^\s,;|]")

# Every cell stays text, and nothing is sniffed. The parallel scanner guesses where rows start, and
# is misled by line breaks within quotes.
_SCAN = f"""
    read_csv($path, compression = $compression, delim = $separator, skip = $skip,
        columns = $columns, auto_detect = false, header = false, quote = '"', escape = '"',
        nullstr = chr(10), allow_quoted_nulls = false, strict_mode = true, parallel = false,
        hive_partitioning = false, store_rejects = true, rejects_limit = {_MAX_REJECTS},
        buffer_size = {2 * _MAX_LINE})
"""
_RAGGED = "does not have as many cells as the header"
_CAUSES = {
    "MISSING COLUMNS": "has fewer cells than the header",
    "TOO MANY COLUMNS": "has more cells than the header, or a quotation mark that is not closed",
    "UNQUOTED VALUE": "has a quotation mark that is not closed where its cell ends",
    "INVALID ENCODING": 'is not UTF-8; save the file as UTF-8 (in Excel, "CSV UTF-8")',
    "LINE SIZE OVER MAXIMUM": f"is longer than {_MAX_LINE:,} bytes",
}


class _Header(NamedTuple):
    separator: str
    above: list[list[str]]
    names: list[str]
    below: list[list[str]]


class Delimited(Tabular):
    """Finds how one text table is written, has DuckDB read it, and explains where that fails."""

    kind: ClassVar[str] = "a CSV or TSV file"

    def header(self, reading: ReadOptions) -> list[str]:
        return self._find_header(reading).names

    def trusts_points(self, reading: ReadOptions) -> bool:
        # Semicolons come from places where 1.234 is above a thousand.
        return self._find_header(reading).separator != ";"

    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        header, label = self._find_header(reading), tidy(self.label(reading))
        columns = [f"c{position}" for position in range(len(header.names))]
        chosen = [columns[position] for position in (header.names.index(label), *positions)]
        is_filled = f"regexp_matches(concat({', '.join(columns)}), '\\S')"
        rows = 0
        with self.database() as (connection, alias):
            connection.execute(f"SET memory_limit = '{_memory_for(header)} bytes'")
            result = connection.execute(
                f"SELECT {', '.join(chosen)} FROM {_SCAN} WHERE {is_filled}",
                {
                    "path": alias,
                    "compression": "gzip" if self._is_packed else "none",
                    "separator": header.separator,
                    "skip": len(header.above),
                    "columns": dict.fromkeys(columns, "VARCHAR"),
                },
            )
            if tidy((result.fetchone() or [""])[0]) != label:
                raise InvalidInput(f"{self.path} has a stray quotation mark in or above its header")
            for labels, *block in blocks_of(result):
                if label in map(tidy, set(labels)) and label not in (reading.classes or []):
                    raise InvalidInput(
                        f"{self.path}: the column {label!r} holds its own name, so the header is "
                        "repeated or missing; if that is a class, list the classes in `classes`"
                    )
                rows += len(labels)
                yield block
            self._check_rejects(connection)
        self._check_count(header, rows)

    def explain(self, error: duckdb.Error) -> str:
        if "state machine" in str(error):
            return "it mixes kinds of line ending, or has stray quotation marks"
        return super().explain(error)

    @property
    def _is_packed(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def _find_header(self, reading: ReadOptions) -> _Header:
        """The first line in which some separator sets the label's name apart."""
        label, lines = tidy(self.label(reading)), self._head()
        found = [
            _Header(separator, records[:row], names, records[row + 1 :])
            for separator in _SEPARATORS
            for records in [_records(lines, separator)]
            for row, names in enumerate(records)
            if label in names and sum(map(bool, names)) > 1
        ]
        header = min(found, key=lambda each: (len(each.above), -len(each.names)), default=None)
        if header is None or (reading.features is None and _is_a_record(header.names)):
            if header:
                hint = "if columns are named by numbers, list them in `features`"
            elif label not in (text := "".join(lines)) and label.casefold() in text.casefold():
                hint = "the file has that name in another case"
            else:
                hint = "names are separated by commas, semicolons, tabs or bars"
            complaint = f"{self.path} has no header with the column {label!r} and others; {hint}"
            raise noted(InvalidInput(complaint), f"It starts with {lines[:3]}")
        self._check_neighbours(header)
        return header

    def _open(self) -> IO[str]:
        opener = gzip.open if self._is_packed else open
        return opener(self.path, "rt", encoding="utf-8-sig")

    def _head(self) -> list[str]:
        with self._open() as file:
            lines = [file.readline(_MAX_LINE) for _ in range(_HEAD_LINES)]
        if not lines[0]:
            raise InvalidInput(f"{self.path} is empty")
        if any("\0" in line for line in lines):
            raise UnicodeError
        return [line for line in lines if line]

    def _check_neighbours(self, header: _Header) -> None:
        for line, cells in enumerate(header.above, 1):
            is_full = len(cells) == len(header.names) and 2 * sum(map(bool, cells)) > len(cells)
            if is_full and any(map(is_like_a_number, cells)):
                raise InvalidInput(
                    f"{self.path}: line {line} looks like an example, but lies above the header"
                )
        # DuckDB would gather a complaint about every line of such a file before it returned.
        for line, cells in enumerate(header.below[:-1], len(header.above) + 2):
            if any(cells):
                if len(cells) != len(header.names):
                    raise InvalidInput(f"{self.path}: line {line} {_RAGGED}")
                break

    def _check_rejects(self, connection: duckdb.DuckDBPyConnection) -> None:
        """DuckDB sets aside each line that it cannot parse. Only blank ones may stay there."""
        first = connection.execute(
            """
            SELECT line, error_type, csv_line FROM reject_errors
            WHERE regexp_matches(csv_line, $not_blank) OR error_type NOT LIKE '% COLUMNS'
                OR (SELECT count(*) FROM reject_errors) >= $limit
            ORDER BY line LIMIT 1
            """,
            {"not_blank": _NOT_BLANK.pattern, "limit": _MAX_REJECTS},
        ).fetchone()
        if first:
            line, kind, text = first
            cause = _CAUSES.get(kind, "cannot be parsed")
            raise noted(InvalidInput(f"{self.path}: line {line} {cause}"), text.strip())

    def _check_count(self, header: _Header, parsed: int) -> None:
        """DuckDB silently stops at a quote that is never closed, and skips gzip's checksum."""
        with self._open() as file:
            records = csv.reader(file, delimiter=header.separator, skipinitialspace=True)
            counted, line = 0, len(header.above) + 2
            try:
                for cells in islice(records, len(header.above) + 1, None):
                    counted += any(map(_NOT_BLANK.search, cells))
                    if counted > parsed:
                        break
                    line = records.line_num + 1
            except csv.Error:
                raise InvalidInput(
                    f"{self.path}: line {line} {_CAUSES['UNQUOTED VALUE']}, "
                    f"or a cell of more than {csv.field_size_limit():,} characters"
                ) from None
        if counted != parsed:
            raise InvalidInput(f"{self.path}: line {line} {_CAUSES['UNQUOTED VALUE']}")


def _records(lines: list[str], separator: str) -> list[list[str]]:
    records: list[list[str]] = []
    with suppress(csv.Error):  # Such as a cell too long, which a wrong separator makes of a line.
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            records.append([tidy(cell) for cell in cells])
    return records


def _memory_for(header: _Header) -> int:
    """Room for a few of DuckDB's batches. Unlimited, it keeps all of the file that it has read."""
    longest = max((sum(map(len, cells)) for cells in header.below), default=0)
    return 64 * 2**20 + 4 * _BATCH_ROWS * (16 * len(header.names) + longest)


def _is_a_record(names: list[str]) -> bool:
    """Numbers name columns when they count up, as pandas's defaults and years do."""
    numbers = [name for name in names if is_like_a_number(name)]
    if not all(map(str.isdecimal, numbers)):
        return True
    return any(int(after) != int(before) + 1 for before, after in pairwise(numbers))
