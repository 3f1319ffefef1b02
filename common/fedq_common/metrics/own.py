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
from fedq_protos.model_spec import MetricSpec
from fedq_protos.tasks import Totals

_MAX_STATE_VALUES = 2**16


class FunctionMetric:
    """Keeps a holder's whole split, and is called once."""

    def __init__(
        self, spec: MetricSpec, function: Any, name: str, *, are_probabilities: bool
    ) -> None:
        self._spec, self._function, self._name = spec, function, name
        self._threshold = 0.5 if are_probabilities else 0
        self._parts: list[Predictions] = []

    def add(self, predictions: Predictions) -> None:
        scores, labels, kind = _plain(predictions)
        chooses = self._spec.takes == "predictions" and kind == "classes"
        self._parts.append(Predictions(scores.argmax(1) if chooses else scores, labels, kind))

    def value(self) -> float:
        parts = self._parts
        if len({each.labels.shape[1:] for each in parts}) > 1 or any(map(_has_ignored, parts)):
            parts = [*map(_counted, parts)]
        if len({(each.labels.shape[1:], each.scores.shape[1:]) for each in parts}) > 1:
            raise InvalidInput(f"{self._name} takes a whole split, but its batches differ in shape")
        scores, labels = (torch.cat([each[place] for each in parts]) for place in (0, 1))  # type: ignore[misc]
        if not len(labels):
            return torch.nan
        # Where no built-in loss says what the outputs are, only the whole split's labels can.
        is_yes_or_no = scores.shape == labels.shape and bool(((labels == 0) | (labels == 1)).all())
        if parts[0].kind == "binary" or (parts[0].kind is None and is_yes_or_no):
            labels = labels.long() if is_yes_or_no else labels
            if self._spec.takes == "predictions" and scores.is_floating_point():
                scores = (scores > self._threshold).long()
        returned = self._function(labels.numpy(), scores.numpy(), **self._spec.args)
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
        plain = _plain(predictions)
        scores, labels, kind = _counted(plain) if _has_ignored(plain) else plain
        families = (each.__module__ for each in type(self._metric).__mro__)
        classifies = any(each.startswith("torchmetrics.classification") for each in families)
        is_binary = kind == "binary" or (kind is None and classifies)
        if is_binary and labels.is_floating_point() and labels.equal(labels.round()):
            labels = labels.long()
        if (
            self._spec.takes == "predictions"
            and not self._are_probabilities
            and scores.is_floating_point()
        ):
            # TorchMetrics would take logits for probabilities, in a batch that lies within 0 and 1.
            scores = scores.softmax(1) if kind == "classes" else scores
            scores = scores.sigmoid() if is_binary else scores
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


def _plain(predictions: Predictions) -> Predictions:
    """On the host, and with a single column as a vector."""
    scores, labels = (each.detach().cpu() for each in predictions[:2])
    scores = scores.float() if scores.dtype == torch.bfloat16 else scores
    scores, labels = (each[:, 0] if each.shape[1:] == (1,) else each for each in (scores, labels))
    labels = labels.reshape(scores.shape) if labels.numel() == scores.numel() else labels
    return Predictions(scores, labels, kind_of(predictions))


def _has_ignored(predictions: Predictions) -> bool:
    return predictions.kind in ("classes", "binary") and bool(
        (predictions.labels == IGNORED_LABEL).any()
    )


def _counted(predictions: Predictions) -> Predictions:
    """A row for each example, token or pixel whose label counts."""
    scores, labels, kind = predictions
    if kind not in ("classes", "binary"):
        return predictions
    counts = labels != IGNORED_LABEL
    return Predictions(
        (scores.movedim(1, -1) if scores.ndim > labels.ndim else scores)[counts],
        labels[counts],
        kind,
    )
