"""CSV and TSV files: finding the header, and accounting for every line below it."""

import csv
import gzip
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple

import duckdb

from fedq_common.data.column_names import Header
from fedq_common.data.database import Block, blocks_of, database
from fedq_common.data.decoding import NAME_THE_ENCODING, codec_for
from fedq_common.data.headers import HEAD_LINES, check_above, header_among, may_be_a_record
from fedq_common.data.labels import is_like_a_number, noted, tidy
from fedq_common.data.tabular import Tabular
from fedq_common.errors import InvalidInput
from fedq_protos.data import ReadOptions

_SEPARATORS = ",;\t|"
_MAX_LINE = 2_000_000  # DuckDB's own limit.
_BATCH_ROWS = 2048
_MAX_REJECTS = 100_000
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_BLANK = re.compile(r"[^\s,;|]")

# Every cell stays text, and nothing is sniffed. The parallel scanner guesses where rows start, and
# is misled by line breaks within quotes.
_SCAN = f"""
    read_csv($path, compression = 'none', delim = $separator, skip = $skip,
        columns = $columns, auto_detect = false, header = false, quote = '"', escape = '"',
        nullstr = chr(10), allow_quoted_nulls = false, strict_mode = true, parallel = false,
        hive_partitioning = false, store_rejects = true, rejects_limit = {_MAX_REJECTS},
        buffer_size = {2 * _MAX_LINE})
"""
_RAGGED = "does not have as many cells as the header"
_TOO_LONG = f"is longer than the limit of {_MAX_LINE:,} bytes"
_NAME_COLUMNS = "if it has no header, name its columns in `columns`"
_CAUSES = {
    "MISSING COLUMNS": "has fewer cells than the header",
    "TOO MANY COLUMNS": "has more cells than the header, or a quotation mark that is not closed",
    "UNQUOTED VALUE": "has a quotation mark that is not closed where its cell ends",
    "LINE SIZE OVER MAXIMUM": _TOO_LONG,
}


class _Header(NamedTuple):
    separator: str
    above: list[list[str]]
    names: list[str]
    below: list[list[str]]
    # Or else the file has none, and `below` begins with its first example.
    is_written: bool

    @property
    def lines(self) -> int:
        """Those before the first example."""
        return len(self.above) + self.is_written


class Delimited(Tabular):
    """Finds how one text table is written, has DuckDB read it, and explains where that fails."""

    kind: ClassVar[str] = "a CSV or TSV file"

    def header(self, reading: ReadOptions) -> list[str]:
        return self._find_header(reading).names

    def trusts_points(self, reading: ReadOptions) -> bool:
        # Semicolons come from places where 1.234 is above a thousand.
        return self._find_header(reading).separator != ";"

    def header_may_be_a_record(self, reading: ReadOptions) -> bool:
        header = self._find_header(reading)
        return may_be_a_record(header.above, header.names)

    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        header = self._find_header(reading)
        place = Header(str(self.path), header.names).position(self.known_column(reading))
        columns, known = [f"c{each}" for each in range(len(header.names))], header.names[place]
        chosen = [columns[position] for position in (place, *positions)]
        is_filled = f"regexp_matches(concat({', '.join(columns)}), '\\S')"
        classes = chain(reading.classes or [], *(reading.spellings or {}).values())
        rows, is_a_class = 0, known in classes
        with database(self.path, self.kind, self._lines(reading)) as (connection, alias):
            connection.execute(f"SET memory_limit = '{_memory_for(header)} bytes'")
            result = connection.execute(
                f"SELECT {', '.join(chosen)} FROM {_SCAN} WHERE {is_filled}",
                {
                    "path": alias,
                    "separator": header.separator,
                    "skip": len(header.above),
                    "columns": dict.fromkeys(columns, "VARCHAR"),
                },
            )
            if header.is_written and tidy((result.fetchone() or [""])[0]) != known:
                raise InvalidInput(f"{self.path} has a stray quotation mark in or above its header")
            for cells, *block in blocks_of(result):
                if known in map(tidy, set(cells)) and not is_a_class:
                    raise InvalidInput(
                        f"{self.path}: the column {known!r} holds its own name, so the header is "
                        "repeated or missing; if that is a class, list the classes in `classes`"
                    )
                rows += len(cells)
                yield block
            self._check_rejects(connection)
            self._check_count(Path(alias), header, rows)

    def _lines(self, reading: ReadOptions) -> Iterator[str]:
        """Each with a line feed, whatever it ended with."""
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(
            self.path, "rt", encoding=codec_for(reading.encoding), errors="surrogateescape"
        ) as file:
            for number, line in enumerate(iter(partial(file.readline, _MAX_LINE), ""), 1):
                if len(line) == _MAX_LINE:
                    raise InvalidInput(f"{self.path}: line {number} {_TOO_LONG}")
                if not line.isascii() and _UNDECODED.search(line):
                    encoding = reading.encoding or "UTF-8"
                    raise InvalidInput(
                        f"{self.path}: line {number} is not {encoding}; {NAME_THE_ENCODING}"
                    )
                yield line

    def _find_header(self, reading: ReadOptions) -> _Header:
        """The first line in which some separator sets the label's name apart."""
        known, lines = tidy(self.known_column(reading)), self._head(reading)
        found = [
            _Header(
                each, records[: its.place], its.names, records[its.first_example :], its.is_written
            )
            for each in _SEPARATORS
            for records in [_records(lines, each)]
            if (its := header_among(records, known, reading, is_labelled=self.is_labelled))
        ]
        header = min(found, key=lambda each: (len(each.above), -len(each.names)), default=None)
        if header and (reading.features or reading.columns or not _is_a_record(header.names)):
            self._check_neighbours(header)
            return header
        complaint = f"{self.path} has no header with the column {known!r} and others"
        if header:
            hint = f"if columns are named by numbers, list them in `features`; {_NAME_COLUMNS}"
        elif reading.columns:
            hint = f"nor do its lines have the {len(reading.columns)} cells that `columns` names"
        else:
            hint = f"names are separated by commas, semicolons, tabs or bars; {_NAME_COLUMNS}"
        raise noted(InvalidInput(f"{complaint}; {hint}"), f"It starts with {lines[:3]}")

    def _head(self, reading: ReadOptions) -> list[str]:
        if not (lines := list(islice(self._lines(reading), HEAD_LINES))):
            raise InvalidInput(f"{self.path} is empty")
        if any("\0" in line for line in lines):
            raise UnicodeError
        return lines

    def _check_neighbours(self, header: _Header) -> None:
        check_above(self.path, header.above, header.names)
        # DuckDB would gather a complaint about every line of such a file before it returned.
        for line, cells in enumerate(header.below[:-1], header.lines + 1):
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

    def _check_count(self, copy: Path, header: _Header, parsed: int) -> None:
        """DuckDB silently stops at a quote that is never closed."""
        with copy.open(encoding="utf-8") as file:
            records = csv.reader(file, delimiter=header.separator, skipinitialspace=True)
            counted, line = 0, header.lines + 1
            try:
                for cells in islice(records, header.lines, None):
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
