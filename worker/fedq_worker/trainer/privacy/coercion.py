"""Under a privacy_limit, a label that does not fit must not fail the task.

The failure would be an exact answer to "is any label above k?", for a k of the job's choosing.
"""

import math
from collections.abc import Mapping

import structlog
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedq_common.data.casting import CLASS_AXES, cast
from fedq_common.data.columns import IGNORED_LABEL, TARGET, WEIGHT
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors, dtype_named
from fedq_protos.model_spec import InputSpec
from fedq_protos.names import Code

log = structlog.get_logger()


def cast_regardless(stored: Tensors, casting: InputSpec, loss: Code | str) -> Tensors:
    """What becomes of a record depends on that record alone."""
    try:
        return cast(stored, casting, loss)
    except InvalidInput as error:
        log.warning("records are made to fit, or not counted", reason=str(error))
    columns = fitted_to(casting.inputs, stored)
    if WEIGHT in stored:
        columns[WEIGHT] = stored[WEIGHT].clamp(min=0)
    if TARGET in stored and isinstance(loss, str) and loss != "model":
        y = stored[TARGET].double()
        if casting.ignore_index is not None:
            y = y.masked_fill(y == casting.ignore_index, IGNORED_LABEL)
        columns[TARGET] = _fitting(y, casting.output_shape or [], loss)
    return cast(columns, casting, loss)


def fitted_to(dtypes: Mapping[str, str], stored: Tensors) -> Tensors:
    """Rounded, where whole numbers are asked for."""
    whole = {name for name, dtype in dtypes.items() if not dtype_named(dtype).is_floating_point}
    return {k: v.round() if k in whole and v.is_floating_point() else v for k, v in stored.items()}


def _fitting(y: Tensor, output_shape: list[int], loss: str) -> Tensor:
    if loss == "dice":
        is_by_class = output_shape[0] > 1 and y[0].numel() == math.prod(output_shape[1:])
        fits = (y == y.round()) & (y < output_shape[0]) if is_by_class else y <= 1
        return y.where(fits & (y >= 0), IGNORED_LABEL)
    if loss not in CLASS_AXES:
        return y.clamp(0, 1) if loss == "bce" else y
    classes = output_shape[CLASS_AXES[loss]]
    if y.ndim == 2 and output_shape == [y.shape[1]] and classes > 1:
        sound = (y >= 0).all(1) & ((y.sum(1) - 1).abs() < 1e-3) & (loss == "cross_entropy")
        return torch.where(sound[:, None], y, one_hot(y.argmax(1), classes))
    return y.where((y == y.round()) & (y >= 0) & (y < classes), IGNORED_LABEL)
