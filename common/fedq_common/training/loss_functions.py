"""The built-in losses, each with how it pairs outputs and labels."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedq_common.data.columns import IGNORED_LABEL
from fedq_common.errors import InvalidInput

Pair = tuple[Tensor, Tensor]
# What an output stands for: a score for each class along axis 1, logits of yes or no, or values.
OutputKind = Literal["classes", "binary", "values"]

_DICE_SMOOTHING = 1e-5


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
    return _token_by_token(output, functional.pad(tokens[:, 1:], (0, 1), value=IGNORED_LABEL))


def _token_by_token(output: Tensor, labels: Tensor) -> Pair:
    return output.flatten(0, 1), labels.flatten()


def _pixel_by_pixel(output: Tensor, masks: Tensor) -> Pair:
    if masks.is_floating_point():
        return _element_by_element(output, masks)
    if output.shape[2:] != masks.shape[1:]:
        raise InvalidInput(
            f"the model's output has shape {tuple(output.shape[1:])} for each example, "
            f"but its mask has {tuple(masks.shape[1:])}"
        )
    return output, masks


def _risk_with_survival(output: Tensor, survival: Tensor) -> Pair:
    if output.numel() != len(survival):
        raise InvalidInput(f"cox needs one risk for each example, not {tuple(output.shape[1:])}")
    return output.reshape(-1), survival


def _dice(output: Tensor, masks: Tensor, reduction: str = "mean") -> Tensor:
    """1 - 2|P∩G| / (|P| + |G|) on probabilities, as a mean over examples and channels."""
    counts = masks != IGNORED_LABEL
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    if masks.is_floating_point():
        predicted, actual = output.sigmoid(), masks
        if output.ndim < 4 and output.shape[1:2] != (1,):
            predicted, actual, counts = predicted[:, None], actual[:, None], counts[:, None]
    else:
        classes = torch.arange(output.shape[1], device=output.device)
        actual = masks[:, None] == classes.view(-1, *[1] * (masks.ndim - 1))
        predicted, counts = output.softmax(1), counts[:, None]
    predicted, actual = (
        (each * counts).reshape(*each.shape[:2], -1) for each in (predicted, actual)
    )
    overlap, sizes = (predicted * actual).sum(2), predicted.sum(2) + actual.sum(2)
    losses = (1 - (2 * overlap + _DICE_SMOOTHING) / (sizes + _DICE_SMOOTHING)).mean(1)
    return losses.mean() if reduction == "mean" else losses


def _cox(risks: Tensor, survival: Tensor, reduction: str = "mean") -> Tensor:
    """The negative partial log-likelihood within the batch, with Breslow's rule for ties."""
    events, times = survival.unbind(1)
    at_risk = times[None, :] >= times[:, None]
    totals = risks[None, :].masked_fill(~at_risk, -torch.inf).logsumexp(1)
    losses = (
        (totals - risks)
        * events.to(risks.dtype)
        * len(risks)
        / events.sum().clamp(min=1).to(risks.dtype)
    )
    return losses.mean() if reduction == "mean" else losses


class BuiltIn(NamedTuple):
    pair: Callable[[Tensor, Tensor], Pair]
    function: Callable[..., Tensor]
    # None where the labels' type says.
    kind: OutputKind | None

    @property
    def is_by_label(self) -> bool:
        """Whether it is a mean over the class labels that count, and not over the examples."""
        return self.kind == "classes"


BUILT_IN = {
    "cross_entropy": BuiltIn(_as_they_are, functional.cross_entropy, "classes"),
    "nll": BuiltIn(_as_they_are, functional.nll_loss, "classes"),
    "next_token": BuiltIn(_each_with_the_next, functional.cross_entropy, "classes"),
    "bce": BuiltIn(_element_by_element, functional.binary_cross_entropy_with_logits, "binary"),
    "l2": BuiltIn(_element_by_element, functional.mse_loss, "values"),
    "l1": BuiltIn(_element_by_element, functional.l1_loss, "values"),
    "dice": BuiltIn(_pixel_by_pixel, _dice, None),
    "cox": BuiltIn(_risk_with_survival, _cox, "values"),
    # Only as what a model's own loss is like.
    "token_classes": BuiltIn(_token_by_token, functional.cross_entropy, "classes"),
}
