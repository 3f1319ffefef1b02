"""From a model and a batch to a loss, and to what can be scored."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedq_common import code
from fedq_common.data.columns import IGNORED_LABEL, TARGET, WEIGHT, Call, call_for, rows_in
from fedq_common.errors import InvalidInput
from fedq_common.models import converted
from fedq_common.tensors import Tensors
from fedq_common.training.loss_functions import BUILT_IN, BuiltIn, OutputKind, Pair
from fedq_protos.model_spec import CallStyle, LossOptions
from fedq_protos.names import Code

_NO_OPTIONS = LossOptions()


class Predictions(NamedTuple):
    scores: Tensor
    labels: Tensor
    # None if only the shapes and types can tell.
    kind: OutputKind | None = None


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


def with_batch_axis(scores: Tensor, rows: int) -> Tensor:
    """A model that ends in squeeze() drops the axis of a batch of one."""
    return scores[None] if rows == 1 and scores.shape[:1] != (1,) else scores


class Objective:
    """As it is here, it calls the model and has nothing to say of the output."""

    # The user's function or module, if there is one.
    rule: object = None
    entry: str | int | None = None
    has_loss = True
    # Whether the loss follows from the model's output alone, with no call of its own.
    is_plain = False

    def held(self) -> dict[str, object]:
        """All that it may read or change in a step, by the name that messages give it."""
        return {"loss": self.rule}

    def move_to(self, device: torch.device) -> None:
        if isinstance(self.rule, nn.Module):  # It may hold class weights.
            converted(self.rule, device)

    def call(self, batch: Tensors, style: CallStyle) -> Call:
        return call_for(batch, style)

    def output(self, model: nn.Module, batch: Tensors, style: CallStyle) -> Any:
        args, kwargs = self.call(batch, style)
        return model(*args, **kwargs)

    def loss(self, output: Any, batch: Tensors) -> Tensor:
        """The mean over the batch, of each example's loss times its weight if it has one."""
        raise NotImplementedError

    def quick_loss(self, output: Any, batch: Tensors) -> Tensor:
        """The same bits, by a way that may depend on the batch's values."""
        return self.loss(output, batch)

    def terms(self, output: Any, batch: Tensors) -> Tensor | int:
        """How much this batch's loss counts in the mean over several batches."""
        return rows_in(batch)

    def hits(self, output: Any, batch: Tensors) -> Tensor | None:
        """1, 0 or NaN (ignored) for each prediction. None where accuracy means nothing."""
        return None

    def predictions(self, output: Any, batch: Tensors) -> Predictions:
        return Predictions(self._scores(output, batch), batch[TARGET])

    def numbers(self, output: Any) -> Tensors:
        """Further figures for the history, each a mean over the batch."""
        return {}

    def begin_pass(self, model: nn.Module) -> None:
        """Before a client's first batch, or the first that is scored."""

    def end_pass(self, model: nn.Module) -> Tensors:
        """Figures for all the batches since `begin_pass`."""
        return {}

    def _scores(self, output: Any, batch: Tensors) -> Tensor:
        return with_batch_axis(scores_in(output, self.entry), rows_in(batch))


class BuiltInLoss(Objective):
    is_plain = True

    def __init__(self, built_in: BuiltIn, entry: str | int | None, options: LossOptions) -> None:
        self._built_in, self.entry = built_in, entry
        self._smoothing = {"label_smoothing": s} if (s := options.label_smoothing) else {}
        given = {"weight": options.weight, "pos_weight": options.pos_weight}
        self._weights = {key: torch.tensor(each) for key, each in given.items() if each}

    def held(self) -> dict[str, object]:
        return {"loss": self._weights}

    def move_to(self, device: torch.device) -> None:
        self._weights.update({key: each.to(device) for key, each in self._weights.items()})

    def loss(self, output: Any, batch: Tensors) -> Tensor:
        scores, labels = self._pair(output, batch)
        options = self._smoothing | {key: self._fitted(key, scores) for key in self._weights}
        function, weights = self._built_in.function, batch.get(WEIGHT)
        is_by_label = self._built_in.is_by_label and not labels.is_floating_point()
        if weights is None and not is_by_label:
            return function(scores, labels, **options)
        if weights is None:
            total = function(scores, labels, reduction="sum", **options)
        else:
            losses = function(scores, labels, reduction="none", **options).reshape(len(weights), -1)
            total = (losses * weights.reshape(-1, 1)).sum()
            if not is_by_label:
                return total / losses.numel()
        counted = self._counted(labels)
        return total / counted.where(counted > 0, 1)  # Torch's mean over no label is NaN.

    def quick_loss(self, output: Any, batch: Tensors) -> Tensor:
        if not (self._smoothing or self._weights or WEIGHT in batch):
            scores, labels = self._pair(output, batch)
            if scores.ndim == 2 and scores.dtype == torch.float32:
                mean = self._built_in.function(scores, labels)
                if not math.isnan(mean.item()):
                    return mean
        return self.loss(output, batch)

    def terms(self, output: Any, batch: Tensors) -> Tensor | int:
        if self._built_in.is_by_label and not batch[TARGET].is_floating_point():
            return self._counted(self._pair(output, batch)[1])
        return batch[TARGET][:, 0].sum() if self._built_in is BUILT_IN["cox"] else rows_in(batch)

    def hits(self, output: Any, batch: Tensors) -> Tensor | None:
        scores, labels, kind = self.predictions(output, batch)
        if kind == "values":
            return None
        right = scores.argmax(1) == labels if kind == "classes" else (scores > 0) == (labels > 0.5)
        return right.float().masked_fill(labels == IGNORED_LABEL, math.nan)

    def predictions(self, output: Any, batch: Tensors) -> Predictions:
        scores, labels = self._pair(output, batch)
        kind = self._built_in.kind or ("binary" if labels.is_floating_point() else "classes")
        is_soft = kind == "classes" and labels.is_floating_point()
        return Predictions(scores, labels.argmax(1) if is_soft else labels, kind)

    def _pair(self, output: Any, batch: Tensors) -> Pair:
        return self._built_in.pair(self._scores(output, batch), batch[TARGET])

    def _fitted(self, key: str, scores: Tensor) -> Tensor:
        weights, outputs = self._weights[key], scores.shape[1] if scores.ndim > 1 else 1
        if len(weights) != outputs and (key, len(weights)) != ("pos_weight", 1):
            raise InvalidInput(
                f"train.loss.{key} has {len(weights)} numbers, but the model has {outputs} outputs"
            )
        if not torch.is_autocast_enabled(scores.device.type):
            weights = weights.to(scores.dtype)
        return weights if key == "weight" else weights.view(-1, *[1] * (scores.ndim - 2))

    def _counted(self, labels: Tensor) -> Tensor:
        counts = labels != IGNORED_LABEL
        if (weights := self._weights.get("weight")) is None:
            return counts.sum()
        return (weights[labels.clamp(min=0)] * counts).sum()


