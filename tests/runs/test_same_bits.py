"""Who trains, where and in what order changes the time a run takes, and nothing else."""

import asyncio

import pytest
from structlog.testing import capture_logs

from support.jobs import Job, PuppetJob
from support.processes import until

STATEFUL = {"optimizer": "adam", "keep_optimizer_state": True}
SIZES = [20, 33, 12, 9, 16, 25, 8, 11]


def trainers_of(job):
    return {pid for client in range(len(job.clients)) for pid, _ in job.steps(client)}


async def test_embedded_or_through_rabbitmq_with_one_three_or_four_workers(tmp_path, url, fleet):
    def job(name):
        tables = {"train": STATEFUL, "round": {"fraction": 0.5}, "data": {"test": "test.npz"}}
        return PuppetJob(tmp_path / name, SIZES, rounds=4, **tables)

    embedded = await job("embedded").run()
    first, second = (record["clients"] for record in embedded.history[:2])
    assert len(first) == 4

    workers = await fleet.workers(url, 1)
    assert (await job("one").run(broker=url)).bits == embedded.bits

    # Two workers are held up in round 2, so only a third that joins can go on with it.
    three, held = job("three"), sorted(set(second) - set(first))[:2]
    assert len(held) == 2
    for client in held:
        three.tell(client, "wait", once=True)
    workers += await fleet.workers(url, 1)
    running = asyncio.create_task(three.run(broker=url))
    await until(lambda: all(map(three.steps, held)))
    workers += await fleet.workers(url, 1)
    await until(lambda: workers[-1].events("task started"))
    three.release()
    assert (await running).bits == embedded.bits

    # The first client's result comes after those of all the others.
    four = job("four")
    four.tell(first[0], "wait", once=True)
    workers += await fleet.workers(url, 1)
    running = asyncio.create_task(four.run(broker=url))
    await until(lambda: len(list((four.out / "state" / "spool").glob("train-*.result"))) == 3)
    four.release()
    assert (await running).bits == embedded.bits
    assert trainers_of(four) == {worker.pid for worker in workers}


async def test_any_number_of_clients_per_task(tmp_path):
    async def run(name, **grouping):
        job = Job(tmp_path / name, SIZES[:7], "noisy", rounds=3, train=STATEFUL, round=grouping)
        return await job.run()

    singly = await run("1", clients_per_task=1)
    grouped = [await run(str(size), clients_per_task=size) for size in (2, 4, 16)]

    for job in (*grouped, await run("chosen")):
        assert job.bits == singly.bits
    uploaded = [job.history[0]["bytes_up"] for job in (singly, *grouped)]
    assert uploaded == sorted(set(uploaded), reverse=True)


async def test_another_seed_gives_other_clients_and_another_model(tmp_path):
    jobs = [Job(tmp_path / str(n), SIZES, seed=n, round={"fraction": 0.5}) for n in (0, 1)]

    one, other = [await job.run() for job in jobs]

    assert [r["clients"] for r in one.history] != [r["clients"] for r in other.history]
    assert one.bits[0] != other.bits[0]


async def test_weights_are_published_once_however_many_workers_read_them(tmp_path, wiretap):
    job = PuppetJob(tmp_path, [8, 8], rounds=1)
    job.tell(0, "wait")
    job.tell(1, "wait")

    running = asyncio.create_task(job.run(workers=2))
    await until(lambda: job.steps(0) and job.steps(1))
    job.release()
    await running

    one_copy = (job.out / "model.safetensors").stat().st_size
    assert wiretap.streamed == job.history[0]["bytes_down"] == pytest.approx(one_copy, rel=0.1)
    assert job.bits == await job.unbroken()


async def test_data_is_loaded_once_with_the_result_of_a_worker_that_reloads(tmp_path, url, fleet):
    cached, reloaded = (Job(tmp_path / name, [20, 12], rounds=10) for name in "ab")
    worker = fleet.worker(url, "--cache-mb=0")

    with capture_logs() as logs:
        await cached.run()
    await reloaded.run(broker=url)

    assert sorted(line["rows"] for line in logs if line["event"] == "data loaded") == [12, 20]
    assert len(worker.events("data loaded")) >= 2 * 10
    assert cached.bits == reloaded.bits
