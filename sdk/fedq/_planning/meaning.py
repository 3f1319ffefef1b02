"""Whether outputs, loss and labels fit by what they stand for, and not only by their sizes."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedq._models.borrowing import borrowed
from fedq._models.trials import run, stretched, stretches_of, with_rows
from fedq_common.data.casting import CLASS_AXES
from fedq_common.data.columns import TARGET, Call
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_common.training.losses import Objective, scores_in
from fedq_protos.names import Code

ScoreKind = Literal["raw", "probabilities", "log-probabilities"]

# By how autograd's nodes begin. These leave probabilities what they are.
_REARRANGING = (
    *("Alias", "Cat", "Clamp", "Clone", "Expand", "Max", "Mean", "Permute", "Reshape", "Select"),
    *("Slice", "Squeeze", "Stack", "TBack", "ToCopy", "Transpose", "Unsafe", "Unsqueeze", "View"),
    "Upsample",
)
_TRIED_CLASSES = 8
_FOR_LANGUAGE = ', or use loss = "next_token" for a language model'


def _fits(kind: ScoreKind | None, loss: str) -> bool:
    if loss == "nll":
        return kind == "log-probabilities"
    return kind != "probabilities" or loss not in ("bce", "dice", "cross_entropy", "next_token")


def require_fit(kind: ScoreKind | None, loss: str) -> None:
    if _fits(kind, loss):
        return
    if loss == "nll":
        found = "probabilities" if kind == "probabilities" else "raw scores"
        raise InvalidInput(
            f"nll needs log-probabilities, and cannot converge on the {found} that this model "
            'returns; use loss = "cross_entropy", or end the model with log_softmax'
        )
    if loss in ("bce", "dice"):
        raise InvalidInput(
            f"{loss} takes logits and applies the sigmoid itself, but this model returns "
            "probabilities; remove its last sigmoid or softmax"
        )
    warnings.warn(
        f"{loss} takes logits and applies the softmax itself, but this model returns "
        "probabilities, so it will learn slowly; remove its last softmax or sigmoid",
        stacklevel=2,
    )


class _Squashed(TorchFunctionMode):
    """Notes all that a sigmoid or a softmax gives."""

    def __init__(self) -> None:
        self.values: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").rstrip("_") in ("sigmoid", "softmax"):
            self.values.append(result.detach().flatten().float())
        return result


def kind_of_scores(scores: Tensor, again: Callable[[], Tensor]) -> ScoreKind:
    """`again` computes them anew, to see which function has made them."""
    if not scores.is_floating_point():
        return "raw"
    if scores.ndim > 1 and scores.float().logsumexp(1).abs().max() <= 0.05:
        return "log-probabilities"
    if ((scores < 0) | (scores > 1)).any():
        return "raw"
    with torch.enable_grad(), _Squashed() as squashed:  # A new model's logits may lie there too.
        scores = again()
    node: Any = scores.grad_fn
    if node is None and squashed.values:  # They were detached, or made without gradients.
        return (
            "probabilities"
            if torch.isin(scores.float(), torch.cat(squashed.values)).all()
            else "raw"
        )
    while node and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    return "probabilities" if node and node.name().startswith(("Sigmoid", "Softmax")) else "raw"


def misplaced_classes(scores: Tensor, loss: str) -> InvalidInput:
    place, other = ("last", "") if loss == "next_token" else ("first", _FOR_LANGUAGE)
    return InvalidInput(
        f"the model's output has shape {tuple(scores.shape[1:])} for each example, but {loss} "
        f"needs the classes {place}; return output.transpose(1, -1){other}"
    )


@dataclass(frozen=True)
class Meaning:
    """Varies one thing at a time about a batch that the model and the loss have taken."""

    model: nn.Module
    example: Call
    objective: Objective
    output: Any
    batch: Tensors

    @property
    def _scores(self) -> Tensor:
        return scores_in(self.output, self.objective.entry)

    def check(self, loss: Code | str) -> ScoreKind:
        kind = self._kind(self._scores)
        if loss == "model":
            return kind
        if isinstance(loss, Code):
            self._require_no_broadcast(loss)
            return kind
        if not self._has_a_row_for_each_example():
            raise InvalidInput(
                f"the model's output has shape {tuple(self._scores.shape)}, and its first axis "
                "does not run over the examples; put that axis first, as batch_first=True does"
            )
        if loss in CLASS_AXES and self._classes_follow_the_input(CLASS_AXES[loss]):
            raise misplaced_classes(self._scores, loss)
        if _fits(kind, loss) or not _fits(self._kind_in_training(kind), loss):
            require_fit(kind, loss)
        else:
            found = "raw scores" if kind == "raw" else kind
            warnings.warn(
                f"the model's output suits {loss} in train mode, but in eval mode it returns "
                f"{found}, so its test and validation scores will be wrong; return the same in "
                "both modes",
                stacklevel=2,
            )
        return kind

    def has_accuracy(self, loss: Code | str) -> bool:
        if self.objective.hits(self.output, self.batch) is None:
            return False
        return isinstance(loss, str) or (self._has_a_row_for_each_example() and self._classifies())

    def _shape_on(self, call: Call) -> torch.Size | None:
        with suppress(Exception):  # A model may take one size only.
            return scores_in(run(self.model, call), self.objective.entry).shape
        return None

    def _has_a_row_for_each_example(self) -> bool:
        rows = len(self.batch[TARGET]) - 1
        return self._shape_on(with_rows(self.example, rows)) in (
            None,
            (rows, *self._scores.shape[1:]),
        )

    def _classes_follow_the_input(self, axis: int) -> bool:
        """As they seem to where a sequence happens to be as long as there are classes."""
        sizes = self._scores.shape[1:]
        if sizes.count(sizes[axis]) == 1:
            return False
        calls = (stretched(self.example, each) for each in stretches_of(self.model, self.example))
        return any(shape and shape[1:][axis] != sizes[axis] for shape in map(self._shape_on, calls))

    def _kind_in_training(self, otherwise: ScoreKind) -> ScoreKind:
        with suppress(Exception), borrowed(self.model):
            output = run(self.model.train(), self.example)
            return self._kind(scores_in(output, self.objective.entry))
        return otherwise

    def _kind(self, scores: Tensor) -> ScoreKind:
        return kind_of_scores(
            scores, lambda: scores_in(run(self.model, self.example), self.objective.entry)
        )

    def _loss_on(self, scores: Tensor, labels: Tensor) -> float:
        """With these in place of the real ones. NaN if the loss does not take them."""
        real = self._scores
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            output = tree_map_only(Tensor, lambda t: scores if t is real else t, self.output)
            return float(self.objective.loss(output, self.batch | {TARGET: labels}))
        return torch.nan

    def _classifies(self) -> bool:
        """Whether the loss falls when the highest score moves to the label's own place."""
        scores, labels = self._scores, self.batch[TARGET]
        classes, gains = scores.shape[1], []
        # Probabilities, since a loss for logits or for log-probabilities takes those too.
        peaks = (4 * torch.eye(min(classes, _TRIED_CLASSES), classes)).softmax(1).to(scores)
        # Two classes at once, since a rare one's weight may outweigh the label of a common one.
        turns = torch.arange(len(labels)) % 2
        for label in range(len(peaks)):
            given, other = ((label - each) % len(peaks) for each in (turns, 1 - turns))
            right, wrong = (
                self._loss_on(peaks[places], given.to(labels).view(labels.shape))
                for places in (given, other)
            )
            gains.append((wrong - right) / (abs(wrong) + abs(right) + 1e-12))
        known = torch.tensor(gains)[~torch.tensor(gains).isnan()]
        return not len(known) or bool((known > 1e-6).any() and (known > -1e-6).all())

    def _require_no_broadcast(self, loss: Code) -> None:
        """(N, 1) against (N,) pairs every output with every label, in whatever order."""
        scores, labels = self._scores, self.batch[TARGET]
        rows = len(labels)
        if {scores.shape, labels.shape} != {(rows,), (rows, 1)}:
            return
        scores = torch.linspace(0.1, 0.9, rows).to(scores).view(scores.shape)
        ordered = (torch.arange(rows) >= rows // 2).to(labels)

        def heeds_order(shape: torch.Size) -> bool | None:
            first, second = (
                self._loss_on(scores, y.view(shape)) for y in (ordered, ordered.flip(0))
            )
            return (
                None
                if math.isnan(first - second)
                else not math.isclose(first, second, rel_tol=1e-3)
            )

        if heeds_order(labels.shape) is False and heeds_order(scores.shape):
            raise InvalidInput(
                f"{loss.name} compares each output with every label of the batch, since it gets "
                f"shapes {tuple(scores.shape)} and {tuple(labels.shape)}, which torch broadcasts; "
                "reshape one to the other in the loss"
            )
