"""Finding out, before any training, whether the model, the data and the loss go together."""

import math
import warnings

import torch
from torch import Tensor, nn

from fedq_common.errors import InvalidInput, one_line, users_line
from fedq_common.models import materialise
from fedq_common.objectives import IGNORED_LABEL, Objective, cast
from fedq_common.tensors import dtype_name
from fedq_protos.names import Code
from fedq_protos.tasks import Casting

_CLASS_LOSSES = ("cross_entropy", "nll")


def user_error(what: str, error: Exception) -> InvalidInput:
    """One message, with the innermost line of the user's own code that led to the error."""
    place = users_line(error)
    return InvalidInput(f"{what}: {one_line(error)}" + (f" ({place})" if place else ""))


def float_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def telling_rows(x: Tensor) -> list[int]:
    """A few rows to try the model on, among them those with the extreme values, such as tokens."""
    values = x.numpy()
    extremes = (int(index) // x[0].numel() for index in (values.argmin(), values.argmax()))
    return [0, len(x) - 1, *extremes]


def as_labels(y: Tensor, loss: Code | str, source: str) -> Tensor:
    """Class indices as int64 without a trailing axis of one, however they were saved."""
    if loss not in _CLASS_LOSSES:
        return y
    y = y.squeeze(1) if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim == 2 and len(y) and _are_probabilities(y):
        if (y == y.long()).all():  # One-hot.
            return y.long().argmax(1)
        if loss == "cross_entropy":
            return y.float()
    if (fractional := y != y.long()).any():
        raise InvalidInput(
            f"{source}: {loss} needs whole-number class labels, but y holds "
            f'{y[fractional][0].item():g}; for regression use loss = "l2"'
        )
    return y.long()


def _are_probabilities(y: Tensor) -> bool:
    return bool((y >= 0).all() and ((y.double().sum(1) - 1).abs() < 1e-3).all())


@torch.no_grad()
def choose_casting(
    model: nn.Module, x: Tensor, y: Tensor, loss: Code | str, divide_by: float, source: str
) -> tuple[Casting, Tensor]:
    """How to feed these few examples to the model, and its output for them."""
    floats = dtype_name(float_dtype(model))
    y_dtype = floats if y.is_floating_point() or loss in ("bce", "l2") else "int64"
    # Whole numbers are tokens to a model that looks them up, and otherwise plain features.
    x_dtypes = [floats]
    if not x.is_floating_point() and divide_by == 1:
        looks_up = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
        x_dtypes.insert(0 if looks_up else 1, "int64")
    errors = []
    for x_dtype in x_dtypes:
        casting = Casting(x_dtype=x_dtype, y_dtype=y_dtype, divide_by=divide_by)
        inputs, _ = cast(x, y, casting)
        try:
            materialise(model, inputs.clone)
            return casting, model.eval()(inputs.clone())
        except Exception as error:
            errors.append(error)
    raise user_error(
        f"the model does not fit {source}, whose examples have shape {tuple(x.shape[1:])}",
        errors[0],
    )


def check_labels(y: Tensor, output: object, loss: Code | str, source: str) -> None:
    if isinstance(loss, Code) or not len(y):
        return
    if not isinstance(output, Tensor):
        raise InvalidInput(f"the model returns a {type(output).__name__}; {loss} needs a tensor")
    if loss == "bce" and (y.min() < 0 or y.max() > 1):
        raise InvalidInput(
            f"{source}: bce needs labels from 0 to 1, but y runs from {y.min():g} to {y.max():g}"
        )
    if loss not in _CLASS_LOSSES:
        return
    classes = output.shape[1] if output.ndim > 1 else 1
    if classes == 1:
        raise InvalidInput(
            f'the model has one output, but {loss} needs one for each class; use loss = "bce" '
            'for two classes or "l2" for regression'
        )
    if output.ndim > 2 and output.shape[1:-1] == y.shape[1:] != output.shape[2:]:
        raise InvalidInput(
            f"the model's output has shape {tuple(output.shape[1:])} for each example, but {loss} "
            "needs the classes first; return output.transpose(1, -1)"
        )
    labels = y[y != IGNORED_LABEL]
    if not y.is_floating_point() and len(strays := labels[(labels < 0) | (labels >= classes)]):
        raise InvalidInput(
            f"{source}: label {strays[0]} is out of range: the model has {classes} outputs, "
            f"so labels must run from 0 to {classes - 1}"
        )
    if loss == "nll" and output.float().logsumexp(1).abs().max() > 0.05:
        raise InvalidInput(
            "nll needs log-probabilities, and cannot converge on the raw scores that this model "
            'returns; use loss = "cross_entropy", or end the model with log_softmax'
        )


@torch.no_grad()
def check_loss(objective: Objective, output: Tensor, y: Tensor, source: str) -> bool:
    """Whether this model and loss have an accuracy."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")  # Torch would broadcast.
            loss, hits = objective.loss(output, y), objective.hits(output, y)
    except InvalidInput as error:
        raise InvalidInput(f"the model does not fit {source}: {error}") from error
    except Exception as error:
        raise user_error(f"the loss does not fit the model's output and {source}", error) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InvalidInput("the loss must return a tensor of one value, the mean over the batch")
    return hits is not None


def reshape(x: Tensor, shape: list[int] | None, source: str) -> Tensor:
    if shape is None:
        return x
    if len(x) and math.prod(shape) != x[0].numel():
        raise InvalidInput(
            f"{source}: examples of shape {tuple(x.shape[1:])} cannot become {shape}"
        )
    return x.reshape(len(x), *shape)
