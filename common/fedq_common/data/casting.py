"""From stored columns to what the model and the loss take, refusing labels that cannot be right.

It runs on the host, where division rounds the same way whatever the device, and where a label out
of range is an error with a name rather than a dead GPU context.
"""

import torch
from torch import Tensor

from fedq_common.data.columns import (
    IGNORED_LABEL,
    TARGET,
    TOKEN_MASK,
    TOKENS,
    WEIGHT,
    input_columns,
)
from fedq_common.data.labels import noted
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors, dtype_named
from fedq_protos.data import Normalisation
from fedq_protos.model_spec import InputSpec, OwnCode
from fedq_protos.names import Code

# The axis of one example's output that runs over the classes.
CLASS_AXES = {"cross_entropy": 0, "nll": 0, "next_token": -1}


def cast(stored: Tensors, casting: InputSpec, loss: Code | str) -> Tensors:
    columns = cast_inputs(stored, casting)
    if (labels := labels_in(stored)) is not None:
        columns[TARGET] = cast_targets(labels, casting, loss)
    if WEIGHT in stored:
        columns[WEIGHT] = _weights(stored[WEIGHT]).to(dtype_named(casting.floats))
    return columns


def labels_in(stored: Tensors) -> Tensor | None:
    """None if there are none. Several, which no loss of fedq's takes, are an error."""
    if further := stored.keys() - {*input_columns(stored), TARGET, WEIGHT}:
        raise InvalidInput(
            f"its items have several targets ({', '.join(sorted(further))}); "
            "the built-in loop takes one, so give your own train.step"
        )
    return stored.get(TARGET)


def cast_for_own_code(stored: Tensors, casting: InputSpec, own: OwnCode) -> Tensors:
    if stored.keys() != own.dtypes.keys():
        raise InvalidInput(
            f"its items have {', '.join(sorted(stored))}, "
            f"but others have {', '.join(sorted(own.dtypes))}"
        )
    columns = {name: stored[name].to(dtype_named(dtype)) for name, dtype in own.dtypes.items()}
    for name in (name for name, column in columns.items() if not column.is_floating_point()):
        _require_whole(stored[name], f"other items have whole numbers as {name}, but these hold")
    return columns | _scaled({name: columns[name] for name in input_columns(columns)}, casting)


def _weights(w: Tensor) -> Tensor:
    if w.numel() != len(w) or (w < 0).any():
        raise InvalidInput(
            "the third part of an item is its weight, which must be one number and not negative"
        )
    return w.reshape(len(w))


def cast_inputs(stored: Tensors, casting: InputSpec) -> Tensors:
    if (found := input_columns(stored)) != input_columns(casting.inputs):
        raise InvalidInput(
            f"its inputs are {', '.join(found)}, but others' are {', '.join(casting.inputs)}"
        )
    inputs = {name: stored[name].to(dtype_named(dtype)) for name, dtype in casting.inputs.items()}
    for name, value in inputs.items():
        if not value.is_floating_point():
            _require_whole(stored[name], f"the model takes whole numbers, but {name} holds")
    return _scaled(inputs, casting)


def _scaled(inputs: Tensors, casting: InputSpec) -> Tensors:
    for name in (name for name, value in inputs.items() if value.is_floating_point()):
        if casting.divide_by != 1:
            inputs[name] = inputs[name] / casting.divide_by
        if casting.normalisation:
            inputs[name] = _normalised(inputs[name], casting.normalisation)
    if casting.padding_token is not None and {TOKENS, TOKEN_MASK} <= inputs.keys():
        inputs[TOKENS] = inputs[TOKENS].masked_fill(inputs[TOKEN_MASK] == 0, casting.padding_token)
    return inputs


