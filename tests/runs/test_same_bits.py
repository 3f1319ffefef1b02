"""Who trains, where and in what order changes the time a run takes, and nothing else."""

import asyncio

import pytest
from structlog.testing import capture_logs

from support.jobs import Job, PuppetJob
from support.processes import until

STATEFUL = {"optimizer": "adam", "keep_optimizer_state": True}
SIZES = [20, 33, 12, 9, 16, 25, 8, 11]


def assert_weights_were_published_once(job):
    one_copy = pytest.approx((job.out / "model.safetensors").stat().st_size, rel=0.1)
    assert [record["bytes_down"] for record in job.history] == [one_copy] * job.tables["rounds"]


@pytest.mark.usefixtures("_all_weights_streamed")
async def test_embedded_or_through_rabbitmq_with_one_three_or_four_workers(tmp_path, url, fleet):
    def job(name):
        tables = {"train": STATEFUL, "round": {"fraction": 0.5}, "data": {"test": "test.npz"}}
        return PuppetJob(tmp_path / name, SIZES, rounds=4, **tables)

    embedded = await job("embedded").run()
    first, second = (record["clients"] for record in embedded.history[:2])
    assert len(first) == 4

    # This worker keeps nothing from task to task, which may change no bit either.
    forgetful = fleet.worker(url, "--cache-mb=0")
    assert (await job("one").run(broker=url)).bits == embedded.bits
    assert len(forgetful.events("data streamed")) >= 4 * 4

    # Two workers are held up in round 2, so only a third that joins can go on with it.
    three, held = job("three"), sorted(set(second) - set(first))[:2]
    assert len(held) == 2
    for client in held:
        three.tell(client, "wait", once=True)
    await fleet.workers(url, 1)
    running = asyncio.create_task(three.run(broker=url))
    await until(lambda: all(map(three.steps, held)))
    await fleet.worker(url).logs("model built")
    three.release()
    assert (await running).bits == embedded.bits
    assert_weights_were_published_once(three)

    # The first client's result comes after those of all the others.
    four = job("four")
    four.tell(first[0], "wait", once=True)
    await fleet.workers(url, 1)
    running = asyncio.create_task(four.run(broker=url))
    await until(lambda: len(list((four.out / "state" / "spool").glob("train-*.result"))) == 3)
    four.release()
    assert (await running).bits == embedded.bits
    assert_weights_were_published_once(four)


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


async def test_the_bytes_said_to_be_published_are_those_that_were(tmp_path, wiretap):
    job = await Job(tmp_path, args={"width": 100}, round={"clients_per_task": 1}).run()

    assert wiretap.published == sum(
        record["bytes_down"] + record.get("bytes_data", 0) for record in job.history
    )
    assert_weights_were_published_once(job)


@pytest.mark.slow
@pytest.mark.usefixtures("_all_weights_streamed")
async def test_two_trainer_processes_with_no_broker_share_one_copy(tmp_path, wiretap):
    job = PuppetJob(tmp_path, [8, 8], rounds=1)
    job.tell(0, "wait")
    job.tell(1, "wait")

    running = asyncio.create_task(job.run(workers=2))
    await until(lambda: job.steps(0) and job.steps(1))
    job.release()
    await running

    assert wiretap.published == job.history[0]["bytes_down"]
    assert_weights_were_published_once(job)
    assert job.bits == await job.unbroken()


async def test_a_clients_data_is_loaded_once_and_not_once_a_round(tmp_path):
    with capture_logs() as logs:
        await Job(tmp_path, [20, 12], rounds=10).run()

    assert sorted(line["rows"] for line in logs if line["event"] == "data loaded") == [12, 20]
