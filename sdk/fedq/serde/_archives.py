"""Torch's three formats: TorchScript, the zip of `torch.save`, and its older plain pickles."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch.serialization import default_restore_location, get_unsafe_globals_in_checkpoint

from fedq.serde._errors import Refused

_ZIP_MAGIC = b"PK\x03\x04"


class NeedsTrust(Refused):
    """Restricted loading declines this input. What the caller can do about it varies."""


def is_torchscript_instance(obj: object) -> bool:
    """Whether this is a scripted or traced module or function."""
    return isinstance(obj, torch.jit.ScriptModule | torch.jit.ScriptFunction)


def save(obj: Any, *args: Any, **kwargs: Any) -> bytes:
    file = io.BytesIO()
    if is_torchscript_instance(obj):
        with _without_deprecation_notice():
            torch.jit.save(obj, file, *args, **kwargs)
    else:
        torch.save(obj, file, *args, **kwargs)
    return file.getvalue()


def holds_torchscript(file: IO[bytes]) -> bool:
    """Decided as `torch.load` does, from the names in the archive."""
    return any(record.filename.partition("/")[2] == "constants.pkl" for record in _records(file))


def load_trusted(file: IO[bytes], device: torch.device | None) -> object:
    if holds_torchscript(file):
        with _without_deprecation_notice():
            return torch.jit.load(file, map_location=device)
    return torch.load(file, map_location=device, weights_only=False, mmap=False)


def load_restricted(file: IO[bytes], device: torch.device | None) -> object:
    if holds_torchscript(file):
        raise NeedsTrust("it is TorchScript, which is code")
    size = file.seek(0, io.SEEK_END)
    try:
        if records := _records(file):
            if sum(record.file_size for record in records) > size:
                raise NeedsTrust(
                    "it unpacks to more than its size, as no output of torch.save does"
                )
            return _load_zip(file, device)
        return _load_pickles(file, device, size)
    except pickle.UnpicklingError as error:
        raise NeedsTrust(
            "it is damaged, or a pickle of more than tensors and plain data"
        ) from error


def _load_zip(file: IO[bytes], device: torch.device | None) -> object:
    if names := get_unsafe_globals_in_checkpoint(file):
        raise NeedsTrust(f"it is a pickle that would run code: {', '.join(sorted(names))}")
    file.seek(0)
    return torch.load(file, map_location=device, weights_only=True, mmap=False)


def _load_pickles(file: IO[bytes], device: torch.device | None, size: int) -> object:
    """In this format torch believes the sizes it is told, and reserves memory without filling it.

    So a short input could yield a huge tensor, or one that shows what the memory held before.
    """
    storages: list[torch.UntypedStorage] = []
    claimed = 0

    def admit(storage: Any, location: str) -> Any:
        nonlocal claimed
        claimed += storage.nbytes()
        if claimed > size:
            raise Refused(f"it claims {claimed:,} bytes of values and has {size:,} in all")
        storages.append(default_restore_location(storage.fill_(0), str(device or location)))
        return storages[-1]

    loaded = torch.load(file, map_location=admit, weights_only=True, mmap=False)
    if sum(storage.nbytes() for storage in storages) != claimed:
        raise Refused("a tensor's shape reaches beyond its values")
    return loaded


def _records(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """Empty unless the file is a zip. Leaves the file at its start."""
    file.seek(0)
    records = []
    if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
        if not records:
            raise Refused("it is an empty archive")
    file.seek(0)
    return records


@contextmanager
def _without_deprecation_notice() -> Iterator[None]:
    """It names a function that our caller did not call."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"`torch\.jit\.(save|load)` is deprecated")
        yield