def _normalised(x: Tensor, by: Normalisation) -> Tensor:
    channels = x.shape[1] if x.ndim > 1 else 1
    if len(by.mean) not in (1, channels):
        raise InvalidInput(f"`mean` has {len(by.mean)} numbers, but there are {channels} channels")
    shape = (-1, *[1] * (x.ndim - 2))
    mean, std = (torch.tensor(each, dtype=x.dtype).view(shape) for each in (by.mean, by.std))
    return (x - mean) / std


def cast_targets(y: Tensor, casting: InputSpec, loss: Code | str) -> Tensor:
    floats = dtype_named(casting.floats)
    if casting.ignore_index is not None:
        y = y if y.is_floating_point() else y.long()
        y = y.masked_fill(y == casting.ignore_index, IGNORED_LABEL)
    if isinstance(loss, Code) or loss == "model":
        return y.to(floats) if y.is_floating_point() else y.long()
    if loss == "cox" and (y.shape[1:] != (2,) or ((y[:, 0] != 0) & (y[:, 0] != 1)).any()):
        raise InvalidInput(
            "cox needs two labels for each example: its event, 0 or 1, then its time"
        )
    if loss == "cox":  # In float32, close times such as dates could become ties.
        return y.double()
    if loss == "dice":
        return _masks(y, casting)
    if loss == "bce" and ((y < 0) | (y > 1)).any():
        complaint = InvalidInput("bce needs labels from 0 to 1, but y holds others")
        raise noted(complaint, f"It runs from {y.min():g} to {y.max():g}.")
    if loss not in CLASS_AXES:
        return y.to(floats)
    assert casting.output_shape
    classes = casting.output_shape[CLASS_AXES[loss]]
    if y.ndim == 2 and y.shape[1] == 1 and len(casting.output_shape) == 1:
        y = y[:, 0]
    elif y.ndim == 2 and casting.output_shape == [y.shape[1]]:
        if not _are_probabilities(y):
            raise InvalidInput(
                f"{loss} needs each row of y to be one-hot or probabilities that sum to 1; "
                'for several labels to an example use loss = "bce"'
            )
        if loss == "cross_entropy":
            return y.to(floats)
        if (y == y.long()).all():
            return y.long().argmax(1)
    _require_whole(
        y, f"{loss} needs whole-number class labels, but y holds", 'for regression use loss = "l2"'
    )
    return _in_range(y.long(), classes)


def _masks(y: Tensor, casting: InputSpec) -> Tensor:
    """A class for each pixel, or a share from 0 to 1 for each pixel of each channel."""
    assert casting.output_shape
    channels, *size = casting.output_shape
    if channels > 1 and list(y.shape[1:]) == [1, *size]:
        y = y[:, 0]
    if channels > 1 and y.ndim == 1 + len(size):
        _require_whole(y, "dice needs each pixel's class, but y holds")
        return _in_range(y.long(), channels)
    y = y.to(dtype_named(casting.floats))
    if ((y != IGNORED_LABEL) & ((y < 0) | (y > 1))).any():
        complaint = InvalidInput("dice needs masks from 0 to 1 for this model, but y holds others")
        raise noted(complaint, f"It runs from {y.min():g} to {y.max():g}.")
    return y


def _in_range(y: Tensor, classes: int) -> Tensor:
    if len(strays := y[(y != IGNORED_LABEL) & ((y < 0) | (y >= classes))]):
        complaint = InvalidInput(
            f"a label is out of range: the model has {classes} outputs, "
            f"so labels must run from 0 to {classes - 1}"
        )
        raise noted(complaint, f"The first is label {strays[0]}.")
    return y


def _require_whole(values: Tensor, problem: str, *ways_out: str) -> None:
    if values.is_floating_point() and len(fractions := values[values != values.round()]):
        complaint = InvalidInput("; ".join([f"{problem} fractions", *ways_out]))
        raise noted(complaint, f"The first is {fractions[0].item():g}.")


def _are_probabilities(y: Tensor) -> bool:
    return bool((y >= 0).all() and ((y.double().sum(1) - 1).abs() < 1e-3).all())
