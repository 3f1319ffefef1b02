"""A source's examples, opened and divided among its clients: at a coordinator or at a site."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedq_common import code
from fedq_common.data import datasets, readers
from fedq_common.data.division import divided, dividing_columns
from fedq_common.data.layout import agree
from fedq_common.data.numbering import Numbering, common_numbering, numbering_of
from fedq_common.data.preparation import prepared
from fedq_common.data.shard_data import ShardData
from fedq_common.data.statistics import statistics_of, unscaled_columns
from fedq_common.data.table import Table
from fedq_common.data.tokenizers import Tokenizer
from fedq_common.errors import InvalidInput, users_code
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.sources import Source
from fedq_protos.statistics import Statistics


@dataclass(frozen=True)
class DatasetSplits:
    by_name: dict[str, list[ShardData]]
    layout: Layout
    # Of a factory's datasets, which number their classes themselves.
    numbering: Numbering = field(default_factory=dict)
    # The keys by which it was read.
    reading: ReadOptions = field(default_factory=ReadOptions)
    # Changes if other rows are held out for the same seed.
    holdout_mark: str | None = None

    def parts(self) -> list[ShardData]:
        """Those that are not empty."""
        return [each for parts in self.by_name.values() for each in parts if each.rows]

    def statistics(self, *, in_full: bool) -> list[Statistics]:
        """Of each client, before its tables are prepared."""
        return [
            statistics_of(each, self.reading.labels, self.layout.classes, in_full=in_full)
            for each in self.by_name.get("train", [])
        ]

    def unscaled_columns(self) -> list[str]:
        clients = {id(each.whole): each for each in self.by_name.get("train", []) if each.rows}
        return [
            *dict.fromkeys(name for each in clients.values() for name in unscaled_columns(each))
        ]

    def prepared(self, layout: Layout, scratch: Path) -> "DatasetSplits":
        wholes = {id(each.whole): each.whole for parts in self.by_name.values() for each in parts}
        tables = {
            key: prepared(whole, layout, self.reading.preparation, scratch)
            for key, whole in wholes.items()
            if isinstance(whole, Table)
        }
        by_name = {
            split: [replace(each, whole=tables.get(id(each.whole), each.whole)) for each in parts]
            for split, parts in self.by_name.items()
        }
        return replace(self, by_name=by_name, layout=layout if tables else self.layout)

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
    secret: str = "",
) -> DatasetSplits:
    """Without a layout, the source's files agree on one, and tables are left to be `prepared`."""
    numbering: Numbering = {}
    if dividing := dividing_columns(source, reading):
        if not (source.train and readers.is_table(source.train[0], "train", reading)):
            raise InvalidInput(f"going by the column {dividing[0]!r} needs a table as `train`")
        reading = reading.model_copy(update={"drop": [*(reading.drop or []), *dividing]})
    if source.factory:
        splits, agreed = _from_factory(source, source.factory, seed), Layout()
        numbering = _numbering(splits)
    else:
        splits, agreed = _from_files(source, reading, scratch, layout, tokenizer)
    collate = datasets.collate_of(reading.collate)
    splits = {
        name: [replace(each, collate=collate) for each in parts] for name, parts in splits.items()
    }
    mark = hashlib.sha256(secret.encode()).hexdigest()[:16] if secret else None
    opened = DatasetSplits(
        divided(splits, source, reading, seed, secret), agreed, numbering, reading, mark
    )
    return opened.prepared(layout, scratch) if layout else opened


def with_gaps_allowed(source: Source, reading: ReadOptions) -> ReadOptions:
    """For statistics, which are to show the missing cells that training would refuse."""
    places = [(path, split) for split, paths in source.files.items() for path in paths]
    if reading.missing == "drop" or not places or not readers.is_table(*places[0], reading):
        return reading
    return reading.model_copy(update={"missing": "mean"})


def _from_files(
    source: Source,
    reading: ReadOptions,
    scratch: Path,
    layout: Layout | None,
    tokenizer: Tokenizer | None,
) -> tuple[dict[str, list[ShardData]], Layout]:
    files = [(split, path) for split, paths in source.files.items() for path in paths]
    files = [(split, path) for split, path in files if split != PREDICT] or files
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
