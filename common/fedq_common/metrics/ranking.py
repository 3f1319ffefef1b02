"""The areas under the ROC and precision-recall curves, from histograms of log-odds.

A bin is the leading bits of a float. So bins are as fine among saturated probabilities as
elsewhere, and histograms of any two resolutions merge exactly at the coarser.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fedq_common.data.arrays import Array
from fedq_common.metrics.base import Arrays, Rows, Statistic, require_at_most, yes_or_no

_MAX_CLASSES = 256
# Bins that are not empty, for one class and for all together.
_MAX_BINS, _MAX_BINS_IN_ALL = 2**14, 2**17
_FEWEST_DROPPED_BITS = 4
_SCORE_BITS = 32


def _log_odds(rows: Rows) -> tuple[Tensor, Tensor]:
    """Of each class against the rest, and whether the row is of that class."""
    scores = rows.logits.double()
    if rows.kind != "classes":
        return scores, yes_or_no(rows)
    # The log of the sum of all exponentials but one, from those before it and those after.
    nothing = torch.full_like(scores[:, :1], -torch.inf)
    before = torch.cat([nothing, scores.logcumsumexp(1)[:, :-1]], 1)
    after = torch.cat([scores.flip(1).logcumsumexp(1).flip(1)[:, 1:], nothing], 1)
    odds = scores - torch.logaddexp(before, after)
    is_of_class = rows.labels[:, None] == torch.arange(scores.shape[1])
    return (odds[:, 1:], is_of_class[:, 1:]) if scores.shape[1] == 2 else (odds, is_of_class)


def _histograms(rows: Rows) -> Arrays:
    require_at_most(_MAX_CLASSES, rows)
    odds, is_positive = _log_odds(rows)
    bits = (odds.float() + 0).numpy().view(np.uint32).astype(np.int64)  # Adding 0 makes -0 into 0.
    in_order = np.where(bits >> 31, 2**_SCORE_BITS - 1 - bits, bits + 2**31)
    keys = (np.arange(odds.shape[1]) << _SCORE_BITS) + in_order
    positives = is_positive.numpy().ravel()
    return _binned(keys.ravel(), positives, ~positives, _FEWEST_DROPPED_BITS, odds.shape[1])


def _binned(keys: Array, positives: Array, negatives: Array, dropped: int, classes: int) -> Arrays:
    """As finely as there is room for."""
    most, order = min(_MAX_BINS * classes, _MAX_BINS_IN_ALL), np.argsort(keys)
    keys = keys[order]
    while len(starts := np.flatnonzero(np.diff(keys >> dropped, prepend=-1))) > most:
        dropped += 1
    counts = {"positives": positives, "negatives": negatives}
    return {
        "bins": keys[starts] >> dropped << dropped,
        "resolution": np.array([dropped, classes]),
    } | {k: np.add.reduceat(v[order].astype(np.int64), starts) for k, v in counts.items()}


def _merged(one: Arrays, other: Arrays) -> Arrays:
    joined = (np.concatenate([one[k], other[k]]) for k in ("bins", "positives", "negatives"))
    dropped, classes = np.maximum(one["resolution"], other["resolution"]).tolist()
    keys, positives, negatives = joined
    return _binned(keys, positives, negatives, dropped, classes)


def _fixed_bins(classes: int) -> tuple[Array, int]:
    """Log-odds from 2^-10 to 2^6 either way, in steps of under 1% for up to 8 classes."""
    dropped = 16 + ((classes - 1) // 8).bit_length()
    least, most = np.array([2.0**-10, 2.0**6], np.float32).view(np.uint32).tolist()
    sizes = np.arange(least, most, 2**dropped)
    own = np.r_[0, 2**31 - sizes[::-1], 2**31, 2**31 + sizes]
    return ((np.arange(classes)[:, None] << _SCORE_BITS) + own).ravel(), dropped


def _in_fixed_bins(totals: Arrays) -> Arrays:
    bins, _ = _fixed_bins(classes := int(totals["resolution"][1]))
    places = np.searchsorted(bins, totals["bins"], "right") - 1
    counts = {k: np.bincount(places, totals[k], len(bins)) for k in ("positives", "negatives")}
    return counts | {"classes": np.array([classes, 1])}


def _from_fixed_bins(sums: Arrays) -> Arrays:
    bins, dropped = _fixed_bins(classes := int(sums["classes"][0] / sums["classes"][1]))
    positives, negatives = (sums[key].astype(np.int64) for key in ("positives", "negatives"))
    used = positives + negatives > 0
    return _binned(bins[used], positives[used], negatives[used], dropped, classes)


HISTOGRAMS = Statistic(
    "histograms", _histograms, _merged, as_sums=_in_fixed_bins, from_sums=_from_fixed_bins
)


def _by_class(totals: Arrays) -> Iterator[tuple[Array, Array]]:
    """The positives and the negatives in each bin, from the highest score down."""
    starts = np.flatnonzero(np.diff(totals["bins"] >> _SCORE_BITS)) + 1
    parts = (np.split(totals[key].astype(np.float64), starts) for key in ("positives", "negatives"))
    for positives, negatives in zip(*parts, strict=True):
        yield positives[::-1], negatives[::-1]


def _mean(areas: list[float]) -> float:
    return sum(areas) / len(areas) if areas else np.nan


def auc(totals: Arrays) -> float:
    """Over the classes that have both kinds of row."""
    return _mean(
        [
            (no * (yes.cumsum() - yes / 2)).sum() / (yes.sum() * no.sum())
            for yes, no in _by_class(totals)
            if yes.any() and no.any()
        ]
    )


def average_precision(totals: Arrays) -> float:
    return _mean(
        [
            (yes * yes.cumsum() / (yes + no).cumsum()).sum() / yes.sum()
            for yes, no in _by_class(totals)
            if yes.any()
        ]
    )
