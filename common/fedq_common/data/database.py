"""Rows from DuckDB, a block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from fedq_common.data.labels import noted
from fedq_common.errors import InvalidInput
from fedq_common.files import scratch_folder

# Some of a table's rows, column by column.
Block = list[tuple[Any, ...]]

_CELLS_PER_BLOCK = 2**16


@contextmanager
def database(
    path: Path, kind: str, lines: Iterable[str] | None = None
) -> Iterator[tuple[duckdb.DuckDBPyConnection, str]]:
    """A connection, and a name that DuckDB cannot take for a pattern or a URL.

    The name is that of the file or, if its `lines` are given, of a copy of them in UTF-8.
    """
    with scratch_folder("fedq-table-") as folder:
        alias = folder / "table"
        if lines is None:
            alias.symlink_to(path.absolute())
        else:
            with alias.open("w", encoding="utf-8") as copy:
                copy.writelines(lines)
        settings: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": str(folder),
            "threads": 1,
        }
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield connection, str(alias)
        except duckdb.Error as error:  # Its message may quote a line, and goes on to its settings.
            complaint = InvalidInput(f"cannot read {path}: {_cause(error, kind)}")
            raise noted(complaint, str(error).partition("\n")[0]) from None


def _cause(error: duckdb.Error, kind: str) -> str:
    if isinstance(error, duckdb.OutOfMemoryException):
        return "there is not enough memory"
    if "state machine" in str(error):
        return "it has stray quotation marks"
    return f"it is cut short, damaged, or not {kind}"


def blocks_of(result: duckdb.DuckDBPyConnection) -> Iterator[Block]:
    size = 1
    while rows := result.fetchmany(size):
        yield list(zip(*rows, strict=True))
        size = _rows_per_block(rows[0])


def blocks_in(rows: Iterator[Sequence[Any]]) -> Iterator[Block]:
    size = 1
    while some := list(islice(rows, size)):
        yield list(zip(*some, strict=True))
        size = _rows_per_block(some[0])


def _rows_per_block(row: Sequence[Any]) -> int:
    return max(1, _CELLS_PER_BLOCK // max(1, _count_cells(list(row))))


def _count_cells(cell: Any) -> int:
    return sum(map(_count_cells, cell)) if isinstance(cell, list | tuple) else 1
