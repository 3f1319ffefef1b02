"""The memory left in a container, from cgroup files as Linux writes them."""

from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from fedq_common.memory import available_memory
from fedq_worker.trainer.pytorch import devices

MACHINE = 10_000


@pytest.fixture(autouse=True)
def _machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))


def version_2(folder, limit, used, cached=0, high="max"):
    stat = f"anon 1\nfile 999\nshmem 7\ninactive_file {cached}\nactive_file {cached}"
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def version_1(folder, limit, used, cached=0):
    stat = f"inactive_file 1\ntotal_inactive_file {cached}\ntotal_active_file {cached}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


def write(root, listing, files):
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


UNIT = "0::/system.slice/fedq:a.service"
MIXED = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/"
CASES = {
    "a container": ("0::/", version_2("", 2000, 500), 1500),
    "cached files count as free": ("0::/", version_2("", 2000, 2000, cached=300), 600),
    "no limit": ("0::/", version_2("", "max", 500), MACHINE),
    "a limit above what the machine has left": ("0::/", version_2("", 10**6, 500), MACHINE),
    "beyond the limit that throttles": ("0::/", version_2("", 2000, 900, high=800), 0),
    "a systemd unit": (UNIT, version_2("system.slice/fedq:a.service", 2000, 500), 1500),
    "a fuller slice around it": (
        UNIT,
        version_2("system.slice/fedq:a.service", 2000, 500) | version_2("system.slice", 3000, 2900),
        100,
    ),
    "version 1 on the host": (MIXED, version_1("docker/abc", 2000, 900, cached=100), 1300),
    "version 1 in a container": (MIXED, version_1("", 2000, 500), 1500),
    "version 1 with no limit": (MIXED, version_1("", 9223372036854771712, 500), MACHINE),
    "no cgroup is mounted": (MIXED, {}, MACHINE),
}


@pytest.mark.parametrize(("listing", "files", "left"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, listing, files, left):
    write(tmp_path, listing, files)

    assert available_memory(tmp_path) == left


def test_a_system_without_cgroups_has_the_machines_memory(tmp_path):
    assert available_memory(tmp_path) == MACHINE


def test_a_trainer_sees_the_containers_memory(tmp_path, monkeypatch):
    write(tmp_path, "0::/", version_2("", 2000, 500))
    monkeypatch.setattr(devices, "available_memory", partial(available_memory, tmp_path))

    assert devices.free_bytes(devices.CPU) == 1500
