"""Which rows each client trains on, and which are dropped or held out."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import structlog
from numpy.typing import NDArray

from fedq_common.data import datasets, readers
from fedq_common.data.labels import tidy
from fedq_common.data.levels import level_of
from fedq_common.data.partitions import Rows, partition
from fedq_common.data.shard_data import ShardData
from fedq_common.data.table import Table
from fedq_common.errors import InvalidInput, users_code
from fedq_common.seeds import derive_seed
from fedq_protos.data import ReadOptions
from fedq_protos.names import is_client_name
from fedq_protos.service import MAX_CLIENTS
from fedq_protos.sources import HELD_OUT, ByColumn, Iid, Partition, Source
from fedq_protos.tables import Holdout

log = structlog.get_logger()

Splits = dict[str, list[ShardData]]

_SPLITS = ("train", *HELD_OUT)


def divided(whole: Splits, source: Source, reading: ReadOptions, seed: int, secret: str) -> Splits:
    """Which rows are held out follows from the seed and the `secret` together."""
    splits = {name: [*map(without_incomplete_rows, parts)] for name, parts in whole.items()}
    train, how = splits.get("train", []), source.partition or Iid()
    if isinstance(how, ByColumn):
        splits["train"] = train = _by_column(train[0], how.column, reading)
        if source.clients not in (None, len(train)):
            raise InvalidInput(f"{how.column!r} has {len(train)} values; remove `clients`")
    elif len(train) == 1 and source.clients:
        splits["train"] = train = _at_random(train[0], how, source.clients, seed)
    elif train and (source.partition or source.clients not in (None, len(train))):
        raise InvalidInput(
            f"{source.factory} returns {len(train)} datasets, one client each; "
            "remove `clients` and `partition`"
        )
    for split in (split for split in HELD_OUT if isinstance(getattr(source, split), list)):
        if len(parts := splits.get(split, [])) != len(train):
            raise InvalidInput(
                f"`{split}` lists {len(parts)} sources for {len(train)} clients; "
                "give one for each, or one for all that is no list"
            )
        splits[split] = [replace(each, owner=place) for place, each in enumerate(parts)]
    seed = derive_seed(seed, secret) if secret else seed
    return splits | _held_out(splits, reading, seed) if reading.holdout and train else splits


def dividing_columns(source: Source, reading: ReadOptions) -> list[str]:
    """They are never features."""
    tables = source.partition, reading.holdout
    return [each.column for each in tables if isinstance(each, ByColumn | Holdout) and each.column]


def without_incomplete_rows(shard: ShardData) -> ShardData:
    raw = shard.whole.raw if isinstance(shard.whole, Table) else None
    if not raw or raw.is_complete is None or raw.is_complete.all():
        return shard
    kept, dropped = np.flatnonzero(raw.is_complete), np.flatnonzero(~raw.is_complete)
    log.info("rows with a missing cell dropped", file=shard.name, rows=len(dropped), left=len(kept))
    return replace(shard, picks=kept, unused=dropped)


def _at_random(shard: ShardData, how: Partition, clients: int, seed: int) -> list[ShardData]:
    rows = shard.row_numbers()
    labels: NDArray[Any] = rows  # An IID split only counts them.
    if not isinstance(how, Iid) and isinstance(shard.whole, Table):
        labels = datasets.labels_in(shard.whole.columns)
        labels = labels if shard.picks is None else labels[rows]
    elif not isinstance(how, Iid):
        with users_code(f"cannot read the labels of {shard.name}"):
            labels = datasets.labels_of(shard.whole)  # type: ignore[arg-type]
    return [
        replace(shard, picks=rows[places], unused=shard.unused[client::clients])
        for client, places in enumerate(partition(labels, clients, how, seed))
    ]


def _by_column(shard: ShardData, column: str, reading: ReadOptions) -> list[ShardData]:
    """In the order of their names."""
    numbers: dict[str, int] = {}

    def number_of(cell: str) -> int | str:
        # 9.0 is the client 9, but 1.10 is not the client 1.1.
        name = tidy(cell) if "." in (level := level_of(cell)) else level
        number = numbers.setdefault(name, len(numbers))
        return _objection(name, len(numbers)) or number

    owners = _coded(shard.name, column, reading, number_of)

    def grouped(rows: Rows) -> list[Rows]:
        ends = np.bincount(owners[rows], minlength=len(numbers)).cumsum()
        return np.split(rows[np.argsort(owners[rows], kind="stable")], ends[:-1])

    picks, unused = grouped(shard.row_numbers()), grouped(shard.unused)
    names = sorted(numbers, key=lambda name: (len(name) if name.isdecimal() else 1000, name))
    return [
        replace(shard, picks=picks[numbers[k]], unused=unused[numbers[k]], client=k) for k in names
    ]


def _coded(
    file: str, column: str, reading: ReadOptions, code_of: Callable[[str], int | str]
) -> NDArray[np.int32]:
    """A number for each row. Where `code_of` has none for a cell, it gives the cause."""
    parts, done = [np.empty(0, np.int32)], 0
    with readers.table_at(file, "train", reading) as table:
        for cells in table.texts(reading, column):
            found = {}
            for cell in dict.fromkeys(cells):
                found[cell] = code = code_of(cell)
                if isinstance(code, str):
                    raise table.complaint_about(reading, column)(done + cells.index(cell), code)
            parts.append(np.array([found[cell] for cell in cells], np.int32))
            done += len(cells)
    return np.concatenate(parts)


def _objection(name: str, clients: int) -> str | None:
    if not name:
        return "a missing cell, but each row needs a client"
    if not is_client_name(name):
        return "a client's name has at most 100 bytes, and no slash or control character"
    return f"more than the limit of {MAX_CLIENTS:,} clients" if clients > MAX_CLIENTS else None


def _held_out(splits: Splits, reading: ReadOptions, seed: int) -> Splits:
    holdout = reading.holdout
    assert holdout
    marks_in = cache(lambda file: _coded(file, holdout.column or "", reading, _split_named))
    made: Splits = {split: [] for split in _SPLITS}
    for place, shard in enumerate(splits["train"]):
        rows = shard.row_numbers()
        marks = marks_in(shard.name)[rows] if holdout.column else _drawn(rows, holdout, seed, place)
        unused = np.concatenate([shard.unused, rows[marks > 0]])
        made["train"].append(replace(shard, picks=rows[marks == 0], unused=unused))
        for mark, split in enumerate(HELD_OUT, 1):
            made[split].append(replace(shard, picks=rows[marks == mark], owner=place))
    filled = [split for split in HELD_OUT if any(each.rows for each in made[split])]
    for split in (split for split in holdout.shares if split not in filled):
        raise InvalidInput(f"holdout.{split} is too small a share to take a row from any client")
    for split in (split for split in filled if split in splits):
        raise InvalidInput(f"there is `{split}` data already; remove it, or hold out no more")
    return {split: made[split] for split in ("train", *filled)}


def _split_named(cell: str) -> int | str:
    name = level_of(cell).lower()
    return _SPLITS.index(name) if name in _SPLITS else "it is not train, test or validation"


def _drawn(rows: Rows, holdout: Holdout, seed: int, client: int) -> NDArray[np.int8]:
    """For each row, its split's place. At least one is left to train on."""
    marks = np.zeros(len(rows), np.int8)
    for split, share in holdout.shares.items():
        left = np.flatnonzero(marks == 0)
        count = min(round(share * len(rows)), max(0, len(left) - 1))
        # By its size too, or two hold-outs could differ by one row, and their sums reveal it.
        rng = np.random.default_rng(derive_seed(seed, "holdout", split, client, count))
        marks[left[rng.permutation(len(left)) < count]] = _SPLITS.index(split)
    return marks
