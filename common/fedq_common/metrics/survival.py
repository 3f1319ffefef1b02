"""Harrell's concordance: how often, of two examples, the one with the higher risk ends first."""

import numpy as np

from fedq_common.metrics.base import Arrays, Rows, Statistic, Unfit
from fedq_common.tensors import slices

_BLOCK = 1024


def _pairs(rows: Rows) -> Arrays:
    """An event is compared with all that outlast it, and with those censored at the same time."""
    if rows.scores.shape[1] != 1 or rows.labels.shape[1:] != (2,):
        raise Unfit("needs one risk for each example, and the labels event and time")
    events, times = rows.labels.double().numpy().T
    if not np.isin(events, (0, 1)).all():
        raise Unfit("needs labels that are the event, 0 or 1, and then the time")
    order = np.lexsort((events, -times))
    risks, events, times = rows.scores[:, 0].double().numpy()[order], events[order], times[order]
    # In this order, an event is compared with every row before the first of its own kind and time.
    is_first = np.r_[True, (np.diff(times) != 0) | (np.diff(events) != 0)]
    reach = np.maximum.accumulate(np.where(is_first, np.arange(len(risks)), 0))[events == 1]
    own, passed, doubled = risks[events == 1], np.empty(0), 0
    for block in slices(len(risks), _BLOCK):
        first, last = np.searchsorted(reach, [block.start, block.stop])
        ours, within = own[first:last], risks[block]
        doubled += sum(np.searchsorted(passed, ours, side).sum() for side in ("left", "right"))
        is_reached = np.arange(len(within)) < reach[first:last, None] - block.start
        doubled += ((np.sign(ours[:, None] - within) + 1) * is_reached).sum()
        within = np.sort(within)
        passed = np.insert(passed, np.searchsorted(passed, within), within)
    return {"concordant": np.array([doubled / 2]), "compared": np.array([reach.sum()])}


PAIRS = Statistic("pairs", _pairs, compares_rows=True)


def c_index(totals: Arrays) -> float:
    return float(totals["concordant"][0] / totals["compared"][0])
