"""Losses, each with the accuracy that goes with it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from fedq_common import code
from fedq_common.data.columns import TARGET, WEIGHT
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_protos.names import Code

IGNORED_LABEL = -100

Pair = tuple[Tensor, Tensor]


def _as_they_are(output: Tensor, targets: Tensor) -> Pair:
    return output, targets


def _element_by_element(output: Tensor, targets: Tensor) -> Pair:
    """Pair (N, 1) with (N,), where torch would broadcast to (N, N)."""
    if output.squeeze().shape != targets.squeeze().shape:
        raise InvalidInput(
            f"the model's output has shape {tuple(output.shape[1:])} for each example, "
            f"but its target has {tuple(targets.shape[1:])}"
        )
    return output, targets.reshape(output.shape)


def _each_with_the_next(output: Tensor, tokens: Tensor) -> Pair:
    if output.shape[:-1] != tokens.shape or output.ndim != 3:
        raise InvalidInput(
            "next_token needs scores of shape (length, vocabulary) and y of shape (length,) for "
            f"each example, not {tuple(output.shape[1:])} and {tuple(tokens.shape[1:])}"
        )
    following = functional.pad(tokens[:, 1:], (0, 1), value=IGNORED_LABEL)
    return output.flatten(0, 1), following.flatten()


def _class_hits(output: Tensor, targets: Tensor) -> Tensor:
    labels = targets.argmax(1) if targets.is_floating_point() else targets
    return (output.argmax(1) == labels).float().masked_fill(labels == IGNORED_LABEL, math.nan)


class _BuiltIn(NamedTuple):
    pair: Callable[[Tensor, Tensor], Pair]
    function: Callable[..., Tensor]
    hits: Callable[[Tensor, Tensor], Tensor | None]


_BUILT_IN = {
    "cross_entropy": _BuiltIn(_as_they_are, functional.cross_entropy, _class_hits),
    "nll": _BuiltIn(_as_they_are, functional.nll_loss, _class_hits),
    "next_token": _BuiltIn(_each_with_the_next, functional.cross_entropy, _class_hits),
    "bce": _BuiltIn(
        _element_by_element,
        functional.binary_cross_entropy_with_logits,
        lambda output, targets: ((output > 0) == (targets > 0.5)).float(),
    ),
    "l2": _BuiltIn(_element_by_element, functional.mse_loss, lambda output, targets: None),
}


def scores_in(output: Any, entry: str | int | None) -> Tensor:
    """The tensor to score: the chosen entry, or else `logits`, the only one or a tuple's first."""
    if isinstance(output, Tensor) and entry is None:
        return output
    entries: Mapping[Any, Any] = output if isinstance(output, Mapping) else {}
    if isinstance(output, tuple | list):
        entries = dict(enumerate(output))
    tensors = [key for key, value in entries.items() if isinstance(value, Tensor)]
    if entry is None:
        entry = tensors[0] if len(tensors) == 1 else 0 if 0 in tensors else "logits"
    if entry not in tensors:
        raise InvalidInput(
            f"the model returns a {type(output).__name__} with no tensor under {entry!r}"
            + (f"; set model.output to one of {', '.join(map(repr, tensors))}" if tensors else "")
        )
    scores: Tensor = entries[entry]
    return scores


@dataclass(frozen=True)
class Objective:
    rule: _BuiltIn | Callable[..., Tensor]
    entry: str | int | None = None

    def loss(self, output: Any, batch: Tensors) -> Tensor:
        """The mean over the batch, of each example's loss times its weight if it has one."""
        if not isinstance(self.rule, _BuiltIn):
            chosen = output if self.entry is None else scores_in(output, self.entry)
            return self.rule(chosen, *(batch[name] for name in (TARGET, WEIGHT) if name in batch))
        pair = self._pair(self.rule, output, batch)
        weights, labels = batch.get(WEIGHT), pair[1]
        if weights is None and labels.is_floating_point():
            return self.rule.function(*pair)
        if weights is None:
            total = self.rule.function(*pair, reduction="sum")
        else:
            losses = self.rule.function(*pair, reduction="none").reshape(len(weights), -1)
            total = (losses * weights.reshape(-1, 1)).sum()
            if labels.is_floating_point():
                return total / losses.numel()
        return total / _labelled(labels).clamp(min=1)  # Torch's mean over no label is NaN.

    def terms(self, output: Any, batch: Tensors) -> Tensor | int:
        """How much this batch's loss counts in the mean over several batches."""
        if isinstance(self.rule, _BuiltIn) and not batch[TARGET].is_floating_point():
            return _labelled(self._pair(self.rule, output, batch)[1])
        return len(batch[TARGET])

    def hits(self, output: Any, batch: Tensors) -> Tensor | None:
        """1, 0 or NaN (ignored) for each prediction. None where accuracy means nothing."""
        targets = batch[TARGET]
        if isinstance(self.rule, _BuiltIn):
            return self.rule.hits(*self._pair(self.rule, output, batch))
        try:
            scores = scores_in(output, self.entry)
        except InvalidInput:  # The user's own loss takes any output.
            return None
        classifies = scores.ndim == 2 and scores.shape[1] > 1
        labelled = targets.ndim == 1 and not targets.is_floating_point()
        if not (classifies and labelled):
            return None
        # The loss has taken a label that is no class, so it ignores those.
        is_class = (targets >= 0) & (targets < scores.shape[1])
        return _class_hits(scores, targets.where(is_class, IGNORED_LABEL))

    def _pair(self, rule: _BuiltIn, output: Any, batch: Tensors) -> Pair:
        targets = batch[TARGET]
        return rule.pair(with_batch_axis(scores_in(output, self.entry), len(targets)), targets)


def with_batch_axis(scores: Tensor, rows: int) -> Tensor:
    """A model that ends in squeeze() drops the axis of a batch of one."""
    return scores[None] if rows == 1 and scores.shape[:1] != (1,) else scores


def _labelled(labels: Tensor) -> Tensor:
    return (labels != IGNORED_LABEL).sum()


def objective(loss: Code | str, entry: str | int | None = None) -> Objective:
    if isinstance(loss, str):
        return Objective(_BUILT_IN[loss], entry)
    function = code.load(loss)
    return Objective(function() if isinstance(function, type) else function, entry)
