"""Faults too rare or too brief to provoke from outside, injected into real parts."""

import asyncio
import errno
import shutil

import pytest

from fedq_common.concurrency import race
from fedq_common.errors import RunFailed
from fedq_common.transport import memory
from fedq_common.transport.interface import Gone, LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from fedq_coordinator.dispatch.retries import Retries
from fedq_protos.reports import Failed
from fedq_worker.supervisor import Supervisor
from fedq_worker.trainer_protocol import Setup
from fedq_worker.transfers import Download
from fedq_worker.worker import Worker
from support.jobs import Job, PuppetJob, trusting
from support.processes import until


@pytest.mark.processes
async def test_a_hung_thread_that_wakes_does_not_disturb_the_trainer_after_it(tmp_path):
    job = PuppetJob(tmp_path, sizes=[80], rounds=1, round={"stall_timeout": 2})
    job.tell(0, "wait", once=True)
    running = asyncio.create_task(job.run())
    await until(lambda: job.steps(0))
    job.tell(0, "sleep 0.2")
    await until(lambda: len(job.steps(0)) > 1)

    job.release()
    await running

    assert job.bits == await job.unbroken()


async def test_a_worker_with_a_full_disk_leaves_its_tasks_to_the_others(
    tmp_path, url, fleet, monkeypatch
):
    refused = []

    async def no_room(download):
        refused.append(download)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Download, "complete", no_room)
    job = PuppetJob(tmp_path, sizes=[8, 8], rounds=1)
    for client in (0, 1):
        job.tell(client, "wait")
    await fleet.workers(url, 1)
    broken = Worker(RabbitTransport(url), trusting("cpu"))

    async def release_after_many_refusals():
        await until(lambda: len(refused) > 5)
        job.release()
        await asyncio.Future()

    await race(job.run(broker=url), broken.serve(), release_after_many_refusals())

    assert job.history[0]["clients"] == ["0", "1"]


def test_a_refusal_is_final_only_after_all_workers_have_made_it_for_a_while():
    retries, refusal = Retries(refusal_patience=5), Failed(reason="no", cause="refusal")
    # The able worker is missing from the count at 10, back at 11, and gone for good from 12.
    counts = {0: 2, 10: 1, 11: 2, 12: 1, 16: 1, 17: 1}

    verdicts = [retries.final(refusal, "strict", workers, now) for now, workers in counts.items()]

    assert verdicts == [None] * 5 + [refusal]


async def test_a_stream_that_refuses_a_chunk_is_replaced(tmp_path, monkeypatch):
    expected, append = await Job(tmp_path / "a").run(), memory._CoordinatorLink.append

    async def refuse_once(link, stream, body):
        monkeypatch.setattr(memory._CoordinatorLink, "append", append)
        raise Gone(stream)

    monkeypatch.setattr(memory._CoordinatorLink, "append", refuse_once)

    assert (await Job(tmp_path / "b").run()).bits == expected.bits


async def test_a_missing_queue_loses_the_link_for_every_call_beside_it(url):
    link = await RabbitTransport(url).coordinator_link("beside", ["pool"])
    calls = (
        link.queue_stats("undeclared"),
        link.create_stream("model.never"),
        link.delete_stream("none"),
    )

    errors = await asyncio.gather(*calls, return_exceptions=True)
    await link.close()

    assert isinstance(errors[0], LinkLost)
    assert not any(isinstance(error, Gone) for error in errors)
    link = await RabbitTransport(url).coordinator_link("beside", ["pool"])
    await link.delete_stream("model.never")
    await link.close()


async def test_a_blob_deleted_from_under_a_run_is_an_error(tmp_path):
    job = PuppetJob(tmp_path)
    job.tell(0, "wait")
    running = asyncio.create_task(job.run())
    await until(lambda: job.steps(0))

    shutil.rmtree(job.out / "state" / "blobs")
    job.release()

    with pytest.raises(RunFailed, match=r"blobs/\w+ is missing"):
        await running


@pytest.mark.processes
async def test_a_trainer_whose_start_was_interrupted_is_started_afresh(tmp_path):
    setup = Setup(device="cpu", cache_bytes=0, scratch=str(tmp_path), log_level="error")
    supervisor = Supervisor(setup, in_process=False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(supervisor.ready(), 0.2)

    environment = await supervisor.ready()
    await supervisor.stop()

    assert environment.device.startswith("cpu")
