"""What a lost site costs a masked run, in virtual time."""

import asyncio

import pytest

from fedq_common.errors import RunFailed
from simulation.scenarios import masked
from simulation.world import Reference, simulated

FOR_EVER = 1e6
NAMES = ["north", "south", "east", "west"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    waiting = {"deadline": 30, "min_clients": 3}
    return Reference(masked(tmp_path_factory.mktemp("masked"), NAMES, rounds=1, round=waiting))


def started(world, kind):
    return [each for each in world.logs if each["event"] == "task started" and each["kind"] == kind]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def is_sealed(world):
    return world.engine and world.engine.run.seal_of("train")


async def lose(world, workers, when):
    await until(when)
    for worker in workers:
        await worker.kill(FOR_EVER)


def test_a_site_lost_after_its_upload_changes_no_bit_of_the_round(reference):
    with simulated(reference, 0, workers=1) as (world, run):
        run(lose(world, world.workers[3:], lambda: is_sealed(world)))

    assert reference.job.bits[0] == reference.bits[0]
    assert reference.job.history[0]["clients"] == NAMES
    assert reference.job.history[0]["missing_sites"] == ["west"]


def test_a_site_lost_before_its_upload_makes_nobody_train_again(reference):
    with simulated(reference, 0, workers=1) as (world, run):
        world.workers[3].line.compute_seconds = {"mask": 5}
        run(lose(world, world.workers[3:], lambda: started(world, "mask")))

    assert len(started(world, "train")) == 4
    assert reference.job.history[0]["clients"] == NAMES[:3]
    assert [each["client"] for each in reference.job.history[0]["left_out"]] == ["west"]


def test_with_too_few_to_open_it_the_run_fails_and_resumes_its_sealed_cohort(reference):
    with simulated(reference, 0, workers=1) as (world, run):
        with pytest.raises(RunFailed, match=r"3 sites must open it\s+site east: no result"):
            run(lose(world, world.workers[2:], lambda: is_sealed(world)))
        world.workers[2].start_at = 0
        run()

    assert len(started(world, "train")) == 4
    assert reference.job.bits[0] == reference.bits[0]


def test_a_sealed_upload_that_is_lost_with_its_site_ends_the_run(reference):
    async def lose_both():
        await lose(world, world.workers[3:], lambda: is_sealed(world))
        await world.coordinator.kill(1)
        for file in reference.job.out.glob("state/spool/mask-*"):
            file.unlink()

    with (
        simulated(reference, 0, workers=1) as (world, run),
        pytest.raises(RunFailed, match=r"sealed, and cannot do without\s+site west"),
    ):
        run(lose_both())
