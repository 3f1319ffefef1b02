"""What the maker of a plan knows of its data: the examples themselves, or only sites' profiles."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from fedq_common.data.column_names import ColumnNames
from fedq_common.data.columns import INPUT, TARGET, input_columns
from fedq_common.data.datasets import collate_of
from fedq_common.data.layout import agree, require_dropped
from fedq_common.data.padding import is_shape_column
from fedq_common.data.preparation import added_inputs, fitted
from fedq_common.data.shard_data import ShardData
from fedq_common.data.splits import DatasetSplits, common_scale
from fedq_common.data.structure import Structure, usual_structure
from fedq_common.data.table import Table
from fedq_common.data.text import made_up_length
from fedq_common.errors import InvalidInput, users_code
from fedq_common.tensors import Tensors, dtype_name, dtype_named
from fedq_coordinator.admission.site_shards import holders_at
from fedq_protos.data import Layout, Normalisation, ReadOptions, TextTask
from fedq_protos.job import DataSettings
from fedq_protos.names import Blob
from fedq_protos.service import DatasetInfo
from fedq_protos.shards import Shard, Uploaded
from fedq_protos.sources import HELD_OUT
from fedq_protos.surveys import Column, Profile
from fedq_protos.tables import Preparation

Value = TypeVar("Value")

_SAMPLE_ROWS = 4
_NOTHING_TO_TRAIN_ON = "data.train holds 0 examples, so there is nothing to train on"
_BY_DROPPING = "; if each row has a missing cell, list the emptiest columns in `drop`"


class Sample(NamedTuple):
    """A few rows to try the model on."""

    source: str
    columns: Tensors

    def without_first_row(self) -> "Sample":
        return Sample(self.source, {name: each[1:] for name, each in self.columns.items()})


@dataclass(frozen=True)
class DataSummary:
    clients: Mapping[str, ShardData | Shard]
    held_out: Mapping[str, list[ShardData | Shard]]
    samples: list[Sample]
    layout: Layout
    divide_by: float
    # Those whose every label can be checked here.
    tables: list[Table] = field(default_factory=list)
    normalisation: Normalisation | None = None
    # Of a batch, unless the examples are a file's.
    structure: Structure = None
    is_text: bool = False
    task: TextTask | None = None
    collate: str | None = None
    # Columns of a table whose values are large, and which no key scales.
    unscaled: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not any(each.rows for each in self.clients.values()):
            raise InvalidInput(_NOTHING_TO_TRAIN_ON)


def client_names(splits: DatasetSplits) -> list[str]:
    return [each.client or str(place) for place, each in enumerate(splits.by_name["train"])]


def from_splits(raw: DatasetSplits, scratch: Path) -> DataSummary:
    require_dropped(raw.layout, raw.reading)
    asked, names = raw.reading.preparation, client_names(raw)
    if not any(each.rows for each in raw.by_name["train"]):
        raise InvalidInput(_NOTHING_TO_TRAIN_ON + _BY_DROPPING * (asked.missing == "drop"))
    found = raw.statistics(in_full=False) if asked.keys_that_measure else []
    splits = raw.prepared(fitted(raw.layout, asked, dict(zip(names, found, strict=False))), scratch)
    held_out = {split: parts for split, parts in splits.by_name.items() if split in HELD_OUT}
    for parts in (parts for parts in held_out.values() if not any(each.rows for each in parts)):
        raise InvalidInput(f"{parts[0].name} holds 0 examples")
    wholes = {id(each.whole): replace(each, picks=None) for each in splits.parts()}
    is_text = bool(splits.reading.text)
    return DataSummary(
        clients=dict(zip(names, splits.by_name["train"], strict=True)),
        held_out={
            split: [each for each in parts if each.rows] for split, parts in held_out.items()
        },
        samples=[
            _short_text(each, splits.reading) if is_text else _sample(each)
            for each in wholes.values()
        ],
        layout=splits.layout,
        divide_by=splits.divide_by,
        tables=[each.whole for each in wholes.values() if isinstance(each.whole, Table)],
        normalisation=splits.reading.normalisation,
        structure=next(map(_structure, wholes.values()), None),
        is_text=is_text,
        task=splits.reading.task,
        collate=splits.reading.collate,
        unscaled=raw.unscaled_columns(),
    )


def _structure(shard_data: ShardData) -> Structure:
    with users_code(f"cannot read {shard_data.name}"):
        return shard_data.structure()


def _short_text(shard_data: ShardData, reading: ReadOptions) -> Sample:
    """A language model would take minutes over the trials, on rows of their real length."""
    columns = {
        name: Column(
            dtype=dtype_name(each.dtype), shape=[made_up_length(name, reading)] * (each.ndim - 1)
        )
        for name, each in shard_data.take([0]).items()
    }
    return made_up_sample(shard_data.name, columns)


def _sample(shard_data: ShardData) -> Sample:
    """Where that is cheap, with the rows of the extreme values, such as the highest token."""
    rows = [0, shard_data.rows - 1]
    if isinstance(table := shard_data.whole, Table):
        for values in (table.columns[name] for name in input_columns(table.columns)):
            if values.dtype.kind != "f":
                flat = values.reshape(len(values), -1)
                rows += [int(flat.min(1).argmin()), int(flat.max(1).argmax())]
    rows += [index % shard_data.rows for index in range(1, 1 + _SAMPLE_ROWS - len(rows))]
    with users_code(f"cannot read {shard_data.name}"):
        return Sample(shard_data.name, shard_data.take(rows))


def from_sites(data: DataSettings, profiles: Mapping[str, Profile]) -> DataSummary:
    filled = {f"site {site}": each for site, each in profiles.items() if each.columns}
    layout = _sites_layout(filled, data.reading)
    clients: dict[str, Shard] = {}
    held_out: dict[str, list[ShardData | Shard]] = {}
    for site, profile in profiles.items():
        its_clients, its_held_out = holders_at(site, data, profile, layout)
        clients |= its_clients
        for split, shards in its_held_out.items():
            held_out.setdefault(split, []).extend(shards)
    return DataSummary(
        clients=clients,
        held_out=held_out,
        samples=[
            made_up_sample(name, _prepared(its.columns, layout)) for name, its in filled.items()
        ],
        layout=layout,
        divide_by=common_scale({name: profile.divide_by for name, profile in filled.items()}),
        normalisation=_agreed("`mean` and `std`", {k: v.normalisation for k, v in filled.items()}),
        structure=next((each.structure for each in filled.values() if each.structure), None),
        is_text=any(each.text for each in filled.values()),
        task=_agreed("`task`", {name: each.task for name, each in filled.items()}),
        collate=data.collate,
        unscaled=[*dict.fromkeys(name for its in filled.values() for name in its.unscaled)],
    )


def _sites_layout(profiles: Mapping[str, Profile], reading: ReadOptions) -> Layout:
    layout = agree({name: each.layout for name, each in profiles.items()}, reading)
    if not layout.features:
        return layout
    require_dropped(layout, reading)
    features, asked = ColumnNames(layout.features), {k: v.preparation for k, v in profiles.items()}
    categorical = {
        site: {name: v for k, v in its.categorical.items() if (name := features.spelling(k))}
        for site, its in asked.items()
    }
    _agreed('missing = "mean"', {site: its.missing == "mean" for site, its in asked.items()})
    agreed = Preparation(
        categorical=_agreed("`categorical`", categorical) or {},
        normalize=_agreed("`normalize`", {site: its.normalize for site, its in asked.items()}),
        missing=min(its.missing for its in asked.values()),  # "drop" comes before "refuse".
    )
    found = {site: its.statistics for site, its in profiles.items() if its.statistics}
    return fitted(layout, agreed, found)


def _prepared(columns: Mapping[str, Column], layout: Layout) -> Mapping[str, Column]:
    """A site describes its table as it is before the layout is known."""
    if not (layout.changes_cells and INPUT in columns):
        return columns
    first, *others = columns[INPUT].shape
    return {
        **columns,
        INPUT: Column(dtype="float64", shape=[first + added_inputs(layout), *others]),
    }


def _agreed(what: str, by_site: Mapping[str, Value | None]) -> Value | None:
    (first, value), *others = by_site.items() or [("", None)]
    for other in (site for site, its in others if its != value):
        raise InvalidInput(f"{first} and {other} differ in {what}; one model needs the same of all")
    return value


def _as_uploaded(info: DatasetInfo, collate: str | None) -> tuple[Sample, Structure]:
    """Made-up rows, joined as a worker will join the real ones."""
    columns = {k: v for k, v in info.profile.columns.items() if not is_shape_column(k)}
    sample = made_up_sample(f"the dataset {info.name!r}", columns)
    arrays = {name: each.numpy() for name, each in sample.columns.items()}
    table = Table(
        sample.source, arrays, structure=info.profile.structure or usual_structure(columns)
    )
    rows = ShardData(sample.source, table, collate=collate_of(collate))
    with users_code(f"{collate} fails on made-up rows of {sample.source}"):
        return Sample(sample.source, rows.take(range(_SAMPLE_ROWS))), rows.structure()


def from_uploads(datasets: Mapping[str, DatasetInfo], collate: str | None = None) -> DataSummary:
    """By split. Only the service knows their blobs, so the shards here have just their sizes."""

    def shard(rows: int) -> Shard:
        return Shard(source=Uploaded(blob=Blob(sha256="0" * 64, size=0)), rows=rows)

    rows = {split: info.profile.rows["train"] for split, info in datasets.items()}
    samples, structures = zip(
        *(_as_uploaded(each, collate) for each in datasets.values()), strict=True
    )
    return DataSummary(
        clients={str(index): shard(size) for index, size in enumerate(rows.pop("train"))},
        held_out={split: [shard(sum(sizes))] for split, sizes in rows.items()},
        samples=list(samples),
        structure=structures[0],
        collate=collate,
        layout=Layout(),
        divide_by=1,
    )


def made_up_like(sample: Sample, seed: int = 0) -> Sample:
    columns = {
        name: Column(dtype=dtype_name(each.dtype), shape=list(each.shape[1:]))
        for name, each in sample.columns.items()
    }
    return made_up_sample(sample.source, columns, seed)


def made_up_sample(source: str, columns: Mapping[str, Column], seed: int = 0) -> Sample:
    """Values that suit nearly any model: fractions, or 0 and 1 as tokens and masks."""
    generator, made = torch.Generator().manual_seed(seed), {}
    for name, column in columns.items():
        dtype = dtype_named(column.dtype)
        values = torch.rand(_SAMPLE_ROWS, *column.shape, generator=generator)
        if name == TARGET:
            values.zero_()
            if values.ndim == 2:  # It may stand for one-hot rows.
                values[:, 0] = 1
        elif not dtype.is_floating_point:
            values = (values < 0.8).float()
            values.reshape(_SAMPLE_ROWS, -1)[:, 0] = 1  # No mask hides everything.
        made[name] = values.to(dtype)
    return Sample(source, made)
