"""A plugin for `--fast`: the tests that start no process, less the lengthy files.

Importing torch costs a process seconds, where a small run costs a fraction of one.
"""

import sys

import pytest

_STARTING_FIXTURES = {"shared_broker", "lasting_broker", "fleet", "fed", "embedded", "engine"}
_STARTING_EVENTS = {"subprocess.Popen", "os.fork"}
_LENGTHY = """
    deploy models own_training/test_language_models.py examples/test_own_training.py
    examples/test_tutorials.py
    gpu/test_lanes.py gpu/test_models.py operating/test_restoring.py
    privacy/test_clients.py privacy/test_ledger.py privacy/test_runs.py privacy/test_sites.py
    privacy/test_stored.py runs/test_any_model.py runs/test_arithmetic.py runs/test_bad_updates.py
    runs/test_differential.py runs/test_long_runs.py runs/test_same_bits.py
    tables/test_commands.py tables/test_sites.py
    secure/test_runs.py simulation/test_faults.py simulation/test_slow_links.py
    sites/test_buckets.py sites/test_joining.py runs/test_rehearsal.py sites/test_state_store.py
    strategies/test_asynchronous.py strategies/test_every_strategy.py
    strategies/test_secretflow.py strategies/test_traffic.py
""".split()  # noqa: SIM905
_started = []


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Run only the quick tests.")


def pytest_configure():
    sys.addaudithook(_note_start)


def _note_start(event, arguments):
    # Libraries ask the system a few things by a program, once, in whichever test comes first.
    if event in _STARTING_EVENTS and (event == "os.fork" or sys.prefix in str(arguments[1][0])):
        _started.append(arguments[1:2] or event)


def _may_start_processes(item):
    marks = {mark.name for mark in item.iter_markers()}
    return bool(marks & {"processes", "slow"} or _STARTING_FIXTURES & set(item.fixturenames))


def pytest_ignore_collect(collection_path, config):
    is_lengthy = any(collection_path.match(f"tests/{each}") for each in _LENGTHY)
    return True if is_lengthy and config.getoption("--fast") else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fast"):
        left_out = set(filter(_may_start_processes, items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _starts_no_process(request):
    _started.clear()
    yield
    if not _may_start_processes(request.node):
        assert not _started, "mark a test that starts a process with `processes`"
