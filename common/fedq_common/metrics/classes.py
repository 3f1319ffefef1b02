"""Metrics of the classes that a model chooses. They follow scikit-learn's definitions."""

import math

import numpy as np
from torch.nn import functional

from fedq_common.data.arrays import Array
from fedq_common.metrics.base import (
    MAX_COLUMNS,
    Arrays,
    Rows,
    Statistic,
    Unfit,
    require_at_most,
    yes_or_no,
)

_MAX_CONFUSED_CLASSES = 256


def _chosen(rows: Rows) -> tuple[Array, Array, int]:
    """The actual and the predicted class of each row, and the number of classes."""
    if rows.kind == "classes":
        return rows.labels.numpy(), rows.scores.argmax(1).numpy(), rows.scores.shape[1]
    if yes_or_no(rows).shape[1] > 1:
        raise Unfit("needs one class for each example")
    return yes_or_no(rows)[:, 0].long().numpy(), (rows.logits[:, 0] > 0).long().numpy(), 2


def _counts(rows: Rows) -> Arrays:
    require_at_most(MAX_COLUMNS, rows)
    if rows.kind != "classes" and rows.scores.shape[1] > 1:
        yes, said = yes_or_no(rows).numpy(), (rows.logits > 0).numpy()
        return {"yes": yes.sum(0), "predicted": said.sum(0), "right": (yes & said).sum(0)}
    actual, predicted, classes = _chosen(rows)
    found = {"actual": actual, "predicted": predicted, "right": actual[actual == predicted]}
    return {key: np.bincount(each, minlength=classes) for key, each in found.items()}


def _matrix(rows: Rows) -> Arrays:
    require_at_most(_MAX_CONFUSED_CLASSES, rows)
    actual, predicted, classes = _chosen(rows)
    return {"cells": np.bincount(actual * classes + predicted, minlength=classes**2)}


def _hits(rows: Rows) -> Arrays:
    if rows.kind == "classes":
        right = rows.scores.argmax(1) == rows.labels
    else:
        right = yes_or_no(rows) == (rows.logits > 0)
    return {"right": np.array([int(right.sum())]), "labels": np.array([right.numel()])}


def _surprise(rows: Rows) -> Arrays:
    if rows.kind != "classes":
        raise Unfit("is for a model with a score for each token or class")
    losses = functional.cross_entropy(rows.logits.float(), rows.labels, reduction="none")
    return {"sum": np.array([losses.double().sum().item()]), "tokens": np.array([len(losses)])}


COUNTS = Statistic("counts", _counts)
HITS = Statistic("hits", _hits)
CONFUSION = Statistic("confusion", _matrix)
SURPRISE = Statistic("surprise", _surprise)


def _actual(totals: Arrays) -> Array:
    return totals["actual"] if "actual" in totals else totals["yes"]


def _averaged(totals: Arrays, parts: Array, wholes: Array) -> float:
    """For class 1 of two, or else the mean over the classes that occur. 0/0 counts as 0."""
    shares = parts / np.maximum(wholes, 1)
    if "yes" in totals:
        return float(shares.mean())
    occurs = totals["actual"] + totals["predicted"] > 0
    return float(shares[1] if len(shares) == 2 else shares[occurs].sum() / occurs.sum())


def precision(totals: Arrays) -> float:
    return _averaged(totals, totals["right"], totals["predicted"])


def recall(totals: Arrays) -> float:
    return _averaged(totals, totals["right"], _actual(totals))


def f1(totals: Arrays) -> float:
    return _averaged(totals, 2 * totals["right"], _actual(totals) + totals["predicted"])


def iou(totals: Arrays) -> float:
    union = _actual(totals) + totals["predicted"] - totals["right"]
    return _averaged(totals, totals["right"], union)


def accuracy(totals: Arrays) -> float:
    return float(totals["right"][0] / totals["labels"][0])


def balanced_accuracy(totals: Arrays) -> float:
    if "actual" not in totals:
        raise Unfit("needs one class for each example")
    occurs = totals["actual"] > 0
    return float((totals["right"][occurs] / totals["actual"][occurs]).sum() / occurs.sum())


def confusion(totals: Arrays) -> list[list[int]]:
    """A row for each actual class."""
    matrix: list[list[int]] = totals["cells"].reshape(math.isqrt(len(totals["cells"])), -1).tolist()
    return matrix


def perplexity(totals: Arrays) -> float:
    return float(np.exp(totals["sum"][0] / totals["tokens"][0]))
