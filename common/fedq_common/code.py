"""Importing the user's functions by name, and noticing another version of them."""

import hashlib
import importlib
import inspect
import linecache
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

from fedq_common.errors import InvalidInput
from fedq_protos.settings import unknown
from fedq_protos.tasks import Code

# Sites upgrade these at their own pace. Their builders are checked by the tensors they produce.
_LIBRARIES = {"torch", "torchvision", "transformers"}

_digests_at_import: dict[str, str | None] = {}


class Unavailable(InvalidInput):
    """This process lacks the code, or has another version of it."""


def identify(name: str) -> Code:
    """The version of `module:function` that this process sees on disk."""
    module = _import(name)
    _attribute(module, name)
    return Code(name=name, digest=_digest(module))


def load(code: Code) -> Callable[..., Any]:
    """Import exactly this version, reloading a module that was edited since its import."""
    module = _import(code.name)
    if _digests_at_import[module.__name__] != code.digest:
        if _digest(module) != code.digest:
            raise Unavailable(
                f"{module.__file__} differs from the module that the job was started with; "
                "give the coordinator and every worker the same version of it"
            )
        importlib.reload(module)
        _digests_at_import[module.__name__] = code.digest
    return _attribute(module, code.name)


def _import(name: str) -> ModuleType:
    module_name = name.partition(":")[0]
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise Unavailable(f"cannot import {name}: {error}") from error
    if module_name not in _digests_at_import:
        _digests_at_import[module_name] = _digest(module)
    return module


def _attribute(module: ModuleType, name: str) -> Callable[..., Any]:
    path = name.partition(":")[2]
    try:
        found: Any = reduce(getattr, path.split("."), module)
    except AttributeError:
        known = [key for key, value in vars(module).items() if callable(value)]
        raise Unavailable(f"{module.__name__}: {unknown('name', path, known)}") from None
    if not callable(found):
        raise Unavailable(f"{name} is a {type(found).__name__}, not a function or a class")
    function: Callable[..., Any] = found
    return function


def _digest(module: ModuleType) -> str | None:
    if module.__name__.partition(".")[0] in _LIBRARIES:
        return None
    linecache.checkcache(module.__file__)
    try:
        return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()
    except (OSError, TypeError):  # A compiled module has no source.
        return None
