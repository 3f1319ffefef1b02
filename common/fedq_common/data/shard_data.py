"""One client's examples, or held-out ones, and reading them in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from fedq_common.data import datasets
from fedq_common.data.padding import is_shape_column, items_in, trimmed
from fedq_common.data.partitions import Rows
from fedq_common.data.structure import Structure
from fedq_common.data.table import Table
from fedq_common.tensors import Tensors

# For each batch, the seed of its random transforms and its rows.
BatchPlan = Sequence[tuple[int, Rows]]


@dataclass(frozen=True)
class ShardData:
    """One client's examples, or held-out ones: all of a table or Dataset, or the picked rows."""

    name: str
    whole: Table | Dataset[Any]
    part: int = 0  # which of the split's files or Datasets `whole` is
    picks: Rows | None = None
    loader_workers: int = 0
    collate: datasets.Collate = None
    # Rows of its client that were dropped or held out.
    unused: Rows = field(default_factory=lambda: np.empty(0, np.intp))
    # Its name, if a column gives it one.
    client: str | None = None
    # Of held-out rows that are one client's own, the place of that client.
    owner: int | None = None

    def row_numbers(self) -> Rows:
        return np.arange(self.rows) if self.picks is None else self.picks

    @property
    def rows(self) -> int:
        if self.picks is not None:
            return len(self.picks)
        return self.whole.rows if isinstance(self.whole, Table) else len(self.whole)  # type: ignore[arg-type]

    @property
    def divide_by(self) -> float:
        return self.whole.divide_by if isinstance(self.whole, Table) else 1.0

    @property
    def joins_rows(self) -> bool:
        """Whether an example's shape or values may depend on the others in its batch."""
        if not isinstance(self.whole, Table):
            return bool(self.collate)
        return callable(self.collate) or any(map(is_shape_column, self.whole.columns))

    def structure(self) -> Structure:
        """Of its batches. None if they are as a file holds them."""
        if not isinstance(self.whole, Table):
            return datasets.first_batch(self.whole, self.collate).structure
        if callable(self.collate):
            items = items_in(self.whole.take(slice(1)), self.whole.structure)
            return datasets.collated(items, self.collate, 0).structure
        return self.whole.structure

    def batches(self, plan: BatchPlan) -> Iterator[Tensors]:
        if self.picks is not None:
            plan = [(seed, self.picks[rows]) for seed, rows in plan]
        if isinstance(self.whole, Table):
            yield from (self._joined(self.whole, rows, seed) for seed, rows in plan)
        else:
            listed = [(seed, rows.tolist()) for seed, rows in plan]
            workers = self.loader_workers if len(plan) > 1 else 0
            yield from datasets.load_batches(self.whole, listed, workers, self.collate)

    def _joined(self, table: Table, rows: Rows, seed: int) -> Tensors:
        if not callable(self.collate):
            return trimmed(table.take(rows))
        items = items_in(table.take(rows), table.structure)
        return datasets.as_tensors(datasets.collated(items, self.collate, seed))

    def take(self, rows: Sequence[int] | Rows) -> Tensors:
        (batch,) = self.batches([(0, np.asarray(rows, np.intp))])
        return batch
