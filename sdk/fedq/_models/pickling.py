"""A model as code, without the values of its state dict."""

import io
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from fedq._models.borrowing import saved_script
from fedq_common.forms.code_form import blank

_FEDQ = {"fedq", "fedq_common", "fedq_coordinator", "fedq_protos", "fedq_worker"}


def hollow_script(model: nn.Module) -> bytes:
    """Spoils `model`: each of its tensors becomes a view of one zero."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return saved_script(model)


def hollow_pickle(model: nn.Module) -> bytes:
    file = io.BytesIO()
    with ExitStack() as undo:
        for module in _users_modules():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        _HollowPickler(file, model).dump(model)
    return file.getvalue()


class _HollowPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, model: nn.Module) -> None:
        super().__init__(file)
        self._state = set(model.state_dict(keep_vars=True).values())

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter) and value in self._state:
            requires_grad = value.requires_grad if type(value) is nn.Parameter else None
            return blank, (list(value.shape), value.dtype, requires_grad), vars(value) or None
        reduced = super().reducer_override(value)
        if isinstance(reduced, tuple) and reduced[0].__name__ == "_make_skeleton_class":
            # Without the class's tracking id, by which loading in this process would overwrite
            # the methods of the user's own class.
            make, (*definition, _, extra), *rest = reduced
            return (make, (*definition, None, extra), *rest)
        return reduced


def _users_modules() -> Iterator[ModuleType]:
    """Those that are not installed, so that a worker cannot be expected to have them."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    installed = cache(_installed_beside)
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or module.__name__ != name:
            continue
        file = Path(vars(module).get("__file__") or "")
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        is_shared = file.is_relative_to(standard_library) or name.partition(".")[0] in _FEDQ
        if file.suffix == ".py" and file.is_absolute() and not (is_installed or is_shared):
            folder = file.parents[
                min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)
            ]
            if file.relative_to(folder).parts[0] not in installed(folder):
                yield module


def _installed_beside(folder: Path) -> set[str]:
    """The packages and modules that an installer has put there, as `pip --target` does."""
    wheels = (each for each in distributions(path=[str(folder)]) if each.read_text("RECORD"))
    return {file.parts[0] for each in wheels for file in each.files or ()}
