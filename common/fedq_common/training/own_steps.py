"""The user's own training step and evaluation step, as objectives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedq_common.data.columns import IGNORED_LABEL, TARGET, rows_in
from fedq_common.data.structure import rebuilt
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors
from fedq_common.training.context import Context
from fedq_common.training.figures import number, numbers_in
from fedq_common.training.losses import Objective, Predictions, class_hits
from fedq_protos.model_spec import CallStyle, OwnCode


class OwnObjective(Objective):
    """Whoever runs it sets its context first."""

    context: Context

    def __init__(self, function: Callable[..., Any], name: str, own: OwnCode) -> None:
        self.rule = self.function = function
        self.name, self.args, self._structure = name, own.args, own.structure

    def batch_from(self, columns: Tensors) -> Any:
        return rebuilt(self._structure, columns)

    def output(self, model: nn.Module, batch: Tensors, style: CallStyle) -> Any:
        return self.function(model, self.batch_from(batch), self.context)


class OwnLoop(OwnObjective):
    """Its function takes all of a round's batches, so nobody asks it for one batch's loss."""


class OwnStep(OwnObjective):
    def loss(self, output: Any, batch: Tensors) -> Tensor:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InvalidInput(
                f"{self.name} must return the batch's mean loss as a tensor of one value, "
                'or a dict that has it under "loss"'
            )
        return loss

    def numbers(self, output: Any) -> Tensors:
        returned = output if isinstance(output, Mapping) else {}
        return numbers_in({k: v for k, v in returned.items() if k != "loss"}, self.name)


class Evaluated(NamedTuple):
    pair: tuple[Tensor, Tensor] | None
    numbers: Tensors


class OwnEvaluation(OwnObjective):
    """Its function returns (outputs, labels), or numbers, or a dict that has both."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        own: OwnCode,
        loss: Objective | None,
        ignore_index: int | None = None,
    ) -> None:
        """`loss` is the job's, if it suits the outputs and labels."""
        super().__init__(function, name, own)
        self._loss, self._ignore_index, self.has_loss = loss, ignore_index, loss is not None

    def move_to(self, device: torch.device) -> None:
        if self._loss:
            self._loss.move_to(device)

    def output(self, model: nn.Module, batch: Tensors, style: CallStyle) -> Evaluated:
        returned = super().output(model, batch, style)
        if isinstance(returned, tuple | list) and len(returned) == 2:
            returned = dict(zip(("outputs", "labels"), returned, strict=True))
        elif not isinstance(returned, Mapping):
            returned = {"loss": number("loss", returned, self.name)}
        numbers = dict(returned)
        if not {"outputs", "labels"} <= numbers.keys():
            return Evaluated(None, numbers_in(numbers, self.name))
        outputs, labels = numbers.pop("outputs"), numbers.pop("labels")
        if not (isinstance(outputs, Tensor) and isinstance(labels, Tensor)):
            raise InvalidInput(f"{self.name} must return its outputs and labels as two tensors")
        labels = labels if labels.is_floating_point() else labels.long()
        if self._ignore_index is not None:
            labels = labels.masked_fill(labels == self._ignore_index, IGNORED_LABEL)
        return Evaluated((outputs, labels), numbers_in(numbers, self.name))

    def loss(self, output: Evaluated, batch: Tensors) -> Tensor:
        assert self._loss
        return self._loss.loss(*self._for_the_loss(output))

    def terms(self, output: Evaluated, batch: Tensors) -> Tensor | int:
        return self._loss.terms(*self._for_the_loss(output)) if self._loss else rows_in(batch)

    def hits(self, output: Evaluated, batch: Tensors) -> Tensor | None:
        if self._loss:
            return self._loss.hits(*self._for_the_loss(output))
        return class_hits(*output.pair) if output.pair else None

    def predictions(self, output: Evaluated, batch: Tensors) -> Predictions:
        if self._loss:
            return self._loss.predictions(*self._for_the_loss(output))
        return Predictions(*self._pair(output))

    def numbers(self, output: Evaluated) -> Tensors:
        return output.numbers

    def _pair(self, output: Evaluated) -> tuple[Tensor, Tensor]:
        if not output.pair:
            raise InvalidInput(f"evaluate.metrics needs {self.name} to return (outputs, labels)")
        return output.pair

    def _for_the_loss(self, output: Evaluated) -> tuple[Tensor, Tensors]:
        outputs, labels = self._pair(output)
        if outputs.numel() == labels.numel() or labels.is_floating_point():
            labels = labels.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs, {TARGET: labels}
