"""How much more memory this process may take. In a container, the machine's figure is too high."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil


class _Layout(NamedTuple):
    """Where one version of Linux's cgroups keeps its figures."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


# By the controller that /proc/self/cgroup names, which is none in version 2.
_LAYOUTS = {
    "": _Layout(
        "sys/fs/cgroup",
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
    ),
    "memory": _Layout(
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_UNLIMITED = 2**62  # Version 1 writes a huge number where version 2 writes "max".


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least that the machine, or any cgroup around this process, has left."""
    rooms = [
        limit - _used_in(folder, layout)
        for folder, layout in _limited_cgroups(root)
        for limit in _limits_of(folder, layout)
    ]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


@cache
def _limited_cgroups(root: Path) -> list[tuple[Path, _Layout]]:
    around = []
    for line in _lines(root / "proc/self/cgroup"):
        _, controller, name = line.split(":", 2)
        if layout := _LAYOUTS.get(controller):
            own = Path(name.lstrip("/"))
            around += [(root / layout.mount / each, layout) for each in (own, *own.parents)]
    return [cgroup for cgroup in around if _limits_of(*cgroup)]


def _limits_of(folder: Path, layout: _Layout) -> list[int]:
    limits = (line for name in layout.limits for line in _lines(folder / name))
    return [int(limit) for limit in limits if limit != "max" and int(limit) < _UNLIMITED]


def _used_in(folder: Path, layout: _Layout) -> int:
    figures = dict(line.split() for line in _lines(folder / "memory.stat"))
    # The kernel drops cached files before it kills, and a worker's soon fill any limit.
    cached = sum(int(figures.get(name, 0)) for name in layout.page_cache)
    return sum(map(int, _lines(folder / layout.usage))) - cached


def _lines(file: Path) -> list[str]:
    try:
        return file.read_text().splitlines()
    except OSError:  # A container sees only its own part of the tree.
        return []
