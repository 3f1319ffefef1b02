"""Holders' statistics as users get them, from `fedq stats --json` and `describe()`."""

from collections.abc import Mapping
from typing import Any

from fedq_common.data.column_names import ColumnNames
from fedq_common.data.preparation import respelled
from fedq_common.data.statistics import merged
from fedq_protos.statistics import ColumnStatistics, Statistics


def spelled_alike(holders: Mapping[str, Statistics]) -> dict[str, Statistics]:
    first = ColumnNames(next((its.columns for its in holders.values() if its.columns), []))
    return {name: respelled(its, first) for name, its in holders.items()}


def description_of(holders: Mapping[str, Statistics]) -> dict[str, Any]:
    holders = spelled_alike(holders)
    by_holder = {name: _holder(its) for name, its in holders.items()}
    return {"pooled": _holder(merged([*holders.values()])), "holders": by_holder}


def _holder(its: Statistics) -> dict[str, Any]:
    parts = {"columns": its.columns, "labels": its.labels}
    return {"rows": its.rows, **({"withheld": True} if its.is_withheld else {})} | {
        key: {name: _column(each, its) for name, each in columns.items()}
        for key, columns in parts.items()
    }


def _column(column: ColumnStatistics, holder: Statistics) -> dict[str, Any]:
    moments, histogram = column.moments, column.histogram
    figures: dict[str, Any] = {
        "mean": moments and moments.mean,
        "std": moments and moments.std,
        "missing": holder.missing_share(column),
    }
    if column.counts is not None:
        figures["counts"] = dict(sorted(column.counts.items()))
    if histogram:
        starts = [each * histogram.width for each in histogram.bins]
        figures["histogram"] = {
            "width": histogram.width,
            "starts": starts,
            "counts": histogram.counts,
        }
    return figures
