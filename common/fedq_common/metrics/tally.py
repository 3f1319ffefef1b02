"""All of a job's metrics over one holder's split, a batch at a time."""

from collections.abc import Mapping, Sequence

import torch

from fedq_common.errors import InvalidInput
from fedq_common.metrics import BUILT_IN, value_of
from fedq_common.metrics.base import Arrays, Rows, Statistic, Unfit
from fedq_common.metrics.own import SummedMetric, own_metric
from fedq_common.training.losses import Predictions
from fedq_protos.model_spec import MetricSpec
from fedq_protos.tasks import Totals

# Batches are joined up to here, since a merge costs the same for few rows as for many.
_WAITING_VALUES = 2**20


class Tally:
    def __init__(
        self, specs: Sequence[MetricSpec] = (), *, are_probabilities: bool = False
    ) -> None:
        self._are_probabilities = are_probabilities
        self.keys = {each.key for each in specs}
        self._built_in = [each.key for each in specs if not each.function]
        self._statistics = {BUILT_IN[key].statistic: key for key in reversed(self._built_in)}
        self._own = {
            each.key: own_metric(each, are_probabilities=are_probabilities)
            for each in specs
            if each.function
        }
        self._waiting: list[Rows] = []
        self._waiting_values = 0
        self._kept: list[Rows] = []
        self._totals: dict[Statistic, Arrays] = {}
        self._is_finite = True

    @property
    def is_wanted(self) -> bool:
        return bool(self._built_in or self._own)

    def add(self, predictions: Predictions) -> None:
        self._is_finite &= (
            not predictions.scores.isnan().any() and not predictions.scores.isposinf().any()
        )
        if not self._is_finite:
            return
        for metric in self._own.values():
            metric.add(predictions)
        if self._built_in:
            if not predictions.scores.is_floating_point():
                raise InvalidInput("evaluate.metrics needs logits or values, not whole numbers")
            rows = Rows.of(predictions, are_probabilities=self._are_probabilities)
            self._waiting += [rows] * bool(len(rows.labels))
            self._waiting_values += rows.scores.numel()
            if self._waiting_values > _WAITING_VALUES:
                self._count_waiting()

    def _count_waiting(self) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        if any(each.compares_rows for each in self._statistics):
            self._kept += waiting
        self._count(waiting, [each for each in self._statistics if not each.compares_rows])

    def _count(self, parts: list[Rows], statistics: list[Statistic]) -> None:
        if not (parts and statistics):
            return
        if len({each.scores.shape[1] for each in parts}) > 1:
            raise InvalidInput("evaluate.metrics: the number of the model's outputs varies")
        scores, labels, *_ = zip(*parts, strict=True)
        rows = parts[0]._replace(scores=torch.cat(scores), labels=torch.cat(labels))
        for statistic in statistics:
            try:
                found = statistic.of(rows)
            except Unfit as error:
                raise InvalidInput(f"the metric {self._statistics[statistic]} {error}") from None
            before = self._totals.get(statistic)
            self._totals[statistic] = statistic.merge(before, found) if before else found

    def result(self) -> tuple[dict[str, float], dict[str, Totals]]:
        """The values of the user's own metrics, and the statistics of all that merge."""
        if not self._is_finite:
            lost: dict[str, Totals] = {each.name: {"not_finite": []} for each in self._statistics}
            return dict.fromkeys(self._own, torch.nan), lost
        self._count_waiting()
        self._count(self._kept, [each for each in self._statistics if each.compares_rows])
        statistics = {
            statistic.name: {key: values.tolist() for key, values in totals.items()}
            for statistic, totals in self._totals.items()
        }
        for key in self._built_in:
            try:
                value_of(key, [statistics])
            except Unfit as error:
                raise InvalidInput(f"the metric {key} {error}") from None
        summed = {own_statistic(k): totals for k, v in self._own.items() if (totals := v.totals())}
        return {key: metric.value() for key, metric in self._own.items()}, statistics | summed

    def values_from(self, statistics: Mapping[str, Totals]) -> dict[str, float]:
        """Of the user's own metrics, from statistics that several holders have added up."""
        values = {}
        for key, metric in self._own.items():
            if isinstance(metric, SummedMetric) and own_statistic(key) in statistics:
                metric.take(statistics[own_statistic(key)])
                values[key] = metric.value()
        return values


def own_statistic(key: str) -> str:
    return f"own/{key}"
