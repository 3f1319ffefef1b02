"""Running a model and leaving no trace on it."""

import copy
import io
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedq_common.forms.code_form import load_script
from fedq_common.models import keeping_globals

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with keeping_globals(), torch.random.fork_rng(gpus, device_type="cuda"):
        yield


@contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """The model on the CPU, free to be run and changed until the block ends.

    It is the same object, since the hooks of a deep copy would still refer to the original.
    """
    if isinstance(model, torch.jit.ScriptModule):  # Its attributes are out of Python's reach.
        yield load_script(io.BytesIO(saved_script(model)))
        return
    with ExitStack() as undo:
        for parameter in model.parameters():
            _lend(parameter, undo)
        undo.enter_context(rewinding(model))
        _drop_caches(model, undo)
        yield model


@contextmanager
def rewinding(model: nn.Module) -> Iterator[None]:
    """Puts back modes, attributes and buffers: all but the values of parameters."""
    with ExitStack() as undo:
        tensors = set(model.buffers())
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            attributes = vars(module)
            for holder in (attributes, *attributes.values()):
                if isinstance(holder, dict | list | set | deque):
                    undo.callback(_refill, holder, copy.copy(holder))
            for name, value in attributes.items():
                if isinstance(value, _GENERATORS):
                    attributes[name] = copy.deepcopy(value)
                elif type(value) is Tensor and value.is_leaf:
                    tensors.add(value)
        for tensor in tensors:
            _lend(tensor, undo)
        yield


def saved_script(model: nn.Module) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Torch has deprecated TorchScript.
        torch.jit.save(model, file)
    return file.getvalue()


def _lend(tensor: Tensor, undo: ExitStack) -> None:
    undo.callback(setattr, tensor, "grad", tensor.grad)
    undo.callback(setattr, tensor, "data", tensor.data)
    tensor.grad = None
    tensor.data = tensor.data.to("cpu", copy=True)


def _refill(holder: Any, contents: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)


def _drop_caches(model: nn.Module, undo: ExitStack) -> None:
    """A transformers model would return its keys and values, which only generation needs."""
    for module in model.modules():
        config: Any = vars(module).get("config")
        if type(config).__module__.startswith("transformers.") and vars(config).get("use_cache"):
            undo.callback(setattr, config, "use_cache", True)
            config.use_cache = False
