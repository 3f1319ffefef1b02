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
from fedq_common.data.columns import TARGET
from fedq_common.data.layout import agree
from fedq_common.data.numbering import Numbering, common_numbering, numbering_of
from fedq_common.data.partitions import Rows, partition
from fedq_common.data.table import Table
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

    @property
    def rows(self) -> int:
        if self.picks is not None:
            return len(self.picks)
        return self.whole.rows if isinstance(self.whole, Table) else len(self.whole)  # type: ignore[arg-type]

    @property
    def divide_by(self) -> float:
        return self.whole.divide_by if isinstance(self.whole, Table) else 1.0

    def batches(self, plan: BatchPlan) -> Iterator[Tensors]:
        if self.picks is not None:
            plan = [(seed, self.picks[rows]) for seed, rows in plan]
        if isinstance(self.whole, Table):
            yield from (self.whole.take(rows) for _, rows in plan)
        else:
            listed = [(seed, rows.tolist()) for seed, rows in plan]
            workers = self.loader_workers if len(plan) > 1 else 0
            yield from datasets.load_batches(self.whole, listed, workers)

    def take(self, rows: Sequence[int] | Rows) -> Tensors:
        (batch,) = self.batches([(0, np.asarray(rows, np.intp))])
        return batch


@dataclass(frozen=True)
class DatasetSplits:
    by_name: dict[str, list[ShardData]]
    layout: Layout
    # Of a factory's datasets, which number their classes themselves.
    numbering: Numbering = field(default_factory=dict)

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
    source: Source, reading: ReadOptions, seed: int, scratch: Path, layout: Layout | None = None
) -> DatasetSplits:
    """Without a layout that was agreed with other sites, the source's files agree on one."""
    numbering: Numbering = {}
    if source.factory:
        splits, layout = _from_factory(source, source.factory, seed), Layout()
        numbering = _numbering(splits)
    else:
        splits, layout = _from_files(source, reading, scratch, layout)
    train = splits.get("train", [])
    if len(train) == 1 and source.clients:
        splits["train"] = _divide(train[0], source, source.clients, seed)
    elif train and (source.partition or source.clients not in (None, len(train))):
        raise InvalidInput(
            f"{source.factory} returns {len(train)} datasets, one client each; "
            "remove `clients` and `partition`"
        )
    return DatasetSplits(splits, layout, numbering)


def _from_files(
    source: Source, reading: ReadOptions, scratch: Path, layout: Layout | None
) -> tuple[dict[str, list[ShardData]], Layout]:
    files = [(split, path) for split, paths in source.files.items() for path in paths]
    agreed = layout or agree(
        {path: readers.inspect(Path(path), split, reading) for split, path in files}, reading
    )
    splits = {
        split: [
            ShardData(path, readers.read(Path(path), split, reading, agreed, scratch), part)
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
        labels = shard_data.whole.columns[TARGET]
    elif not isinstance(how, Iid):
        with users_code(f"cannot read the labels of {shard_data.name}"):
            labels = datasets.labels_of(shard_data.whole)
    return [replace(shard_data, picks=rows) for rows in partition(labels, clients, how, seed)]
