"""A source's examples, opened and divided among its clients: at a coordinator or at a site."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from fedq_common import code
from fedq_common.data import datasets, readers
from fedq_common.data.layout import agree
from fedq_common.data.numbering import Numbering, common_numbering, numbering_of
from fedq_common.data.padding import is_shape_column, items_in, trimmed
from fedq_common.data.partitions import Rows, partition
from fedq_common.data.structure import Structure
from fedq_common.data.table import Table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, users_code
from fedq_common.tensors import Tensors
from fedq_protos.data import Layout, ReadOptions
from fedq_protos.sources import Iid, Source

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


@dataclass(frozen=True)
class DatasetSplits:
    by_name: dict[str, list[ShardData]]
    layout: Layout
    # Of a factory's datasets, which number their classes themselves.
    numbering: Numbering = field(default_factory=dict)
    # The keys by which it was read.
    reading: ReadOptions = field(default_factory=ReadOptions)

    def parts(self) -> list[ShardData]:
        """Those that are not empty."""
        return [each for parts in self.by_name.values() for each in parts if each.rows]

    @property
    def divide_by(self) -> float:
        return common_scale({each.name: each.divide_by for each in self.parts()})


def common_scale(divisors: dict[str, float]) -> float:
    (first, divisor), *others = divisors.items() or [("", 1.0)]
    for other, its_divisor in others:
        if its_divisor != divisor:
            raise InvalidInput(
                f"the inputs of {first} are divided by {divisor:g} and those of {other} by "
                f"{its_divisor:g}, as pixels are by 255; set `divide_by` to scale both alike"
            )
    return divisor


@contextmanager
def blaming(source: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        error.args = (f"{source}: {error}",)
        raise


def open_splits(
    source: Source,
    reading: ReadOptions,
    seed: int,
    scratch: Path,
    layout: Layout | None = None,
    tokenizer: Tokenizer | None = None,
) -> DatasetSplits:
    """Without a layout that was agreed with other sites, the source's files agree on one."""
    numbering: Numbering = {}
    if source.factory:
        splits, layout = _from_factory(source, source.factory, seed), Layout()
        numbering = _numbering(splits)
    else:
        splits, layout = _from_files(source, reading, scratch, layout, tokenizer)
    collate = datasets.collate_of(reading.collate)
    splits = {
        name: [replace(each, collate=collate) for each in parts] for name, parts in splits.items()
    }
    train = splits.get("train", [])
    if len(train) == 1 and source.clients:
        splits["train"] = _divide(train[0], source, source.clients, seed)
    elif train and (source.partition or source.clients not in (None, len(train))):
        raise InvalidInput(
            f"{source.factory} returns {len(train)} datasets, one client each; "
            "remove `clients` and `partition`"
        )
    return DatasetSplits(splits, layout, numbering, reading)


def _from_files(
    source: Source,
    reading: ReadOptions,
    scratch: Path,
    layout: Layout | None,
    tokenizer: Tokenizer | None,
) -> tuple[dict[str, list[ShardData]], Layout]:
    files = [(split, path) for split, paths in source.files.items() for path in paths]
    agreed = layout or agree(
        {str(path): readers.inspect(path, split, reading) for split, path in files}, reading
    )
    splits = {
        split: [
            ShardData(
                str(path), readers.read(path, split, reading, agreed, scratch, tokenizer), part
            )
            for part, path in enumerate(paths)
        ]
        for split, paths in source.files.items()
    }
    return splits, agreed


def _from_factory(source: Source, factory: str, seed: int) -> dict[str, list[ShardData]]:
    with users_code(f"{factory} failed"):
        made = datasets.load_splits(code.identify(factory), source.args, seed)
    return {
        split: [
            ShardData(f"the {split} data of {factory}", dataset, part, None, source.loader_workers)
            for part, dataset in enumerate(parts)
        ]
        for split, parts in made.items()
    }


def _numbering(splits: dict[str, list[ShardData]]) -> Numbering:
    numberings = {}
    for parts in splits.values():
        for each in parts:
            name = f"client {each.part} of {each.name}" if len(parts) > 1 else each.name
            with users_code(f"cannot read the classes of {name}"):
                numberings[name] = numbering_of(each.whole, name)
    return common_numbering(numberings)


def _divide(shard_data: ShardData, source: Source, clients: int, seed: int) -> list[ShardData]:
    how = source.partition or Iid()
    labels: NDArray[Any] = np.arange(shard_data.rows)  # An IID split only counts them.
    if isinstance(shard_data.whole, Table):
        labels = labels if isinstance(how, Iid) else datasets.labels_in(shard_data.whole.columns)
    elif not isinstance(how, Iid):
        with users_code(f"cannot read the labels of {shard_data.name}"):
            labels = datasets.labels_of(shard_data.whole)
    return [replace(shard_data, picks=rows) for rows in partition(labels, clients, how, seed)]
