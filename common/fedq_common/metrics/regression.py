"""Errors of predicted values. With several outputs, each metric is the mean of theirs."""

from fractions import Fraction

import numpy as np

from fedq_common.metrics.base import Arrays, Rows, Statistic, Unfit, added, require_at_most

_MAX_OUTPUTS = 2**14


def _errors(rows: Rows) -> Arrays:
    if rows.kind in ("classes", "binary") or rows.scores.shape != rows.labels.shape:
        raise Unfit("is for a model that predicts values, with a label for each")
    require_at_most(_MAX_OUTPUTS, rows)
    labels = rows.labels.double().numpy()
    errors = rows.scores.double().numpy() - labels
    return {
        "rows": np.array([len(labels)]),
        "absolute": np.abs(errors).sum(0),
        "squared": np.square(errors).sum(0),
        "labels": labels.sum(0),
        # About their own mean, since plain squares would lose a small spread of large values.
        "spread": np.square(labels - labels.mean(0)).sum(0),
    }


def _merged(one: Arrays, other: Arrays) -> Arrays:
    """Chan, Golub and LeVeque's update."""
    total = added(one, other)
    gap = one["labels"] / one["rows"] - other["labels"] / other["rows"]
    between = np.square(gap) * one["rows"] * other["rows"] / total["rows"]
    return total | {"spread": total["spread"] + between}


def _about_zero(totals: Arrays) -> Arrays:
    labels, spread = (np.vectorize(Fraction, [object])(totals[k]) for k in ("labels", "spread"))
    return totals | {"spread": spread + labels**2 / int(totals["rows"][0])}


def _about_the_mean(sums: Arrays) -> Arrays:
    return sums | {"spread": sums["spread"] - sums["labels"] ** 2 / sums["rows"]}


ERRORS = Statistic("errors", _errors, _merged, as_sums=_about_zero, from_sums=_about_the_mean)


def mae(totals: Arrays) -> float:
    return float((totals["absolute"] / totals["rows"]).mean())


def rmse(totals: Arrays) -> float:
    return float(np.sqrt(totals["squared"] / totals["rows"]).mean())


def r2(totals: Arrays) -> float:
    """As in scikit-learn, an output whose labels are all alike counts as 1 if exact, or else 0."""
    if totals["rows"][0] < 2:
        return np.nan
    is_exact = totals["squared"] == 0
    return float(
        np.where(totals["spread"] > 0, 1 - totals["squared"] / totals["spread"], is_exact).mean()
    )
