"""Sites that leave in mid-run, in virtual time."""

import asyncio
import time

import pytest

from fedq_common.errors import RunFailed
from fedq_coordinator.rounds.early_stopping import best_round
from fedq_protos.job import Job
from simulation.world import Reference, simulated
from support.sites import Site, SiteJob

FOR_EVER = 1e6


def two_sites(folder, rounds=30, **tables):
    sites = [Site(folder, name) for name in ("north", "south")]
    return Reference(SiteJob(folder / "job", sites, rounds=rounds, **tables))


async def after_round(world, number):
    while not world.engine or world.engine.run.evaluated < number:
        await asyncio.sleep(0.05)


def test_rounds_and_scores_go_on_without_a_site_which_counts_again_when_it_is_back(tmp_path):
    reference = two_sites(tmp_path, round={"deadline": 8, "min_clients": 1})

    async def leave_for_twenty_rounds():
        await after_round(world, 2)
        await (south := world.workers[1]).kill(FOR_EVER)
        await after_round(world, 22)
        queued.append(len(world.broker.tasks["south"]))
        south.start_at = 0

    with simulated(reference, 0, workers=1) as (world, run):
        queued = []
        run(leave_for_twenty_rounds())

    away, last = reference.job.history[10], reference.job.history[-1]
    assert (away["clients"], away["missing_sites"]) == (["north"], ["south"])
    assert [each["client"] for each in away["left_out"]] == ["south"]
    assert away["test_loss"] == away["sites"]["north"]["test_loss"]
    assert away["seconds"] < 9
    assert queued[0] <= 2
    assert last["clients"] == list(last["sites"]) == ["north", "south"]
    assert "missing_sites" not in last


def test_scoring_without_a_quorum_fails_and_names_the_site(tmp_path):
    reference = two_sites(tmp_path, rounds=1, round={"deadline": 8})

    async def leave_before_scoring():
        while not (world.engine and world.engine.run.head.round):
            await asyncio.sleep(0.001)
        await world.workers[1].kill(FOR_EVER)

    with (
        simulated(reference, 0, workers=1) as (world, run),
        pytest.raises(RunFailed, match="scoring of round 1 failed: site south did not answer"),
    ):
        run(leave_before_scoring())


def test_scoring_that_is_needed_and_under_way_may_outlast_the_deadline(tmp_path):
    reference = two_sites(tmp_path, rounds=1, round={"deadline": 8})

    with simulated(reference, 0, workers=1) as (world, run):
        world.workers[1].line.compute_seconds = {"evaluate": 100}
        run()

    assert reference.job.bits == reference.bits


def test_scores_that_queue_behind_the_next_rounds_training_still_count(tmp_path):
    reference = two_sites(tmp_path, rounds=3, round={"deadline": 60, "min_clients": 1})

    with simulated(reference, 0, workers=1) as (world, run):
        world.workers[1].line.compute_seconds = {"train": 45, "evaluate": 14}
        run()

    assert not any("missing_sites" in each for each in reference.job.history)


def test_a_dead_coordinators_tasks_hold_a_worker_up_only_once(tmp_path):
    reference = two_sites(tmp_path, rounds=1)

    async def leave_stale_tasks():
        await world.broker.coordinator_link("dead", ["south"])
        while not world.broker.tasks["south"]:
            await asyncio.sleep(0.01)
        task = world.broker.tasks["south"][0]
        stale = task._replace(body=task.body.replace(b"\xb5" + inbox(), b"\xa4dead"))
        assert stale != task
        world.broker.tasks["south"].extendleft([stale] * 20)

    def inbox():
        return world.engine.dispatcher.inbox.encode()

    with simulated(reference, 0, workers=1) as (world, run):
        began = time.monotonic()
        world.workers[1].start_at = began + 1
        run(leave_stale_tasks())
        seconds = time.monotonic() - began

    assert sum(each["event"] == "task dropped" for each in world.logs) == 20
    assert seconds < 15


def test_the_best_round_is_chosen_among_scores_of_the_same_rows():
    job = Job(rounds=9, model={"file": "m.pt"}, data={"train": ["t.csv"]})
    without = [{"validation_loss": each, "missing_sites": ["south"]} for each in (0.2, 0.1)]
    whole = [{"validation_loss": each} for each in (0.5, 0.7)]

    assert best_round(job, without) == 2
    assert best_round(job, [*without, *whole, *without]) == 3
    assert best_round(job, [whole[0], without[0]]) == 1
    assert best_round(job, [whole[0], without[0], without[0], without[1], without[0]]) == 4
