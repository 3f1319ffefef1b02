"""torch's optimizers by name, with their state as named tensors."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedq_common.errors import InvalidInput
from fedq_common.layer_names import is_named_by
from fedq_common.tensors import Tensors
from fedq_protos.settings import unknown
from fedq_protos.tasks import Named

# fedq decides how an optimizer is run.
_NOT_SETTINGS = {"params", "capturable", "differentiable", "foreach", "fused"}


def _class_of(name: str) -> Any:
    by_name = {
        key.lower(): kind for key, kind in vars(torch.optim).items() if isinstance(kind, type)
    }
    return by_name[name.replace("_", "")]


def make_optimizer(
    named: Named, parameters: Tensors, rates: Sequence[float | Tensor] = (), **more: Any
) -> torch.optim.Optimizer:
    """Its first group has the parameters that no other matches. `rates` are in the same order."""
    settings: dict[str, Any] = dict(named.args)
    groups = [{"params": []}, *({"params": [], **each} for each in settings.pop("groups", []))]
    for name, parameter in parameters.items():
        matching = (group for group in groups[1:] if is_named_by(name, group["match"]))
        next(matching, groups[0])["params"].append(parameter)
    optimizer: torch.optim.Optimizer = _class_of(named.name)(groups, **settings, **more)
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = rate
    return optimizer


def check_settings(named: Named) -> None:
    """Torch ignores an unknown key in a group, and checks no value there."""
    kind, settings = _class_of(named.name), dict[str, Any](named.args)
    known = inspect.signature(kind).parameters.keys() - _NOT_SETTINGS
    tables: list[dict[str, Any]] = [{}, *settings.pop("groups", [])]
    for table in tables:
        given = settings | {key: value for key, value in table.items() if key != "match"}
        where = f"train.optimizer{'.groups' * bool(table)}"
        for key in sorted(given.keys() - known):
            raise InvalidInput(f"{where}: {unknown('key', key, known)}")
        try:
            kind([torch.zeros(1, 1)], **given)
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidInput(f"{where}: {error}") from None


def densify_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Few optimizers take a sparse gradient: SGD only with no weight decay or dense momentum."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        return
    for group in optimizer.param_groups:
        takes_sparse = isinstance(optimizer, torch.optim.SGD)
        takes_sparse &= not (group.get("weight_decay") or group.get("fused"))
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                state = optimizer.state.get(parameter, {}).values()
                if not takes_sparse or not all(each.is_sparse for each in state):
                    parameter.grad = parameter.grad.to_dense()


def state_of(optimizer: torch.optim.Optimizer, parameters: Tensors) -> Tensors:
    return {
        f"{name}/{key}": value if torch.is_tensor(value) else torch.tensor(value)
        for name, parameter in parameters.items()
        for key, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def load_state(optimizer: torch.optim.Optimizer, parameters: Tensors, saved: Tensors) -> None:
    """In place where the optimizer already has a tensor. One that was not saved becomes zero."""
    live = state_of(optimizer, parameters)
    for entry in live.keys() - saved:
        live[entry].zero_()
    for entry, value in saved.items():
        name, _, key = entry.rpartition("/")
        if key == "step" and not value.is_floating_point():  # It was a plain number.
            optimizer.state[parameters[name]][key] = int(value)
        elif entry in live:
            live[entry].copy_(value)
        else:
            # A fused optimizer needs its state laid out as the parameter is: channels last, say.
            like = parameters[name] if parameters[name].shape == value.shape else value
            optimizer.state[parameters[name]][key] = torch.empty_like(like, dtype=value.dtype)
            optimizer.state[parameters[name]][key].copy_(value)
