import sys

import pytest

from simulation import faults
from simulation.faults import simulate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("simulation")


@pytest.mark.parametrize("first", [0, 4])
def test_every_run_ends_with_the_same_bits(folder, first):
    outcomes = [simulate(folder, seed) for seed in range(first, first + 4)]

    assert sum(each.faults.total() for each in outcomes) > 30


def test_a_seed_replays_step_for_step(folder):
    first, other, again = (simulate(folder, seed).trace for seed in (1, 13, 1))

    assert first == again != other


@pytest.mark.slow
async def test_a_seed_replays_in_another_process(fleet):
    program = [sys.executable, "-m", faults.__name__]
    runs = [fleet.start("0", 12, program=program, PYTHONHASHSEED=each) for each in "12"]

    for run in runs:
        await run.succeeds()
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.slow
def test_a_run_that_hangs_is_found_and_names_its_seed(folder, monkeypatch):
    simulate(folder, 0)
    monkeypatch.setattr("fedq_coordinator.dispatch.leases.TaskLeases.review", lambda *_: {})

    with pytest.raises(AssertionError, match="never ends") as caught:
        [simulate(folder, seed) for seed in range(20)]

    assert "with the seed" in caught.value.__notes__[0]
