"""torch's optimizers by name, with their state as named tensors."""

from typing import Any

import torch

from fedq_common.tensors import Tensors
from fedq_protos.tasks import Named

_CLASSES = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def make_optimizer(named: Named, parameters: Tensors, **more: Any) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = _CLASSES[named.name](
        parameters.values(), **(named.args | more)
    )
    return optimizer


def densify_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Torch takes a sparse gradient only in SGD with no weight decay and no dense momentum."""
    (group,) = optimizer.param_groups
    takes_sparse = isinstance(optimizer, torch.optim.SGD)
    takes_sparse &= not (group["weight_decay"] or group.get("fused"))
    for parameter in group["params"]:
        if parameter.grad is not None and parameter.grad.is_sparse:
            state = optimizer.state.get(parameter, {}).values()
            if not takes_sparse or not all(each.is_sparse for each in state):
                parameter.grad = parameter.grad.to_dense()


def state_of(optimizer: torch.optim.Optimizer, parameters: Tensors) -> Tensors:
    return {
        f"{name}/{key}": value
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_state(optimizer: torch.optim.Optimizer, parameters: Tensors, saved: Tensors) -> None:
    """In place where the optimizer already has a tensor. One that was not saved becomes zero."""
    live = state_of(optimizer, parameters)
    for entry in live.keys() - saved:
        live[entry].zero_()
    for entry, value in saved.items():
        if entry in live:
            live[entry].copy_(value)
        else:
            name, _, key = entry.rpartition("/")
            # A fused optimizer needs its state laid out as the parameter is: channels last, say.
            like = parameters[name] if parameters[name].shape == value.shape else value
            optimizer.state[parameters[name]][key] = torch.empty_like(like, dtype=value.dtype)
            optimizer.state[parameters[name]][key].copy_(value)
