"""How a site reads a dataset for a job, and what of it a job may not reach."""

from collections.abc import Sequence

from pydantic import ValidationError

from fedq_common.data import readers
from fedq_common.data.column_names import ColumnNames
from fedq_common.data.division import dividing_columns
from fedq_common.errors import InvalidInput
from fedq_protos.data import PREDICT, Layout, ReadOptions
from fedq_protos.site import SiteDataset


def reading_for(
    name: str, dataset: SiteDataset, asked: ReadOptions, layout: Layout | None
) -> ReadOptions:
    """The site's keys, and the job's where the site leaves one open."""
    reading = _merged(name, dataset, asked)
    _require_listed_columns(name, dataset, asked)
    if asked.label and not dataset.label:
        _require_true_headers(name, dataset, reading)
    picks_label = asked.label or (asked.task == "classification" and not dataset.task)
    is_offered = dataset.label or (dataset.classes and not asked.label)
    if layout is None and picks_label and asked.classes is None and not is_offered:
        _require_numeric_labels(name, dataset, reading)
    if layout and dataset.features and set(layout.features or []) - set(dataset.features):
        raise InvalidInput(f"the job asks for columns beyond datasets.{name}.features")
    return reading


def _merged(name: str, dataset: SiteDataset, asked: ReadOptions) -> ReadOptions:
    own, wanted = (each.model_dump(exclude_none=True) for each in (dataset.reading, asked))
    joined = {
        "drop": [*dict.fromkeys([*(dataset.drop or []), *(asked.drop or [])])] or None,
        "categorical": _categorical(name, dataset, asked) or None,
    }
    for key, value in wanted.items():
        if dataset.factory and key in asked.file_keys:
            raise InvalidInput(f"data.{key} is for files, but this dataset comes from a factory")
        if key not in joined and own.get(key, value) != value:
            raise InvalidInput(
                f"the job sets data.{key} to {value!r}, but the site to {own[key]!r}"
            )
    try:
        return ReadOptions.model_validate(wanted | own | joined)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InvalidInput(f"the job's keys do not go with the site's: {cause}") from None


def _categorical(name: str, dataset: SiteDataset, asked: ReadOptions) -> dict[str, list[str]]:
    """Levels leave only for the columns that the site itself lists."""
    levels = dict(dataset.categorical or {})
    offered = ColumnNames(levels)
    for column, listed in (asked.categorical or {}).items():
        if not (listed or column in offered):
            raise InvalidInput(
                f"the values in column {column!r} stay at the site unless its own file lists it in "
                f"datasets.{name}.categorical; or else list its levels in the job, as in "
                f"categorical = {{ {column} = [...] }}"
            )
        own = levels.get(column := offered.spelling(column) or column)
        if own and listed and own != listed:
            raise InvalidInput(f"the job lists other levels of {column!r} than the site's {own}")
        levels[column] = own or listed
    return levels


def _require_listed_columns(name: str, dataset: SiteDataset, asked: ReadOptions) -> None:
    """Or a job could reach a column that the site leaves out, by another role or another name."""
    by_name = ("label", "sample_weight", "features", "id", "drop", "categorical")
    names_any = dividing_columns(dataset, dataset) or any(getattr(dataset, k) for k in by_name)
    if asked.columns and not dataset.columns and names_any:
        raise InvalidInput(
            f"datasets.{name} chooses columns by name, so only the site's file may set `columns`"
        )
    if not dataset.features or dataset.files.keys() <= {PREDICT}:
        return
    roles: dict[str, tuple[Sequence[str | None], Sequence[str | None]]] = {
        "label": (asked.labels, dataset.labels),
        "sample_weight": ([asked.sample_weight], [None, dataset.sample_weight]),
    }
    for key, (wanted, offered) in roles.items():
        if set(wanted) - {*offered, *dataset.features}:
            raise InvalidInput(
                f"data.{key} names a column beyond datasets.{name}.features; "
                f"the site may offer it as datasets.{name}.{key}"
            )


def _require_true_headers(name: str, dataset: SiteDataset, reading: ReadOptions) -> None:
    """A header is found by the label's name, so a job could give a cell and be told its row."""
    places = [
        (p, split) for split, paths in dataset.files.items() for p in paths if split != PREDICT
    ]
    for path, split in (each for each in places if readers.is_table(*each, reading)):
        with readers.table_at(path, split, reading) as table:
            if table.header_may_be_a_record(reading):
                raise InvalidInput(
                    f"the first line of {path} has no column {reading.only_label!r}; if the header "
                    f"comes later, the site's own file must set datasets.{name}.label"
                )


def _require_numeric_labels(name: str, dataset: SiteDataset, reading: ReadOptions) -> None:
    """Or a job could call any column its label, and be told every text in it."""
    for split, paths in dataset.files.items():
        if any(readers.inspect(path, split, reading).classes for path in paths):
            raise InvalidInput(
                f"the values in column {reading.only_label or 'label'!r} stay at the site unless "
                f"its own file names it as datasets.{name}.label; or else list them as data.classes"
            )
