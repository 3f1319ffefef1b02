"""Under a privacy_limit, a label that does not fit must not fail the task.

The failure would be an exact answer to "is any label above k?", for a k of the job's choosing.
"""

import structlog
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedq_common.data.casting import CLASS_AXES, cast
from fedq_common.data.columns import TARGET
from fedq_common.errors import InvalidInput
from fedq_common.tensors import Tensors, dtype_named
from fedq_common.training.losses import IGNORED_LABEL
from fedq_protos.names import Code
from fedq_protos.tasks import InputSpec

log = structlog.get_logger()


def cast_regardless(stored: Tensors, casting: InputSpec, loss: Code | str) -> Tensors:
    """What becomes of a record depends on that record alone."""
    try:
        return cast(stored, casting, loss)
    except InvalidInput as error:
        log.warning("records are made to fit, or not counted", reason=str(error))
    columns = dict(stored)
    for name in stored.keys() & casting.inputs:
        if (
            stored[name].is_floating_point()
            and not dtype_named(casting.inputs[name]).is_floating_point
        ):
            columns[name] = stored[name].round()
    if TARGET in stored and isinstance(loss, str):
        columns[TARGET] = _fitting(stored[TARGET].double(), casting.output_shape or [], loss)
    return cast(columns, casting, loss)


def _fitting(y: Tensor, output_shape: list[int], loss: str) -> Tensor:
    if loss not in CLASS_AXES:
        return y.clamp(0, 1) if loss == "bce" else y
    classes = output_shape[CLASS_AXES[loss]]
    if y.ndim == 2 and output_shape == [y.shape[1]] and classes > 1:
        sound = (y >= 0).all(1) & ((y.sum(1) - 1).abs() < 1e-3) & (loss == "cross_entropy")
        return torch.where(sound[:, None], y, one_hot(y.argmax(1), classes))
    return y.where((y == y.round()) & (y >= 0) & (y < classes), IGNORED_LABEL)
