import asyncio
import signal

import aio_pika
import msgpack
import pytest
from structlog.testing import capture_logs

from fedq_common.errors import RunFailed
from fedq_coordinator.dispatch.dispatcher import inbox_of
from fedq_coordinator.dispatch.pending import MAX_LOST_WORKERS
from fedq_coordinator.dispatch.retries import MAX_CRASHES
from support.jobs import BallastJob, Job, PuppetJob
from support.processes import is_running, until
from support.proxy import Proxy


def reissues(logs):
    return [line["reason"] for line in logs if line["event"] == "task issued again"]


async def held_by(job, client, workers):
    ((pid, _),) = await until(lambda: job.steps(client))
    return next(worker for worker in workers if worker.pid == pid)


async def test_a_worker_killed_while_training_is_replaced_without_any_timeout(tmp_path, url, fleet):
    job = PuppetJob(tmp_path)
    job.tell(1, "wait", once=True)
    workers = await fleet.workers(url, 2)
    with capture_logs() as logs:
        running = asyncio.create_task(job.run(broker=url))
        victim = await held_by(job, 1, workers)
        trainers = victim.descendants()
        victim.kill()
        await running

    assert reissues(logs) == ["its worker died or lost the broker"]
    assert job.bits == await job.unbroken()
    await until(lambda: not any(map(is_running, trainers)))


@pytest.mark.parametrize("limit", ["limit_up", pytest.param("limit_down", marks=pytest.mark.slow)])
async def test_a_worker_killed_in_mid_transfer_leaves_no_trace(tmp_path, url, fleet, limit):
    job = BallastJob(tmp_path, megabytes=30)
    async with Proxy(url, **{limit: 10e6}) as proxy:
        victim = fleet.worker(proxy.url)
        running = asyncio.create_task(job.run(broker=url))
        await proxy.choked.wait()
        victim.kill()
        fleet.worker(url)
        await running

    assert job.is_exact()
    assert job.history[0]["clients"] == ["0", "1"]
    assert not list((job.out / "state" / "spool").iterdir())


async def test_a_frozen_workers_task_is_issued_again_and_counted_once(tmp_path, url, fleet):
    job = PuppetJob(tmp_path)
    job.tell(1, "wait", once=True)
    workers = await fleet.workers(url, 2)
    with capture_logs() as logs:
        running = asyncio.create_task(job.run(broker=url))
        sleeper = await held_by(job, 1, workers)
        sleeper.signal(signal.SIGSTOP)
        await until(lambda: len(job.steps(0)) == 3)
        # Its trainer finishes meanwhile. Round 2 is held open until the late result has come.
        job.tell(0, "sleep 0.3")
        job.release()
        await until(lambda: len(job.steps(0)) > 3)
        sleeper.signal(signal.SIGCONT)
        await running

    assert any("fell silent" in reason for reason in reissues(logs))
    assert len(job.steps(1)) == 3 * 5
    assert job.bits == await job.unbroken()


async def test_hung_and_crashed_trainers_are_replaced_by_their_worker(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, round={"stall_timeout": 4})
    job.tell(0, "wait", once=True)
    job.tell(2, "kill-trainer", once=True)
    (worker,) = await fleet.workers(url, 1)

    with capture_logs() as logs:
        await job.run(broker=url)

    assert reissues(logs) == [
        "training hung: no step ended in 4 s (stall_timeout)",
        "the trainer process died: Killed",
    ]
    assert len(worker.descendants()) == 1
    assert job.bits == await job.unbroken()


@pytest.mark.slow
async def test_a_task_that_kills_every_trainer_is_set_aside(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, rounds=1, round={"min_clients": 2})
    job.tell(1, "kill-trainer")
    fleet.worker(url)

    await job.run(broker=url)

    assert len(job.steps(1)) == MAX_CRASHES
    assert job.history[0]["clients"] == ["0", "2"]
    assert job.history[0]["left_out"][0]["reason"].startswith("set aside after 3 tries")


async def test_a_task_that_kills_every_worker_is_set_aside(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, sizes=[8])
    job.tell(0, "kill-worker")
    workers = await fleet.workers(url, MAX_LOST_WORKERS + 1)

    with pytest.raises(RunFailed, match="client 0: set aside: 5 workers died or froze"):
        await job.run(broker=url)

    assert sum(not worker.has_ended() for worker in workers) == 1


