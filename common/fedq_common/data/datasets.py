"""Examples from a user's torch Dataset."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from fedq_common import code
from fedq_common.data.arrays import Array, Spill
from fedq_common.data.columns import INPUT, TARGET
from fedq_common.data.items import Columns, check_alike, columns_of, columns_of_batch, stacked
from fedq_common.data.padding import (
    items_in,
    padded_batch,
    padded_columns,
    require_paddable,
    with_token_mask,
)
from fedq_common.data.structure import usual_structure
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput
from fedq_common.models import keeping_globals, seed_globals
from fedq_common.seeds import derive_seed
from fedq_common.tensors import Tensors
from fedq_protos.data import PAD
from fedq_protos.names import Code
from fedq_protos.settings import unknown

Plan = Sequence[tuple[int, Sequence[int]]]
# How items become a batch. With None they are stacked, and must be of one shape.
Collate = Callable[[list[Any]], Any] | Literal["pad"] | None

_SPLITS = ("train", "test", "validation")
# torchvision's classes whose items carry `targets` unchanged. A subclass might do otherwise.
_PLAIN_TARGETS = {"MNIST", "FashionMNIST", "KMNIST", "EMNIST", "CIFAR10", "CIFAR100", "ImageFolder"}
_WHOLE_PASS_SEED = derive_seed(0, "whole dataset")


def load_splits(factory: Code, args: Mapping[str, Any], seed: int) -> dict[str, list[Dataset[Any]]]:
    """A dataset for each client under "train", and one under each held-out split there is."""
    make = code.load(factory)
    seed_globals(seed)
    made = make(**args)
    given = made if isinstance(made, Mapping) else {"train": made}
    if strays := [split for split in given if split not in _SPLITS]:
        raise InvalidInput(
            f"{factory.name} returned an {unknown('split', str(strays[0]), _SPLITS)}"
        )
    if "train" not in given:
        raise InvalidInput(f'{factory.name} returned a dict without "train"')
    splits = {}
    for split, value in given.items():
        each = value if isinstance(value, list) else [value]
        if not each or (len(each) > 1 and split != "train"):
            raise InvalidInput(f"{factory.name} returned {len(each)} datasets for {split!r}")
        splits[split] = [_indexable(dataset, factory.name) for dataset in each]
    return splits


def collate_of(named: Code | str | None) -> Collate:
    if named is None or named == PAD:
        return None if named is None else "pad"
    return code.load(named if isinstance(named, Code) else code.identify(named))


def load_batches(
    dataset: Dataset[Any], plan: Plan, workers: int, collate: Collate = None
) -> Iterator[Tensors]:
    """A batch for each seed and its rows, with the same bits for any number of subprocesses."""
    batches = _Batches(dataset, plan, collate)
    with _prefetched(batches, workers) as results:
        for index, result in enumerate(results):
            batch = batches.load(index) if result is None else result
            yield as_tensors(batch)


def as_tensors(batch: Columns) -> Tensors:
    return {name: torch.from_numpy(array).clone() for name, array in batch.items()}


def first_batch(dataset: Dataset[Any], collate: Collate) -> Columns:
    return _Batches(dataset, [(0, [0])], collate).load(0)


def collated(items: list[Any], collate: Callable[[list[Any]], Any], seed: int) -> Columns:
    with _own_randomness(seed):
        return columns_of_batch(collate(items), len(items))


def labels_of(dataset: Dataset[Any]) -> Array:
    if (listed := _listed_labels(dataset)) is not None:
        return listed
    with _own_randomness(_WHOLE_PASS_SEED):
        items = _checked(_numbered(dataset), in_shape=False)
        labels = (Columns({TARGET: labels_in(item)}) for item in items)
        return _spilled(_checked(enumerate(labels)), None)[TARGET].copy()


def labels_in(columns: Mapping[str, Array]) -> Array:
    if TARGET not in columns:
        raise InvalidInput("only an iid partition can divide examples that have no single label")
    return columns[TARGET]


def spill(dataset: Dataset[Any], source: str, scratch: Path, collate: str | None = None) -> Table:
    """All items, for which random transforms are drawn once."""
    with _own_randomness(_WHOLE_PASS_SEED):
        numbered = _numbered(dataset)
        items = _to_pad(numbered) if collate == PAD else _checked(numbered, in_shape=not collate)
        return _table_of(items, source, scratch, any_shapes=bool(collate))


def _table_of(
    items: Iterator[Columns], source: str, scratch: Path | None, *, any_shapes: bool
) -> Table:
    if (first := next(items, None)) is None:
        return Table(source, _spilled([], scratch))
    columns = (padded_columns if any_shapes else _spilled)(chain([first], items), scratch)
    is_usual = first.structure == usual_structure(columns)
    return Table(source, columns, structure=None if is_usual else first.structure)


@dataclass
class _Stored(Dataset[Any]):
    table: Table

    def __len__(self) -> int:
        return self.table.rows

    def __getitem__(self, row: int) -> Any:
        (item,) = items_in(self.table.take(slice(row, row + 1)), self.table.structure)
        return item


@dataclass
class _Batches(Dataset[Columns | None]):
    dataset: Dataset[Any]
    plan: Plan
    collate: Collate

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Columns | None:
        try:
            return self.load(index)
        except Exception:
            # DataLoader would raise a likeness of it. Loaded again by the caller, it is itself.
            return None

    def load(self, index: int) -> Columns:
        seed, rows = self.plan[index]
        with _own_randomness(seed):
            items = ((row, self.dataset[row]) for row in map(int, rows))
            if callable(self.collate):
                return columns_of_batch(self.collate([item for _, item in items]), len(rows))
            return padded_batch([*_to_pad(items)]) if self.collate else stacked([*_checked(items)])


@contextmanager
def _prefetched(batches: _Batches, workers: int) -> Iterator[Iterable[Columns | None]]:
    """Each batch from a subprocess, or None where the caller must load it."""
    if not workers or not len(batches):
        yield [None] * len(batches)
        return
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,  # Arrays go through a pipe; tensors would need room in /dev/shm.
        generator=torch.Generator(),  # Or it would draw from the global one.
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    results: Any = iter(loader)
    try:
        yield results
    finally:  # torch has no public way to do this, and leaves it to the garbage collector.
        results._shutdown_workers()
        for process in results._workers:
            process.kill()
            process.join()


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def _own_randomness(seed: int) -> Iterator[None]:
    """Run as a loader subprocess would: on one thread, and without disturbing the caller."""
    threads = torch.get_num_threads()
    with keeping_globals():
        seed_globals(seed)
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _indexable(dataset: Any, factory: str) -> Any:
    if isinstance(dataset, IterableDataset):
        items = _checked(enumerate(dataset), in_shape=False)
        return _Stored(_table_of(items, factory, None, any_shapes=True))
    is_plain = isinstance(dataset, tuple | list | str | Mapping | Tensor | np.ndarray)
    if is_plain or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InvalidInput(
            f"{factory} returned a {type(dataset).__name__} in place of a Dataset with __len__ and "
            '__getitem__; return one, a list of them, or {"train": ..., "test": ...}'
        )
    return dataset


def _numbered(dataset: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(dataset, IterableDataset):
        return enumerate(dataset)
    return ((row, dataset[row]) for row in range(len(dataset)))


def _to_pad(items: Iterable[tuple[int, Any]]) -> Iterator[Columns]:
    first = None
    for columns in _checked(items, in_shape=False):
        require_paddable(first := first or columns, columns)
        yield with_token_mask(columns)


def _checked(items: Iterable[tuple[int, Any]], *, in_shape: bool = True) -> Iterator[Columns]:
    first = None
    for row, item in items:
        columns = columns_of(item, row)
        first = first or columns
        check_alike(first, columns, row, in_shape=in_shape)
        yield columns


def _spilled(items: Iterable[Columns], scratch: Path | None) -> dict[str, Array]:
    spills: dict[str, Spill] = {}
    for item in items:
        spills = spills or {name: Spill(scratch) for name in item}
        for name, value in item.items():
            spills[name].append(value[None])
    nothing = {INPUT: np.empty(0, np.int64), TARGET: np.empty(0, np.int64)}
    return {name: column.finish() for name, column in spills.items()} or nothing


def _listed_labels(dataset: Any) -> Array | None:
    """The labels, if they can be known without loading any item."""
    kind = type(dataset)
    if kind is Subset:
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, np.intp)]
    is_plain = kind.__module__.startswith("torchvision.") and kind.__name__ in _PLAIN_TARGETS
    if not is_plain or dataset.target_transform is not None:
        return None
    # An ImageFolder takes its items from `samples`, which users edit without touching `targets`.
    labels = [label for _, label in dataset.samples] if kind.__name__ == "ImageFolder" else None
    return np.array(np.asarray(dataset.targets if labels is None else labels)[: len(dataset)])
