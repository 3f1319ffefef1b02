"""From stored columns to what the model and the loss take, refusing labels that cannot be right.

It runs on the host, where division rounds the same way whatever the device, and where a label out
of range is an error with a name rather than a dead GPU context.
"""

from torch import Tensor

from fedq_common.data.columns import TARGET, WEIGHT, input_columns
from fedq_common.data.labels import noted
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors, dtype_named
from fedq_common.training.losses import IGNORED_LABEL
from fedq_protos.names import Code
from fedq_protos.tasks import InputSpec

# The axis of one example's output that runs over the classes.
CLASS_AXES = {"cross_entropy": 0, "nll": 0, "next_token": -1}


def cast(stored: Tensors, casting: InputSpec, loss: Code | str) -> Tensors:
    columns = cast_inputs(stored, casting)
    if TARGET in stored:
        columns[TARGET] = cast_targets(stored[TARGET], casting, loss)
    if WEIGHT in stored:
        columns[WEIGHT] = stored[WEIGHT].to(dtype_named(casting.floats))
    return columns


def cast_inputs(stored: Tensors, casting: InputSpec) -> Tensors:
    if (found := input_columns(stored)) != input_columns(casting.inputs):
        raise InvalidInput(
            f"its inputs are {', '.join(found)}, but others' are {', '.join(casting.inputs)}"
        )
    inputs = {name: stored[name].to(dtype_named(dtype)) for name, dtype in casting.inputs.items()}
    for name, value in inputs.items():
        if not value.is_floating_point():
            _require_whole(stored[name], f"the model takes whole numbers, but {name} holds")
        elif casting.divide_by != 1:
            inputs[name] = value / casting.divide_by
    return inputs


def cast_targets(y: Tensor, casting: InputSpec, loss: Code | str) -> Tensor:
    floats = dtype_named(casting.floats)
    if isinstance(loss, Code):
        return y.to(floats) if y.is_floating_point() else y.long()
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
    y = y.long()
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