async def test_when_everyone_raises_the_run_shows_it_and_the_next_is_undisturbed(
    tmp_path, url, fleet
):
    job = PuppetJob(tmp_path)
    for client in range(3):
        job.tell(client, "raise")
    worker, run = fleet.worker(url), fleet.run(job, "--broker", url)

    assert await run.status() == 1
    message = run.stderr[run.stderr.index("Error: round 1 failed") :]
    assert 'raise ValueError(f"client {client} has a bad day")' in message
    assert "zoo.py" in message
    assert "fedq_worker" not in message

    trainer = worker.descendants()
    job.out = tmp_path / "next"  # Or a late result of the first run would count for this one.
    for client, order in enumerate(["out-of-memory", "", ""]):
        job.tell(client, order)
    with pytest.raises(RunFailed, match="OutOfMemoryError: CUDA out of memory"):
        await job.run(broker=url)

    job.tell(0, "")
    assert (await job.run(broker=url)).bits == await job.unbroken()
    assert worker.descendants() == trainer


async def test_on_sigterm_one_worker_hands_its_task_back_and_another_finishes(tmp_path, url, fleet):
    job = PuppetJob(tmp_path, sizes=[8], rounds=1)
    job.tell(0, "wait")
    with capture_logs() as logs:
        running = asyncio.create_task(job.run(broker=url))
        hasty = fleet.worker(url, "--grace=0.2")
        await until(lambda: job.steps(0))
        (patient,) = await fleet.workers(url, 1, "--grace=200")
        hasty.signal(signal.SIGTERM)
        await hasty.succeeds()

        await until(lambda: len(job.steps(0)) == 2)
        for process in (patient.process, *patient.descendants()):  # As a service manager does.
            process.terminate()
        await patient.logs("finishing the current task")
        job.release()
        await running
        await patient.succeeds()

    assert hasty.events("handing the task back")
    assert reissues(logs) == ["its worker handed it back as it stopped"]
    assert job.bits == await job.unbroken()


@pytest.mark.slow
async def test_a_refused_task_waits_for_a_worker_that_allows_it(tmp_path, url, fleet):
    job = Job(tmp_path, sizes=[8], rounds=1, model={"form": "recipe"})
    strict = fleet.start("worker", "--broker", url, "--device=cpu")

    with pytest.raises(RunFailed, match=r"--allow support\.zoo:mlp"):
        await job.run(broker=url)

    await fleet.workers(url, 1)
    await job.run("rounds=4", broker=url)
    assert len(job.history) == 4
    assert not strict.events("model built")


@pytest.mark.slow
async def test_another_version_of_the_model_is_refused_until_it_is_updated(tmp_path, url, fleet):
    source = "from torch import nn\nfrom activation import act\n"
    source += "def build(): return nn.Sequential(nn.Linear(6, 3), act())\n"
    job, site = Job(tmp_path, model={"factory": "versioned:build"}), tmp_path / "site"
    job.change(model={"form": "recipe"})
    site.mkdir()
    for folder in (tmp_path, site):
        (folder / "versioned.py").write_text(source)
        (folder / "activation.py").write_text("from torch.nn import Sigmoid as act\n")
    fleet.worker(url, "--allow=versioned:build", f"--path={site}")
    await job.run(broker=url)

    job.out = tmp_path / "edited"
    (tmp_path / "activation.py").write_text(edited := "from torch.nn import Tanh as act\n")
    with pytest.raises(RunFailed, match=r"\(activation, versioned\) differs from the job's"):
        await job.run(broker=url)

    (site / "activation.py").write_text(edited, newline="\r\n")
    remote = (await job.run(broker=url)).bits
    job.out = tmp_path / "embedded"
    assert remote == (await job.run()).bits


async def test_rubbish_on_either_queue_stops_no_process(tmp_path, url, fleet):
    job = PuppetJob(tmp_path)
    job.tell(0, "wait", once=True)
    (worker,) = await fleet.workers(url, 1)
    with capture_logs() as logs:
        running = asyncio.create_task(job.run(broker=url))
        await until(lambda: job.steps(0))
        run = worker.events("task started")[0]["run"]
        inbox = inbox_of(run, job.out / "state")
        newer = msgpack.packb({"v": 2, "type": "Task", "id": "newer", "inbox": inbox})
        async with await aio_pika.connect(url) as connection:
            channel = await connection.channel()
            up = await channel.get_exchange("up.pool")
            for body in (b"", b"\xc1 garbled", newer[:-3], newer, bytes(5 * 2**20)):
                await channel.default_exchange.publish(aio_pika.Message(body), "tasks.pool")
                await up.publish(aio_pika.Message(body), inbox)
        job.release()
        await running

    assert job.bits == await job.unbroken()
    assert sum(line["event"] == "unreadable message dropped" for line in logs) == 5
    assert len(worker.events("unreadable task dropped")) == 4
    assert "message version 2 is not the supported 1" in worker.events("task failed")[0]["reason"]
