"""What a statistic is, and the rows that it is taken of."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fedq_common.data.arrays import Array
from fedq_common.data.columns import IGNORED_LABEL
from fedq_common.errors import InvalidInput
from fedq_common.training.loss_functions import OutputKind
from fedq_common.training.losses import Predictions

Arrays = dict[str, Array]

# So that the statistics fit in a message.
MAX_COLUMNS = 2**16


class Unfit(Exception):
    """Says what a metric needs, to follow its name."""


class Rows(NamedTuple):
    """Predictions on the host, with a row for each example, token or pixel that counts."""

    # A column for each class or output.
    scores: Tensor
    # One class for each row, or else columns.
    labels: Tensor
    kind: OutputKind | None
    are_probabilities: bool

    @property
    def logits(self) -> Tensor:
        if not self.are_probabilities:
            return self.scores
        yes, no = (
            each.clamp(min=1e-300).log()
            for each in (self.scores.double(), 1 - self.scores.double())
        )
        return yes if self.kind == "classes" else yes - no

    @classmethod
    def of(cls, predictions: Predictions, *, are_probabilities: bool) -> "Rows":
        scores, labels = predictions.scores.detach().cpu(), predictions.labels.detach().cpu()
        kind = kind_of(predictions)
        if kind == "classes":
            scores, labels = _channels_as_columns(scores), labels.reshape(-1)
            counts = (labels >= 0) & (labels < scores.shape[1])
        else:
            if scores.numel() == labels.numel():
                scores, labels = _as_columns(scores), _as_columns(labels.reshape(scores.shape))
            scores, labels = scores.reshape(len(scores), -1), labels.reshape(len(labels), -1)
            counts = (labels != IGNORED_LABEL).all(1) | (kind != "binary")
        if len(scores) != len(labels):
            raise InvalidInput("evaluate.metrics: the outputs and the labels differ in their rows")
        if not counts.all():
            scores, labels = scores[counts], labels[counts]
        return cls(scores, labels, kind, are_probabilities)


def kind_of(predictions: Predictions) -> OutputKind | None:
    """None for outputs with a label each, which may be logits or values."""
    scores, labels, kind = predictions
    has_classes = scores.ndim > 1 and scores.shape[1] > 1 and not labels.is_floating_point()
    return kind or ("classes" if has_classes and scores[:, 0].numel() == labels.numel() else None)


def _channels_as_columns(values: Tensor) -> Tensor:
    return values.movedim(1, -1).reshape(-1, values.shape[1])


def _as_columns(values: Tensor) -> Tensor:
    """Three axes are taken for images without a channel."""
    return values.reshape(-1, 1) if values.ndim in (1, 3) else _channels_as_columns(values)


def added(one: Arrays, other: Arrays) -> Arrays:
    require_alike(one, other)
    return {key: values + other[key] for key, values in one.items()}


def require_alike(one: Arrays, other: Arrays) -> None:
    if {k: v.shape for k, v in one.items()} != {k: v.shape for k, v in other.items()}:
        raise InvalidInput("evaluate.metrics: the number of the model's outputs varies")


def require_at_most(most: int, rows: Rows) -> None:
    if rows.scores.shape[1] > most:
        raise Unfit(f"takes at most {most:,} classes or outputs, not {rows.scores.shape[1]:,}")


def yes_or_no(rows: Rows) -> Tensor:
    """The labels of a classifier with independent outputs."""
    is_alike = rows.kind != "values" and rows.scores.shape == rows.labels.shape
    if not is_alike or (
        rows.kind is None and not torch.isin(rows.labels, torch.tensor([0, 1])).all()
    ):
        raise Unfit("is for a classifier, with labels that are classes")
    return rows.labels > 0.5


class Statistic(NamedTuple):
    name: str
    # Its arrays have one axis.
    of: Callable[[Rows], Arrays]
    merge: Callable[[Arrays, Arrays], Arrays] = added
    # Then `of` gets all of a holder's rows at once.
    compares_rows: bool = False
    # To arrays that merge by addition and whose lengths do not depend on the rows, and back.
    # Their sums come back as exact fractions.
    as_sums: Callable[[Arrays], Arrays] = dict
    from_sums: Callable[[Arrays], Arrays] = dict
