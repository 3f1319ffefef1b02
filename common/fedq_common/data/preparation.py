"""From a table's raw inputs to a model's: levels, fills and scales, found once for all holders."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedq_common.data.arrays import Array, chunks, spilled
from fedq_common.data.column_names import ColumnNames
from fedq_common.data.columns import INPUT
from fedq_common.data.labels import gist
from fedq_common.data.levels import listed_levels
from fedq_common.data.statistics import merged
from fedq_common.data.table import RawFeatures, Table
from fedq_common.errors import InvalidInput
from fedq_protos.data import Layout
from fedq_protos.settings import unknown
from fedq_protos.statistics import ColumnStatistics, Moments, Statistics
from fedq_protos.tables import MAX_LEVELS, Preparation, Scale

_GIVE = "give it as normalize = { COLUMN = { mean = ..., std = ... } }"


def fitted(layout: Layout, asked: Preparation, holders: Mapping[str, Statistics]) -> Layout:
    """The layout with all that preparing needs. `holders` is empty if `asked` gives it all."""
    if not layout.features:
        return layout
    features = ColumnNames(layout.features)
    holders = {name: respelled(its, features) for name, its in holders.items()}
    pooled = merged([*holders.values()]).columns
    levels = {
        name: listed_levels(name, listed) or _found_levels(name, pooled.get(name), holders)
        for column, listed in asked.categorical.items()
        if (name := features.spelling(column))
    }
    # A column of lists has a name for each place in them.
    numeric = [name for name in pooled or layout.features if name not in levels]
    if isinstance(asked.normalize, dict):
        scales = _given_scales(asked.normalize, ColumnNames(numeric))
    elif asked.normalize or asked.missing == "mean":
        scales = {name: _found_scale(name, pooled.get(name), holders) for name in numeric}
    else:
        scales = {}
    fills = {name: each.mean for name, each in scales.items() if asked.missing == "mean"}
    found = {"levels": levels, "fills": fills, "scales": scales if asked.normalize else {}}
    return layout.model_copy(update=found | {"missing": asked.missing})


def respelled(statistics: Statistics, names: ColumnNames) -> Statistics:
    columns = {names.spelling(k) or k: each for k, each in statistics.columns.items()}
    return statistics.model_copy(update={"columns": columns})


def _given_scales(given: Mapping[str, Scale], numeric: ColumnNames) -> dict[str, Scale]:
    for name in (name for name in given if name not in numeric):
        raise InvalidInput(f"`normalize`: {unknown('column of numbers', name, numeric.names)}")
    return {numeric.spelling(name) or name: scale for name, scale in given.items()}


def _found_scale(
    name: str, pooled: ColumnStatistics | None, holders: Mapping[str, Statistics]
) -> Scale:
    if not (pooled and (moments := pooled.moments)):
        raise InvalidInput(
            f"no holder has enough values in the column {name!r} to give its mean; "
            f"list the column in `drop`, or {_GIVE}"
        )
    for holder, its in holders.items():
        if its.rows and holder.startswith("site ") and not _column(its, name).moments:
            what = "means and deviations" if its.is_withheld else f"mean and deviation of {name!r}"
            warnings.warn(
                f"{holder} has too few rows for its policy.min_count, so is left out of the {what}",
                stacklevel=1,
            )
    return Scale(mean=moments.mean, std=1.0 if _is_constant(moments) else moments.std)


def _column(statistics: Statistics, name: str) -> ColumnStatistics:
    return statistics.columns.get(name, ColumnStatistics())


def _is_constant(moments: Moments) -> bool:
    return moments.std <= abs(moments.mean) * 2**-52


def _found_levels(
    name: str, pooled: ColumnStatistics | None, holders: Mapping[str, Statistics]
) -> list[str]:
    levels = sorted(pooled.counts or {} if pooled else {})
    listing = f"list them, as in categorical = {{ {name} = [...] }}"
    if not levels:
        raise InvalidInput(f"no level of {name!r} has enough rows to leave its site; {listing}")
    if len(levels) > MAX_LEVELS:
        raise InvalidInput(f"{name!r} has more than the limit of {MAX_LEVELS:,} levels; {listing}")
    first: dict[str, str] = {}
    for level in levels:
        if (twin := first.setdefault(gist(level), level)) != level:
            raise InvalidInput(
                f"the levels {twin!r} and {level!r} of {name!r} look like one; "
                f"spell them alike, or if they are two, {listing}"
            )
    for holder, its in holders.items():
        if rare := its.rows - sum((_column(its, name).counts or {}).values()):
            warnings.warn(
                f"{holder} has {rare} rows whose level of {name!r} is too rare to leave it. Unless "
                f"another holder has that level, they are encoded as zeros; to keep all, {listing}",
                stacklevel=1,
            )
    return levels


def added_inputs(layout: Layout) -> int:
    return sum(len(levels) - 1 for levels in layout.levels.values())


def prepared(table: Table, layout: Layout, asked: Preparation, scratch: Path) -> Table:
    """`asked` is what the table's own keys say, which the layout must allow for."""
    if not (raw := table.raw):
        return table
    _require_fitted(table.source, raw, layout, asked)
    x = table.columns[INPUT]
    if not (layout.changes_cells or raw.is_complete is not None or asked.missing == "mean"):
        return table
    encoder = _Encoder(table.source, raw, layout)
    # Sized by what comes out, which many levels can make far wider than what goes in.
    wide = np.empty((0, len(raw.names) + added_inputs(layout)))
    inputs = spilled((encoder.encode(x, rows) for rows in chunks(wide, len(x))), scratch)
    encoder.warn_of_new_levels()
    inputs = inputs if layout.levels else inputs.reshape(x.shape)
    return table._replace(columns=table.columns | {INPUT: inputs}, raw=None)


