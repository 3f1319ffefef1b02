import asyncio

import pytest
from structlog.testing import capture_logs

from support.jobs import BallastJob, PuppetJob
from support.processes import until
from support.proxy import Proxy


@pytest.mark.parametrize(
    "wipe", [pytest.param(False, marks=pytest.mark.slow), True], ids=["restarted", "wiped"]
)
async def test_a_worker_trains_on_through_the_brokers_death(tmp_path, fleet, wipe):
    broker = await fleet.broker()
    job = PuppetJob(tmp_path, sizes=[33])
    job.tell(0, "wait", once=True)
    (worker,) = await fleet.workers(broker.url, 1)
    running = asyncio.create_task(job.run(broker=broker.url))
    await until(lambda: job.steps(0))

    await broker.kill(wipe=wipe)
    job.release()
    await until(lambda: len(job.steps(0)) == 5)
    await broker.start()
    await running

    assert len(job.steps(0)) == 2 * 5
    assert worker.events("broker lost; reconnecting")
    assert job.bits == await job.unbroken()
    assert broker.queues() == ["tasks.pool"]


@pytest.mark.slow
async def test_workers_may_start_first_and_a_queue_killed_at_birth_is_mended(tmp_path, fleet):
    broker = await fleet.broker()
    await broker.kill()
    worker = fleet.worker(broker.url)
    await worker.logs("waiting for the broker")
    await broker.start()
    job = PuppetJob(tmp_path)

    # RabbitMQ does not save all of a new quorum queue at once.
    with capture_logs() as logs:
        running = asyncio.create_task(job.run(broker=broker.url))
        await until(lambda: any(line["event"] == "connected" for line in logs))
    await broker.kill()
    await broker.start()
    await running

    assert job.bits == await job.unbroken()


async def test_a_resumed_run_waits_for_a_broker_that_is_down(tmp_path, fleet, unused_tcp_port):
    job = await PuppetJob(tmp_path).run()

    run = fleet.run(job, "--set=rounds=3", f"--broker=amqp://127.0.0.1:{unused_tcp_port}/")

    assert str(unused_tcp_port) in (await run.logs("waiting for the broker"))["broker"]
    assert not run.has_ended()


@pytest.mark.parametrize(
    ("side", "limit"),
    [
        ("worker", "limit_up"),
        ("coordinator", "limit_up"),
        pytest.param("worker", "limit_down", marks=pytest.mark.slow),
        pytest.param("coordinator", "limit_down", marks=pytest.mark.slow),
    ],
)
async def test_a_connection_cut_in_mid_transfer_is_made_again(tmp_path, url, fleet, side, limit):
    job = BallastJob(tmp_path, megabytes=30, rounds=2)
    async with Proxy(url, **{limit: 10e6}) as proxy:
        fleet.worker(proxy.url if side == "worker" else url)
        running = asyncio.create_task(job.run(broker=url if side == "worker" else proxy.url))
        await proxy.choked.wait()
        proxy.cut()
        await running

    assert job.is_exact()


@pytest.mark.slow
async def test_a_memory_alarm_is_reported_and_outlasted(tmp_path, fleet):
    broker = await fleet.broker()
    job = PuppetJob(tmp_path)
    job.tell(1, "wait", once=True)
    fleet.worker(broker.url)
    run = fleet.run(job, "--broker", broker.url)
    await until(lambda: job.steps(1))

    broker.control("set_vm_memory_high_watermark", "absolute", "1MB")
    job.release()
    await until(lambda: "memory or disk alarm" in run.stderr)
    await run.logs("broker lost; reconnecting")
    broker.control("set_vm_memory_high_watermark", "0.6")

    await run.succeeds()
    assert job.bits == await job.unbroken()


async def test_a_silent_half_minute_outlasts_heartbeat_and_acknowledgement_timeouts(
    tmp_path, fleet
):
    broker = await fleet.broker(
        settings="consumer_timeout = 4000", advanced="[{rabbit, [{channel_tick_interval, 500}]}]."
    )
    if broker.control("version").startswith("3."):
        pytest.skip("RabbitMQ 3 has no acknowledgement timeout for each queue")
    assert "4000" in broker.control("eval", "application:get_env(rabbit, consumer_timeout).")
    url = f"{broker.url}?heartbeat=2"
    job = PuppetJob(tmp_path, sizes=[8], rounds=1)
    job.tell(0, "spin 30")
    workers = await fleet.workers(url, 2)

    with capture_logs() as logs:
        await job.run(broker=url)

    assert len(job.steps(0)) == 1
    assert job.history[0]["clients"] == ["0"]
    everything = logs + [line for worker in workers for line in worker.events()]
    assert not [
        line for line in everything if "warning" in (line.get("log_level"), line.get("level"))
    ]


@pytest.mark.slow
async def test_a_local_run_replaces_its_own_broker_and_worker(tmp_path, fleet):
    job = PuppetJob(tmp_path)
    job.tell(1, "wait", once=True)
    run = fleet.run(job, "--broker=local", "--workers=1", "--device=cpu")
    ((worker, _),) = await until(lambda: job.steps(1))

    victims = [p for p in run.descendants() if p.pid == worker or p.name().startswith("beam")]
    for victim in victims:
        victim.kill()

    await run.succeeds()
    assert len(victims) == 2
    assert job.bits == await job.unbroken()