class OwnLoss(Objective):
    is_plain = True

    def __init__(self, function: Callable[..., Tensor], entry: str | int | None) -> None:
        self.rule = self._function = function
        self.entry = entry

    def loss(self, output: Any, batch: Tensors) -> Tensor:
        chosen = output if self.entry is None else scores_in(output, self.entry)
        return self._function(chosen, *(batch[name] for name in (TARGET, WEIGHT) if name in batch))

    def hits(self, output: Any, batch: Tensors) -> Tensor | None:
        try:
            return class_hits(scores_in(output, self.entry), batch[TARGET])
        except InvalidInput:  # The user's own loss takes any output.
            return None


def class_hits(scores: Tensor, labels: Tensor) -> Tensor | None:
    """If these look like a classifier's. A label that is no class is one that does not count."""
    if scores.ndim != 2 or scores.shape[1] < 2 or labels.ndim != 1 or labels.is_floating_point():
        return None
    is_class = (labels >= 0) & (labels < scores.shape[1])
    return (scores.argmax(1) == labels).float().masked_fill(~is_class, math.nan)


class ModelsLoss(Objective):
    """The model takes `labels=`, and returns its loss."""

    def __init__(self, entry: str | int | None, like: str | None) -> None:
        self.entry = entry
        self._like = BuiltInLoss(BUILT_IN[like], entry, _NO_OPTIONS) if like else None

    def call(self, batch: Tensors, style: CallStyle) -> Call:
        args, kwargs = call_for(batch, style)
        return Call(args, kwargs | ({"labels": batch[TARGET]} if TARGET in batch else {}))

    def loss(self, output: Any, batch: Tensors) -> Tensor:
        if WEIGHT in batch:
            raise InvalidInput('with loss = "model", nothing would apply the examples\' weights')
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if not isinstance(loss, Tensor):
            raise InvalidInput(
                'loss = "model" needs a model that takes `labels` and returns a `loss`, '
                f"but this returns a {type(output).__name__} without one"
            )
        terms = self.terms(output, batch)
        # Its mean over no label is NaN, although its gradients are zero.
        return loss.where(terms > 0, 0) if isinstance(terms, Tensor) else loss

    def terms(self, output: Any, batch: Tensors) -> Tensor | int:
        return self._like.terms(output, batch) if self._like else rows_in(batch)

    def hits(self, output: Any, batch: Tensors) -> Tensor | None:
        return self._like.hits(output, batch) if self._like else None

    def predictions(self, output: Any, batch: Tensors) -> Predictions:
        if self._like:
            return self._like.predictions(output, batch)
        if self._scores(output, batch).ndim == 3:
            raise InvalidInput(
                "the model's loss is none that fedq knows, so it cannot tell which token each "
                "output is for; pair them in [evaluate] step"
            )
        return super().predictions(output, batch)

    def _scores(self, output: Any, batch: Tensors) -> Tensor:
        return scores_in(output, "logits" if self.entry is None else self.entry)


def objective(
    loss: Code | str, entry: str | int | None = None, options: LossOptions = _NO_OPTIONS
) -> Objective:
    if loss == "model":
        return ModelsLoss(entry, options.like)
    if isinstance(loss, str):
        return BuiltInLoss(BUILT_IN[loss], entry, options)
    function = code.load(loss)
    return OwnLoss(function() if isinstance(function, type) else function, entry)