def _require_fitted(source: str, raw: RawFeatures, layout: Layout, asked: Preparation) -> None:
    has_numbers = len(raw.levels) < len(raw.names)
    lacks = {
        "categorical": raw.levels.keys() - layout.levels.keys(),
        "normalize": asked.normalize and has_numbers and not layout.scales,
    }
    for key in (key for key, is_lacking in lacks.items() if is_lacking):
        raise InvalidInput(
            f"{source} has `{key}`, but the model was planned without it, "
            "for other data or by an older fedq"
        )


class _Encoder:
    def __init__(self, source: str, raw: RawFeatures, layout: Layout) -> None:
        self._source, self._raw, self._layout = source, raw, layout
        scales = [layout.scales.get(name, Scale(mean=0.0)) for name in raw.names]
        self._fills = np.array([layout.fills.get(name, np.nan) for name in raw.names])
        self._means, self._stds = np.array([(each.mean, each.std) for each in scales]).T
        # By a column's place, each code's row. The negative ones pick the last two, of zeros.
        self._one_hot: dict[int, Array] = {}
        for place, name in enumerate(raw.names):
            if name in raw.levels:
                own = np.array([*raw.levels[name], None, None], object)
                self._one_hot[place] = own[:, None] == np.array(layout.levels[name], object)
        self._new_levels = dict.fromkeys(self._one_hot, 0)

    def encode(self, inputs: Array, rows: slice) -> Array:
        x = inputs[rows].reshape(-1, len(self._raw.names)).astype(np.float64)
        kept = (
            np.ones(len(x), bool) if self._raw.is_complete is None else self._raw.is_complete[rows]
        )
        x = np.where(np.isnan(x), self._fills, x)
        for place in np.flatnonzero(np.isnan(x[kept]).any(0)).tolist():
            raise InvalidInput(
                f"{self._source}: the column {self._raw.names[place]!r} has a missing cell, but "
                f"the model has no mean for it; {_GIVE}"
            )
        numbers, parts, start = (np.nan_to_num(x) - self._means) / self._stds, [], 0
        for place, one_hot in self._one_hot.items():
            encoded = one_hot[x[:, place].astype(np.intp)]
            self._new_levels[place] += int((~encoded[kept].any(1)).sum())
            parts += [numbers[:, start:place], encoded]
            start = place + 1
        return np.hstack([*parts, numbers[:, start:]])

    def warn_of_new_levels(self) -> None:
        for place, count in self._new_levels.items():
            if count:
                warnings.warn(
                    f"{self._source}: {count} rows have a level of {self._raw.names[place]!r} that "
                    "the model does not know, and are encoded as zeros",
                    stacklevel=1,
                )
