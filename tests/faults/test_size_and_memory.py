import asyncio
from pathlib import Path

import numpy as np
import pytest

from support.jobs import BallastJob, Job
from support.processes import until


@pytest.mark.parametrize(
    ("megabytes", "pieces"),
    [
        (83, 3),
        pytest.param(550, 3, marks=pytest.mark.slow),
        pytest.param(2200, 1, marks=[pytest.mark.slow, pytest.mark.timeout(1200)]),
    ],
)
async def test_a_large_model_crosses_a_default_broker_bit_for_bit(
    tmp_path, url, fleet, megabytes, pieces
):
    job = BallastJob(tmp_path, megabytes, pieces)
    fleet.worker(url)

    await fleet.run(job, "--broker", url).succeeds(1000)

    assert job.is_exact()
    assert job.history[0]["bytes_up"] == 2 * job.history[0]["bytes_down"] > 2e6 * megabytes - 100


def disk_use(folder):
    sizes = []
    for path in Path(folder).rglob("*"):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            continue
    return sum(sizes)


@pytest.mark.parametrize(
    ("clients", "rounds"),
    [
        pytest.param(100, 100, id="many clients"),
        pytest.param(2, 200, id="long"),
    ],
)
@pytest.mark.timeout(900)
@pytest.mark.slow
async def test_disk_broker_and_memory_stay_flat(tmp_path, fleet, clients, rounds):
    # The model is 1 MB, so keeping any one thing a round would outgrow the allowances.
    job = Job(tmp_path, [2 * clients], "small_cnn", rounds=rounds + 5, data={"clients": clients})
    job.change(
        train={"keep_optimizer_state": clients == 2, "optimizer": "adam" if clients == 2 else "sgd"}
    )
    (scratch := tmp_path / "scratch").mkdir()
    broker = await fleet.broker()
    worker = fleet.worker(broker.url, TMPDIR=str(scratch))
    run = fleet.run(job, "--broker", broker.url)

    async def measure(after):
        """The least of three rounds, since what is in flight comes and goes."""
        readings = []
        for number in range(after, after + 3):
            await until(lambda number=number: len(job.history) >= number, 250)
            memory = [run.process, worker.process, worker.descendants()[0], broker.erlang]
            disks = [job.out / "state", scratch, broker.folder / "data"]
            readings.append(
                [each.memory_info().rss for each in memory] + list(map(disk_use, disks))
            )
        return np.min(readings, axis=0)

    early, late = await measure(after=10), await measure(after=rounds)
    await run.succeeds()

    names = ["coordinator", "worker", "trainer", "broker", "state", "worker disk", "broker disk"]
    growth = dict(zip(names, ((late - early) / 1e6).round(1).tolist(), strict=True))
    print(f"growth in MB from round 10 to round {rounds}: {growth}")
    assert max(growth.values()) < 0.5 * (rounds - 10), growth
    assert broker.queues() == ["tasks.pool"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_a_workers_memory_stays_flat_over_ten_thousand_rounds(tmp_path, url, fleet):
    job = Job(tmp_path, [8], rounds=10_100)
    worker = fleet.worker(url)
    fleet.run(job, "--broker", url)

    async def megabytes_after(rounds):
        while len(job.history) < rounds:
            await asyncio.sleep(2)
        processes = worker.process, worker.descendants()[0]
        return np.array([each.memory_info().rss / 1e6 for each in processes])

    growth = -await megabytes_after(100) + await megabytes_after(10_000)

    print(f"the worker and its trainer grew by {growth.round(1)} MB")
    assert growth.max() < 5
