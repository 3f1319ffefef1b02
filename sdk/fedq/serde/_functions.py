"""The functions of DLR's `fl_server_core.utils.torch_serialization`, restricted by default."""

import io
import os
from pathlib import Path
from typing import IO, Any, TypeVar, overload

import torch
from torch import Tensor
from torch.nn import Module

from fedq.serde import _archives
from fedq.serde._errors import Refused, logged_failure, reading

_T = TypeVar("_T")
_Source = bytes | bytearray | memoryview | IO[bytes] | str | os.PathLike[str]
_Location = torch.device | str | None


def from_torch(obj: Any, *args: Any, **kwargs: Any) -> bytes:
    """What `torch.jit.save` writes for TorchScript, and `torch.save` for anything else.

    Further arguments go to that saver, and its errors pass through.
    """
    return _archives.save(obj, *args, **kwargs)


from_torch_module = from_torch
from_torch_tensor = from_torch
from_torch_module_or_tensor = from_torch


@overload
def to_torch(
    obj: _Source, supported_types: type[_T], *, trusted: bool = ..., map_location: _Location = ...
) -> _T: ...
@overload
def to_torch(
    obj: _Source,
    supported_types: tuple[type, ...],
    *,
    trusted: bool = ...,
    map_location: _Location = ...,
) -> Any: ...
def to_torch(
    obj: _Source,
    supported_types: type | tuple[type, ...],
    *,
    trusted: bool = False,
    map_location: _Location = "cpu",
) -> Any:
    """Load bytes, an open binary file or a path, and check the type of the result.

    `trusted=True` accepts TorchScript and any pickle, so their author can run code here.
    Tensors go to `map_location`; with None, to the devices they were saved from.
    Raises TorchDeserializationException.
    """
    device = None if map_location is None else torch.device(map_location)
    with reading("the torch object"), _open(obj) as file:
        loaded = _archives.load_trusted(file, device) if trusted else _load_untrusted(file, device)
    if not isinstance(loaded, supported_types):
        expected = supported_types if isinstance(supported_types, tuple) else (supported_types,)
        names = " or ".join(getattr(each, "__name__", str(each)) for each in expected)
        raise logged_failure(f"wrong type: expected {names}, found {type(loaded).__name__}")
    return loaded


def to_torch_module(
    obj: _Source, *, trusted: bool = False, map_location: _Location = "cpu"
) -> Module:
    """`to_torch` for a module, which is also what a saved TorchScript function loads as."""
    return to_torch(obj, Module, trusted=trusted, map_location=map_location)


def to_torch_tensor(
    obj: _Source, *, trusted: bool = False, map_location: _Location = "cpu"
) -> Tensor:
    """`to_torch` for a tensor or a parameter."""
    return to_torch(obj, Tensor, trusted=trusted, map_location=map_location)


def to_torch_module_or_tensor(
    obj: _Source, *, trusted: bool = False, map_location: _Location = "cpu"
) -> Module | Tensor:
    """`to_torch` for a module, a tensor or a parameter."""
    loaded: Module | Tensor = to_torch(
        obj, (Module, Tensor), trusted=trusted, map_location=map_location
    )
    return loaded


def _load_untrusted(file: IO[bytes], device: torch.device | None) -> object:
    try:
        return _archives.load_restricted(file, device)
    except _archives.NeedsTrust as error:
        raise Refused(
            f"{error}. Pass trusted=True if its author may run code here. A pickled module also "
            "loads once its classes are allowed with torch.serialization.safe_globals"
        ) from error


def _open(source: Any) -> IO[bytes]:
    """A seekable file of our own, so that the caller's may be a pipe and stays open."""
    if isinstance(source, str | os.PathLike):
        return Path(source).open("rb")
    content = source.read() if hasattr(source, "read") else source
    return io.BytesIO(content if isinstance(content, bytes) else memoryview(content).tobytes())
