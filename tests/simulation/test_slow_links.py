"""Transfers on bad lines, in virtual time. tests/faults/test_slow_links.py has real ones."""

import asyncio
import re
import time

import pytest

from simulation.scenarios import sites_in
from simulation.world import Reference, simulated
from support.sites import SiteJob

MODEL_BYTES = 20e6


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    model = {"factory": "simulation.scenarios:wide", "args": {"width": 500_000}, "form": "recipe"}
    (site,) = sites_in(folder, ["north"], rows=6)
    del site.pets["test"]
    return Reference(SiteJob(folder / "job", [site.change()], rounds=1, model=model))


async def reset_every(seconds, machines):
    while True:
        await asyncio.sleep(seconds)
        for machine in machines:
            await machine.line.reset()


@pytest.mark.parametrize(
    ("slow", "workers", "has_streams", "reset_seconds"),
    [
        pytest.param("site", 1, True, 10, marks=pytest.mark.slow),
        ("site", 3, True, 10),
        pytest.param("site", 1, True, 1e6, marks=pytest.mark.slow),
        ("coordinator", 1, True, 10),
        pytest.param("site", 1, False, 10, marks=pytest.mark.slow),
    ],
)
def test_a_model_crosses_a_quarter_megabit_about_once(
    reference, slow, workers, has_streams, reset_seconds
):
    with simulated(reference, 0, workers=workers, has_streams=has_streams) as (world, run):
        machines, began = world.workers if slow == "site" else [world.coordinator], time.monotonic()
        for machine in machines:
            machine.line.megabits, machine.line.latency = 0.25, 0.02

        run(reset_every(reset_seconds, machines))

        seconds = time.monotonic() - began
    assert reference.job.bits == reference.bits
    for way in ("up", "down"):
        assert 1 < sum(each.line.moved[way] for each in machines) / MODEL_BYTES < 1.3
    assert seconds < 2 * (2 * MODEL_BYTES * 8 / 0.25e6)


def test_a_long_transfer_shows_its_bytes_its_rate_and_the_time_left(reference):
    said = []

    async def watch():
        while True:
            await asyncio.sleep(5)
            said.append(world.engine.dispatcher.progress.obstacle() or "")

    with simulated(reference, 0, workers=1) as (world, run):
        world.workers[0].line.megabits = 4
        run(watch())

    for verb in ("downloading", "uploading"):
        pattern = (
            rf"client north on worker \w+ \({verb}, (\S+) MB of 20.0 MB at (\S+) kB/s, 0:(\d+) left"
        )
        done, rate, left = map(float, re.findall(pattern, "\n".join(said))[-2])
        assert rate == pytest.approx(500, rel=0.2)
        assert left == pytest.approx((20 - done) / 0.5, abs=4)


def test_an_upload_goes_on_where_a_killed_coordinator_had_it(reference):
    async def kill_in_mid_upload():
        while line.moved["up"] < 0.7 * MODEL_BYTES:
            await asyncio.sleep(0.5)
        await world.coordinator.kill(3)
        await line.reset()
        world.broker.wipe()

    with simulated(reference, 0, workers=1) as (world, run):
        (line := world.workers[0].line).megabits = 4
        run(kill_in_mid_upload())

    assert reference.job.bits == reference.bits
    assert line.moved["up"] < 1.15 * MODEL_BYTES
