"""Running a model and leaving no trace on it."""

import copy
import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedq_common.errors import users_code
from fedq_common.forms.code_form import load_script
from fedq_common.models import keeping_globals
from fedq_common.shared_memory import copy_together, sharing_groups
from fedq_common.snapshots import Snapshot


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
        snapshot = Snapshot({"": model}, without_values=None)
        undo.callback(snapshot.restore)
        _lend([held.live for held in snapshot.tensors if held.live.is_leaf], undo)
        undo.enter_context(rewinding(model))
        _drop_caches(model, undo)
        yield model


@contextmanager
def rewinding(model: nn.Module) -> Iterator[None]:
    """Puts back modes, attributes and buffers: all but the values of parameters."""
    parameters = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    snapshot = Snapshot({"": model}, without_values=parameters)
    try:
        yield
    finally:
        snapshot.restore()


def copy_of(model: nn.Module) -> nn.Module:
    # Torch refuses to copy a computed tensor, such as the weight under weight_norm.
    held = (each.live for each in Snapshot({"": model}, without_values=None).tensors)
    computed = {id(each): each.detach().clone() for each in held if not each.is_leaf}
    with users_code("cannot copy the model to try it"):
        return copy.deepcopy(model, computed)


def saved_script(model: nn.Module) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Torch has deprecated TorchScript.
        torch.jit.save(model, file)
    return file.getvalue()


def _lend(tensors: list[Tensor], undo: ExitStack) -> None:
    copies: dict[Tensor, Tensor] = {}
    for group in sharing_groups(tensors):
        copies.update(zip(group, copy_together(group, "cpu"), strict=True))
    for tensor in tensors:
        undo.callback(setattr, tensor, "grad", tensor.grad)
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.grad = None
        tensor.data = copies[tensor] if tensor in copies else tensor.data.to("cpu", copy=True)


def _drop_caches(model: nn.Module, undo: ExitStack) -> None:
    """A transformers model would return its keys and values, which only generation needs."""
    for module in model.modules():
        config: Any = vars(module).get("config")
        if type(config).__module__.startswith("transformers.") and vars(config).get("use_cache"):
            undo.callback(setattr, config, "use_cache", True)
            config.use_cache = False
