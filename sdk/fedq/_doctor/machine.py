"""Checks of this machine: its disks and its variables."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Set
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from pathlib import Path

from rich.filesize import decimal

from fedq._doctor.findings import Finding, ok, problem, warning
from fedq_common.startup import VARIABLE_PREFIX

_LEAST_STATE_BYTES = 10**9


def examine_variables(known: Set[str]) -> Iterator[Finding]:
    for name in sorted(each for each in os.environ.keys() - known):
        if name.startswith(VARIABLE_PREFIX):
            nearest = get_close_matches(name, known, n=1, cutoff=0.8)
            fix = f"did you mean {nearest[0]}?" if nearest else "unset it, if it was meant for fedq"
            yield warning("settings", f"no command reads {name}", fix)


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
