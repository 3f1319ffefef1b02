"""The user's metrics, which only workers run: functions as in scikit-learn, or TorchMetrics."""

import sys
from typing import Any

import torch
from torch import Tensor

from fedq_common import code
from fedq_common.data.columns import IGNORED_LABEL
from fedq_common.errors import InvalidInput
from fedq_common.metrics.base import kind_of
from fedq_common.training.figures import number
from fedq_common.training.losses import Predictions
from fedq_protos.tasks import MetricSpec, Totals

_MAX_STATE_VALUES = 2**16


class FunctionMetric:
    """Keeps a holder's whole split, and is called once."""

    def __init__(
        self, spec: MetricSpec, function: Any, name: str, *, are_probabilities: bool
    ) -> None:
        self._spec, self._function, self._name = spec, function, name
        self._threshold = 0.5 if are_probabilities else 0
        self._parts: list[tuple[Tensor, Tensor]] = []

    def add(self, predictions: Predictions) -> None:
        scores, labels = _plain(predictions)
        kind = kind_of(predictions)
        is_binary = kind == "binary" or (kind is None and not labels.is_floating_point())
        if self._spec.takes == "predictions" and kind == "classes":
            scores = scores.argmax(1)
        elif self._spec.takes == "predictions" and is_binary and scores.is_floating_point():
            scores = (scores > self._threshold).long()
        self._parts.append((labels, scores))

    def value(self) -> float:
        if len({(labels.shape[1:], scores.shape[1:]) for labels, scores in self._parts}) > 1:
            raise InvalidInput(f"{self._name} takes a whole split, but its batches differ in shape")
        labels, scores = (torch.cat(each).numpy() for each in zip(*self._parts, strict=True))
        returned = self._function(labels, scores, **self._spec.args)
        return float(number(self._spec.key, returned, self._name))

    def totals(self) -> Totals | None:
        return None


class SummedMetric:
    """A torchmetrics.Metric whose states all sum, so that those of several holders add up."""

    def __init__(
        self, spec: MetricSpec, metric: Any, name: str, *, are_probabilities: bool
    ) -> None:
        from torchmetrics.utilities.data import dim_zero_sum

        self._spec, self._metric, self._name = spec, metric.cpu(), name
        self._are_probabilities = are_probabilities
        for state, reduction in metric._reductions.items():
            if reduction is not dim_zero_sum or not isinstance(getattr(metric, state), Tensor):
                raise InvalidInput(
                    f"{name} cannot be merged across holders: its state {state!r} is not summed; "
                    "give it as a function, or bin it with `thresholds` if it has that argument"
                )
        if not metric._reductions:
            raise InvalidInput(f"{name} has no states of its own to merge; give it as a function")

    def add(self, predictions: Predictions) -> None:
        scores, labels = _plain(predictions)
        if self._spec.takes == "predictions" and not self._are_probabilities:
            # TorchMetrics would take logits for probabilities, in a batch that lies within 0 and 1.
            kind = kind_of(predictions)
            is_binary = kind == "binary" or (kind is None and not labels.is_floating_point())
            scores = (
                scores.softmax(1)
                if kind == "classes"
                else scores.sigmoid()
                if is_binary
                else scores
            )
        if len(labels):
            self._metric.update(scores, labels)

    def value(self) -> float:
        return float(number(self._spec.key, self._metric.compute(), self._name))

    def totals(self) -> Totals:
        totals = {name: each.flatten().tolist() for name, each in self._metric.metric_state.items()}
        if sum(map(len, totals.values())) > _MAX_STATE_VALUES:
            raise InvalidInput(f"{self._name} has more than {_MAX_STATE_VALUES:,} values of state")
        return totals

    def take(self, totals: Totals) -> None:
        for name, like in self._metric.metric_state.items():
            is_whole = all(isinstance(each, int) for each in totals[name])
            dtype = like.dtype if is_whole or like.is_floating_point() else None
            values = torch.tensor(totals[name], dtype=dtype)
            setattr(
                self._metric,
                name,
                values.view(like.shape) if like.numel() == len(values) else values,
            )
        self._metric._update_count = 1


def own_metric(
    spec: MetricSpec, *, are_probabilities: bool = False
) -> FunctionMetric | SummedMetric:
    assert spec.function
    found: Any = code.load(spec.function)
    library, name = sys.modules.get("torchmetrics"), f"the metric {spec.function.name}"
    if library and isinstance(found, type) and issubclass(found, library.Metric):
        return SummedMetric(spec, found(**spec.args), name, are_probabilities=are_probabilities)
    if not (library and isinstance(found, library.Metric)):
        return FunctionMetric(spec, found, name, are_probabilities=are_probabilities)
    if spec.args:
        raise InvalidInput(f"{name} is already made, so it takes no `args`")
    (fresh := found.clone()).reset()
    return SummedMetric(spec, fresh, name, are_probabilities=are_probabilities)


def _plain(predictions: Predictions) -> tuple[Tensor, Tensor]:
    """On the host, without rows that do not count, and with a single column as a vector."""
    scores, labels = (
        each[:, 0] if each.shape[1:] == (1,) else each
        for each in (predictions.scores.detach().cpu(), predictions.labels.detach().cpu())
    )
    scores = scores.float() if scores.dtype == torch.bfloat16 else scores
    if predictions.kind == "binary" and labels.equal(labels.round()):
        labels = labels.long()
    if labels.ndim != 1 or labels.is_floating_point():
        return scores, labels
    return scores[labels != IGNORED_LABEL], labels[labels != IGNORED_LABEL]
