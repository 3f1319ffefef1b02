"""Losses, scores and statistics as sums of exact numbers, and back."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from fedq_common.data.labels import tidy
from fedq_common.metrics import BUILT_IN
from fedq_common.secure.encoding import Figures
from fedq_common.tensors import under
from fedq_protos.reports import ClientOutcome, EvaluateOutcome
from fedq_protos.statistics import ColumnStatistics, Moments, Statistics
from fedq_protos.tasks import Totals

_STATISTICS = {each.statistic.name: each.statistic for each in BUILT_IN.values()}
_NOT_FINITE = "not_finite"


def exact(values: Iterable[float | Fraction]) -> list[Fraction]:
    return [Fraction(each) for each in values]


def _for_a_mean(value: float, weight: int, deviation: float = 0) -> list[Fraction]:
    is_finite = math.isfinite(value)
    weighted = weight * Fraction(value) if is_finite else 0
    return exact([weighted, weight, (weight * Fraction(deviation)) ** 2, not is_finite])


def _mean_and_deviation(sums: list[Fraction] | None) -> tuple[float, float]:
    weighted, weight, variance, not_finite = sums or exact([0] * 4)
    if not_finite or not weight:
        return math.nan, 0
    return float(weighted / weight), math.sqrt(abs(variance / weight**2))


def _of_numbers(numbers: Mapping[str, float], weight: int) -> Figures:
    """A number is a mean over those for whom it is defined. A loss is never passed over."""
    return {
        f"number/{key}": _for_a_mean(value, weight)
        for key, value in numbers.items()
        if key == "loss" or not math.isnan(value)
    }


def _numbers_in(figures: Figures) -> dict[str, float]:
    return {key: _mean_and_deviation(sums)[0] for key, sums in under("number", figures).items()}


def of_training(done: ClientOutcome) -> Figures:
    loss = exact([done.loss_sum, Fraction(done.loss_deviation) ** 2])
    return {"loss": loss} | _of_numbers(done.numbers, done.examples)


def with_pooled_training(done: ClientOutcome, figures: Figures, examples: int) -> ClientOutcome:
    """Each client is given its share of the pooled figures, so that they add up as usual."""
    (loss, variance), share = figures["loss"], Fraction(done.examples, examples)
    pooled = {
        "loss_sum": float(loss * share),
        "loss_deviation": math.sqrt(abs(variance * share)),
        "numbers": _numbers_in(figures),
    }
    return done.model_copy(update=pooled)


def of_scores(scored: EvaluateOutcome, examples: int) -> Figures:
    figures = _of_numbers(scored.numbers, examples)
    if scored.has_loss:
        figures["loss"] = _for_a_mean(scored.loss, examples, scored.loss_deviation)
    if scored.accuracy is not None:
        figures["accuracy"] = _for_a_mean(scored.accuracy, examples, scored.accuracy_deviation)
    for name, totals in scored.statistics.items():
        arrays = {key: np.array(values) for key, values in totals.items()}
        is_finite = _NOT_FINITE not in totals and all(np.isfinite(v).all() for v in arrays.values())
        figures[f"{_NOT_FINITE}/{name}"] = exact([not is_finite])
        for key, values in _STATISTICS[name].as_sums(arrays).items() if is_finite else ():
            figures[f"statistic/{name}/{key}"] = exact(values.tolist())
    return figures


def pooled_scores(figures: Figures, examples: int) -> EvaluateOutcome:
    statistics: dict[str, Totals] = {}
    for name, statistic in _STATISTICS.items():
        if any(figures.get(f"{_NOT_FINITE}/{name}", ())):
            statistics[name] = {_NOT_FINITE: []}
        elif sums := under(f"statistic/{name}", figures):
            arrays = statistic.from_sums({key: np.array(each) for key, each in sums.items()})
            statistics[name] = {k: [*map(_plain, each.tolist())] for k, each in arrays.items()}
    loss, loss_deviation = _mean_and_deviation(figures.get("loss"))
    accuracy, accuracy_deviation = _mean_and_deviation(figures.get("accuracy"))
    return EvaluateOutcome(
        loss=loss,
        loss_deviation=loss_deviation,
        has_loss="loss" in figures,
        accuracy=accuracy if "accuracy" in figures else None,
        accuracy_deviation=accuracy_deviation,
        numbers=_numbers_in(figures),
        statistics=statistics,
        examples=examples,
    )


def _plain(value: Fraction | int) -> int | float:
    return int(value) if value.denominator == 1 and -(2**53) < value < 2**53 else float(value)


def of_statistics(statistics: Statistics, levels: Mapping[str, list[str]]) -> Figures:
    """Only the `levels` that a column lists are counted, so that no name comes from a record."""
    figures, listed = (
        {"rows_read": exact([statistics.rows_read])},
        {_folded(k): v for k, v in levels.items()},
    )
    for part in ("columns", "labels"):
        for name, its in getattr(statistics, part).items():
            key = f"{part}/{_folded(name)}"
            # What a site lacks is left out. As zeros, it would lay bare the few that have it.
            figures[f"column/{key}"] = exact([1])
            if its.missing is not None:
                figures[f"missing/{key}"] = exact([its.missing])
            if its.counts is None and its.moments:
                figures[f"moments/{key}"] = _power_sums(its.moments)
            for level in listed.get(_folded(name), ()) if its.counts is not None else ():
                figures[f"count/{key}\n{level}"] = exact([its.counts.get(level, 0)])
    return figures


def _folded(column: str) -> str:
    return tidy(column).casefold().replace("\n", " ")


def _power_sums(moments: Moments) -> list[Fraction]:
    """Exact, so that large values lose nothing of a small spread."""
    count, mean = moments.count, Fraction(moments.mean) + Fraction(moments.remainder)
    return exact([count, count * mean, Fraction(moments.squares) + count * mean**2])


def pooled_statistics(figures: Figures, rows: int, spellings: Iterable[str]) -> Statistics:
    counts: dict[str, dict[str, int]] = {}
    spelled = {_folded(name): name for name in spellings}
    for name, (count,) in under("count", figures).items():
        key, _, level = name.partition("\n")
        counts.setdefault(key, {}).update({level: int(count)} if count else {})

    def columns(part: str) -> dict[str, ColumnStatistics]:
        found, missing = under(f"column/{part}", figures), under(f"missing/{part}", figures)
        return {
            spelled.get(name, name): ColumnStatistics(
                missing=int(missing[name][0]) if name in missing else None,
                moments=_moments(figures.get(f"moments/{part}/{name}")),
                counts=counts.get(f"{part}/{name}"),
            )
            for name in dict.fromkeys([*spelled, *found])
            if name in found
        }

    (rows_read,) = figures["rows_read"]
    return Statistics(
        rows=rows, rows_read=int(rows_read), columns=columns("columns"), labels=columns("labels")
    )


def _moments(sums: list[Fraction] | None) -> Moments | None:
    count, total, squares = sums or exact([0, 0, 0])
    if count <= 0:
        return None
    mean = total / count
    return Moments(
        count=int(count),
        mean=float(mean),
        remainder=float(mean - Fraction(float(mean))),
        squares=max(0, float(squares - count * mean**2)),
    )
