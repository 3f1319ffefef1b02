"""From what a strategy's local half returns to what its client uploads."""

import torch

from fedq_common.errors import InvalidInput
from fedq_common.strategies.base import SCALAR, Strategy
from fedq_common.tensors import Tensors
from fedq_common.updates.transforms import transforms_of
from fedq_protos.tasks import Compression


def encoded(
    update: Tensors,
    strategy: Strategy,
    compression: Compression | None,
    start: Tensors,
    residual: Tensors,
) -> Tensors:
    """The strategy's scalars pass by the compression."""
    device, scalars = next(iter(start.values())).device, {}
    for key in (f"{SCALAR}/{name}" for name in strategy.scalars):
        try:
            scalars[key] = torch.as_tensor(update[key], dtype=torch.float64).reshape(()).to(device)
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise InvalidInput(
                f"the strategy's local_update must give one number as {key!r}"
            ) from None
    update = {name: each for name, each in update.items() if name not in scalars}
    for transform in transforms_of(strategy, compression):
        update = transform.encode(update, start.items(), residual)
    return update | scalars
