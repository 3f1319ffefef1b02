"""Knowing a site's data again by its content, whatever it is called."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedq_common.data.readers import Place, files_of
from fedq_common.data.splits import DatasetSplits
from fedq_common.files import blob_of
from fedq_protos.canonical import canonical_json
from fedq_protos.site import SiteDataset


class Division(NamedTuple):
    # Changes whenever a record might move to another client.
    name: str
    # For a client that has a file of its own, the first whose file has the same content.
    twins: dict[int, int]


def division_of(
    dataset: SiteDataset, splits: DatasetSplits, seed: int, pulse: Callable[[], None]
) -> Division:
    how = canonical_json(dataset, only={"factory", "args", "clients", "partition"})
    sizes = {split: [each.rows for each in parts] for split, parts in splits.by_name.items()}
    contents = [_hashes(path, "train", pulse) for path in dataset.train]
    name = hashlib.sha256(f"{how} {dataset.seed_for(seed)} {sizes} {contents}".encode())
    firsts: dict[str, int] = {}
    twins = {part: firsts.setdefault(_mark(each), part) for part, each in enumerate(contents)}
    return Division(name.hexdigest()[:16], twins)


def marks_of(dataset: SiteDataset, pulse: Callable[[], None]) -> Iterator[str]:
    """Two datasets that have one in common have the same records."""
    if dataset.factory:
        yield canonical_json(dataset, only={"factory", "args"})
    for split, paths in dataset.files.items():
        yield from (_mark(_hashes(path, split, pulse)) for path in paths)


def _mark(hashes: list[str]) -> str:
    return " ".join(sorted(hashes))


def _hashes(path: Place, split: str, pulse: Callable[[], None]) -> list[str]:
    hashes = []
    for file in files_of(path, split):
        hashes.append(blob_of(file).sha256)
        pulse()
    return hashes
