"""The lock files are those of today's pyproject.toml."""

import importlib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.processes import TESTS


@pytest.fixture(params=["CURRENT", "FLOORS"])
def lock(request, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    return getattr(importlib.import_module("lock"), request.param)


def test_it_was_written_for_these_requirements(lock):
    assert lock.path.read_text().startswith(lock.header), "run `python3 scripts/lock.py`"


def test_it_holds_only_exact_releases_that_meet_the_requirements(lock):
    locked = [Requirement(line) for line in lock.path.read_text().splitlines()[1:]]
    releases = {}
    for each in locked:
        (pin,) = each.specifier  # A URL or a path has none.
        assert pin.operator == "==", each
        assert "+" not in pin.version, f"{each} is not on PyPI"
        releases.setdefault(each.name, []).append(pin.version)

    for wanted in map(Requirement, lock.requirements):
        assert any(wanted.specifier.filter(releases[canonicalize_name(wanted.name)])), wanted
