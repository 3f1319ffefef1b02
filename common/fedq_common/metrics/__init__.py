"""Metrics whose statistics merge, so that a pooled figure is that of all holders' rows joined."""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from fedq_common.metrics import classes, ranking, regression, survival
from fedq_common.metrics.base import Arrays, Statistic
from fedq_protos.tasks import Totals


class BuiltInMetric(NamedTuple):
    statistic: Statistic
    # NaN where it is not defined.
    compute: Callable[[Arrays], float | list[list[int]]]


BUILT_IN = {
    "accuracy": BuiltInMetric(classes.HITS, classes.accuracy),
    "balanced_accuracy": BuiltInMetric(classes.COUNTS, classes.balanced_accuracy),
    "precision": BuiltInMetric(classes.COUNTS, classes.precision),
    "recall": BuiltInMetric(classes.COUNTS, classes.recall),
    "f1": BuiltInMetric(classes.COUNTS, classes.f1),
    "dice": BuiltInMetric(classes.COUNTS, classes.f1),
    "iou": BuiltInMetric(classes.COUNTS, classes.iou),
    "confusion": BuiltInMetric(classes.CONFUSION, classes.confusion),
    "perplexity": BuiltInMetric(classes.SURPRISE, classes.perplexity),
    "auc": BuiltInMetric(ranking.HISTOGRAMS, ranking.auc),
    "average_precision": BuiltInMetric(ranking.HISTOGRAMS, ranking.average_precision),
    "mae": BuiltInMetric(regression.ERRORS, regression.mae),
    "rmse": BuiltInMetric(regression.ERRORS, regression.rmse),
    "r2": BuiltInMetric(regression.ERRORS, regression.r2),
    "c_index": BuiltInMetric(survival.PAIRS, survival.c_index),
}


def value_of(name: str, holders: Iterable[Mapping[str, Totals]]) -> JsonValue:
    """Over these holders' statistics. None where the metric is not defined for their rows."""
    statistic, compute = BUILT_IN[name]
    parts = [
        {key: np.array(values) for key, values in each[statistic.name].items()}
        for each in holders
        if statistic.name in each
    ]
    if not parts or any("not_finite" in each for each in parts):
        return None
    with np.errstate(all="ignore"):
        value = compute(reduce(statistic.merge, parts))
    if isinstance(value, list):
        return [[*row] for row in value]
    return float(value) if np.isfinite(value) else None
