"""Building a model from its factory, and sorting its tensors by how they travel."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedq_common import code
from fedq_common.errors import InvalidInput
from fedq_common.tensors import DTYPES, Tensors
from fedq_protos.names import Code


class Parts(NamedTuple):
    """A model's live tensors. A tied one appears once; `aliases` holds its other names."""

    parameters: Tensors
    buffers: Tensors
    frozen: Tensors
    aliases: dict[str, str]


def seed_globals(seed: int) -> None:
    """Seed the generators that a user's code may draw from without naming one."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_globals() -> Iterator[None]:
    """Put back the generators that `seed_globals` seeds."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


def build_model(factory: Code, args: Mapping[str, Any], seed: int) -> nn.Module:
    build = code.load(factory)
    seed_globals(seed)  # As torch.manual_seed(seed) does, so a user can build the same one.
    model = build(**args)
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"{factory.name} returned {type(model).__name__}, not a torch.nn.Module")
    return model


def converted(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """`model.to(...)`, but a buffer that has several names stays one tensor."""
    names: dict[Tensor, list[str]] = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        names.setdefault(buffer, []).append(name)
    model.to(*args, **kwargs)
    holders = dict(model.named_modules(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for first, *others in names.values():
        for path, _, key in (name.rpartition(".") for name in others):
            holders[path]._buffers[key] = buffers[first]
    return model


def materialise(model: nn.Module, run_once: Callable[[], object]) -> None:
    """Give lazy layers their shapes."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        model.eval()
        with torch.no_grad():
            run_once()


def parts_of(model: nn.Module) -> Parts:
    parts = Parts({}, {}, {}, {})
    first_names: dict[int, str] = {}
    # By name, since TorchScript's parameters are not of the class Parameter.
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or value.dtype not in DTYPES.values() or value.is_sparse:
            raise InvalidInput(f"the model's entry {name!r} is not an ordinary dense tensor")
        if (first := first_names.setdefault(id(value), name)) != name:
            parts.aliases[name] = first
        elif name not in parameters and not isinstance(value, nn.Parameter):
            parts.buffers[name] = value
        else:
            (parts.parameters if value.requires_grad else parts.frozen)[name] = value
    return parts
