"""Losses, each with the accuracy that goes with it."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from fedq_common import code
from fedq_common.errors import InvalidInput
from fedq_common.tensors import dtype_named
from fedq_protos.names import Code
from fedq_protos.tasks import Casting

IGNORED_LABEL = -100


class Objective(NamedTuple):
    # (output, targets) to the batch's mean loss
    loss: Callable[[Tensor, Tensor], Tensor]
    # (output, targets) to 1, 0 or NaN (ignored) per prediction; None where accuracy means nothing
    hits: Callable[[Tensor, Tensor], Tensor | None]


def _shaped_like(output: Tensor, targets: Tensor) -> Tensor:
    """Pair (N, 1) with (N,) element by element, where torch would broadcast to (N, N)."""
    if output.squeeze().shape != targets.squeeze().shape:
        raise InvalidInput(
            f"the model's output has shape {tuple(output.shape[1:])} for each example, "
            f"but its target has {tuple(targets.shape[1:])}"
        )
    return targets.reshape(output.shape)


def _class_hits(output: Tensor, targets: Tensor) -> Tensor:
    labels = targets.argmax(1) if targets.is_floating_point() else targets
    return (output.argmax(1) == labels).float().masked_fill(labels == IGNORED_LABEL, math.nan)


def _hits_if_classes(output: Tensor, targets: Tensor) -> Tensor | None:
    classifies = isinstance(output, Tensor) and output.ndim == 2 and output.shape[1] > 1
    labelled = targets.ndim == 1 and not targets.is_floating_point()
    return _class_hits(output, targets) if classifies and labelled else None


_BUILT_IN = {
    "cross_entropy": Objective(functional.cross_entropy, _class_hits),
    "nll": Objective(functional.nll_loss, _class_hits),
    "bce": Objective(
        lambda out, y: functional.binary_cross_entropy_with_logits(out, _shaped_like(out, y)),
        lambda out, y: ((out > 0) == (_shaped_like(out, y) > 0.5)).float(),
    ),
    "l2": Objective(
        lambda out, y: functional.mse_loss(out, _shaped_like(out, y)), lambda out, y: None
    ),
}


def objective(loss: Code | str) -> Objective:
    if isinstance(loss, str):
        return _BUILT_IN[loss]
    function = code.load(loss)
    return Objective(function() if isinstance(function, type) else function, _hits_if_classes)


def cast(x: Tensor, y: Tensor, casting: Casting) -> tuple[Tensor, Tensor]:
    x, y = x.to(dtype_named(casting.x_dtype)), y.to(dtype_named(casting.y_dtype))
    return (x if casting.divide_by == 1 else x / casting.divide_by), y
