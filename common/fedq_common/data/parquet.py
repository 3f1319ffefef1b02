"""Parquet files, whose columns hold numbers, booleans, text or lists of numbers."""

import re
from collections.abc import Iterator
from typing import ClassVar

from fedq_common.data.database import Block, blocks_of, database
from fedq_common.data.labels import tidy
from fedq_common.data.tabular import Tabular
from fedq_protos.data import ReadOptions

_SCAN = "read_parquet(?, hive_partitioning = false)"
_NUMBERS = re.compile(r"(BOOLEAN|FLOAT|DOUBLE|DECIMAL\(.*\)|U?[A-Z]*INT(EGER)?)(\[\d*\])*")


class Parquet(Tabular):
    kind: ClassVar[str] = "a Parquet file"
    foreign_keys: ClassVar[tuple[str, ...]] = ("encoding", "columns")

    def header(self, reading: ReadOptions) -> list[str]:
        # From the file's schema, since a query renames columns whose names differ only in case.
        with database(self.path, self.kind) as (connection, alias):
            query = "SELECT name, coalesce(num_children, 0) FROM parquet_schema(?)"
            _root, *nodes = connection.execute(query, [alias]).fetchall()
        names, nested = [], 0
        for name, children in nodes:
            if not nested:
                names.append(tidy(name))
            nested = max(0, nested - 1) + children
        return names

    def blocks(self, reading: ReadOptions, positions: list[int]) -> Iterator[Block]:
        with database(self.path, self.kind) as (connection, alias):
            described = connection.execute(f"DESCRIBE FROM {_SCAN}", [alias]).fetchall()
            chosen = [
                f"#{position + 1}{'' if _NUMBERS.fullmatch(described[position][1]) else '::TEXT'}"
                for position in positions
            ]
            query = f"SELECT {', '.join(chosen)} FROM {_SCAN}"
            yield from blocks_of(connection.execute(query, [alias]))
