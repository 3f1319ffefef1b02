"""Checks of this machine: its GPUs, its disks and its variables."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from pathlib import Path

import torch
from rich.filesize import decimal

from fedq._doctor.findings import Finding, ok, problem, warning
from fedq_common.errors import InvalidInput, one_line
from fedq_common.startup import VARIABLE_PREFIX
from fedq_worker.trainer.devices import choose_device, describe, devices_for, unreserved_bytes

_LEAST_STATE_BYTES = 10**9


def examine_variables(known: Set[str]) -> Iterator[Finding]:
    for name in sorted(each for each in os.environ.keys() - known):
        if name.startswith(VARIABLE_PREFIX):
            nearest = get_close_matches(name, known, n=1, cutoff=0.8)
            fix = f"did you mean {nearest[0]}?" if nearest else "unset it, if it was meant for fedq"
            yield warning("settings", f"no command reads {name}", fix)


def examine_devices(choice: str) -> Iterator[Finding]:
    try:
        devices = [choose_device(each) for each in devices_for(choice)]
    except InvalidInput as error:
        yield problem("GPU", str(error), _way_to_a_gpu())
        return
    for device in dict.fromkeys(devices):
        if device.type == "cuda":
            yield _try_gpu(device)
        elif choice == "auto" and shutil.which("nvidia-smi"):
            yield warning(
                "GPU", "there is an NVIDIA driver, but torch finds no GPU", _way_to_a_gpu()
            )
        else:
            yield ok("GPU", f"none is used; torch {torch.__version__} trains on the CPU")


def _way_to_a_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built for the CPU; install a CUDA build"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}; unset it, or list a GPU there"
    return (
        f"see that `nvidia-smi` lists a GPU and a driver for CUDA {torch.version.cuda}; "
        "a container needs `--gpus all`"
    )


def _try_gpu(device: torch.device) -> Finding:
    try:
        square = torch.ones(8, 8, device=device)
        (square @ square).sum().item()
        return ok("GPU", f"{device}: {describe(device)}, {decimal(unreserved_bytes(device))} free")
    except RuntimeError as error:
        fix = "stop what fills its memory, or install a build of torch that supports this GPU"
        return problem("GPU", f"{device}: {one_line(error)}", fix)


def examine_cache(cache_bytes: int) -> Finding:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free
    found = f"{decimal(free)} free in {folder}, for a worker's cache of {decimal(cache_bytes)}"
    if free < cache_bytes:
        return warning("disk", found, "make room, point TMPDIR elsewhere, or lower --cache-mb")
    return ok("disk", found)


def without_creating(place: str) -> AbstractContextManager[str]:
    """A stand-in for a folder that is yet to be made, since its maker would be its owner."""
    is_there = "://" in place or Path(place).exists()
    return nullcontext(place) if is_there else _trial_folder(Path(place))


def _trial_folder(place: Path) -> AbstractContextManager[str]:
    nearest = next(each for each in (place, *place.absolute().parents) if each.exists())
    return tempfile.TemporaryDirectory(prefix=".doctor-", dir=nearest)


def examine_state(state: Path) -> Finding:
    try:
        with _trial_folder(state) as trial:
            Path(trial, "file").write_bytes(b"trial")
            Path(trial, "link").hardlink_to(Path(trial, "file"))
            free = shutil.disk_usage(trial).free
    except OSError as error:
        fix = "give --state a folder that this user can write, on a file system with hard links"
        return problem("disk", f"cannot use {state}: {error.strerror}", fix)
    found = f"{decimal(free)} free for {state}"
    if free < _LEAST_STATE_BYTES:
        return warning("disk", found, "make room; a round keeps each client's update there")
    return ok("disk", found)
