"""Losing one node of three, by a kill or a partition: the coordinator's, with its inbox."""

import asyncio

import pytest

from support.jobs import BallastJob, PuppetJob
from support.processes import until
from support.three_nodes import ThreeNodes

pytestmark = pytest.mark.slow


def held_job(folder):
    job = PuppetJob(folder, rounds=3)
    job.tell(1, "wait", once=True)
    return job


@pytest.mark.parametrize("lost", [0, 1], ids=["with the workers", "without"])
async def test_a_run_survives_the_loss_of_its_node(tmp_path, fleet, lost):
    job = held_job(tmp_path / "job")
    async with ThreeNodes(tmp_path) as nodes:
        workers = await fleet.workers(",".join(nodes.urls), 2)
        address = ",".join(nodes.urls[lost:] + nodes.urls[:lost])
        running = asyncio.create_task(job.run(broker=address))
        await until(lambda: job.steps(1))
        await nodes.until_dispensable(lost)

        nodes.kill(lost)
        job.release()
        await running

        assert job.bits == await job.unbroken()
        without = BallastJob(tmp_path / "without", megabytes=10)
        assert (await without.run(broker=address)).is_exact()
        await nodes.start(lost)
        returned = BallastJob(tmp_path / "returned", megabytes=10)
        assert (await returned.run(broker=address)).is_exact()
        assert not any(worker.has_ended() for worker in workers)


async def test_the_service_and_its_callers_survive_the_loss_of_their_node(tmp_path, fleet):
    job = held_job(tmp_path / "job")
    async with ThreeNodes(tmp_path) as nodes:
        address = ",".join(nodes.urls)
        fleet.start("coordinator", "--state", tmp_path / "state", FEDQ_BROKER=address)
        fleet.worker(address)
        submit = fleet.start("submit", job.file, "--watch", "--timeout=200", FEDQ_BROKER=address)
        await until(lambda: job.steps(1))
        await nodes.until_dispensable(0)

        nodes.kill(0)
        job.release()
        await submit.succeeds()

        run = submit.stdout.split()[0]
        await fleet.start("export", run, "--out", job.out, FEDQ_BROKER=address).succeeds()
    assert job.bits == await job.unbroken()


@pytest.mark.parametrize("cut_off", [0, 1], ids=["with the workers", "without"])
async def test_a_run_moves_to_the_majority_when_its_node_is_cut_off(tmp_path, fleet, cut_off):
    job = held_job(tmp_path / "job")
    async with ThreeNodes(tmp_path) as nodes:
        workers = await fleet.workers(",".join(nodes.urls), 2)
        address = ",".join(nodes.urls[cut_off:] + nodes.urls[:cut_off])
        run = fleet.run(job, "--broker", address)
        await until(lambda: job.steps(1))
        await nodes.until_dispensable(cut_off)

        await nodes.partition(cut_off)
        job.release()
        await run.succeeds(300)

        assert await nodes.peers_of(cut_off) == 0
        assert job.bits == await job.unbroken()
        await nodes.heal(cut_off)
        healed = BallastJob(tmp_path / "healed", megabytes=10)
        assert (await healed.run(broker=address)).is_exact()
        assert not any(worker.has_ended() for worker in workers)
