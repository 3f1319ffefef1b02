"""A long embedded run takes idle cores unasked."""

import asyncio
import math
import os

import pytest

from fedq import _more_workers
from fedq._more_workers import Spare, workers_to_add
from fedq._run.command import run_job
from fedq._run.job_file import load_job
from fedq._run.local_cluster import ClusterSettings
from fedq_common.errors import RunFailed
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.monitoring.outlook import Outlook, Outlooks
from fedq_worker import supervisor
from fedq_worker.worker import Worker, WorkerSettings
from support.jobs import PuppetJob
from support.processes import until

LONG = Outlook(seconds_a_round=10, rounds_left=10, most_workers=100, threads_a_worker=1)
IDLE = Spare(cores=63, processes=1000, coordinator=0.9)


@pytest.mark.parametrize(
    ("outlook", "workers", "spare", "added"),
    [
        (LONG, 1, IDLE, 3),
        (LONG, 4, IDLE, 12),
        (LONG._replace(rounds_left=0.4), 1, IDLE, 0),
        (LONG._replace(seconds_a_round=0.06, rounds_left=1000), 1, IDLE, 0),
        (LONG._replace(most_workers=2), 1, IDLE, 1),
        (LONG._replace(threads_a_worker=4), 1, IDLE._replace(cores=7), 1),
        (LONG, 1, IDLE._replace(cores=0.8), 1),
        (LONG, 1, IDLE._replace(cores=0.3), 0),
        (LONG, 1, IDLE._replace(processes=1.9), 0),
        (LONG, 4, IDLE._replace(coordinator=0.1), 0),
    ],
)
def test_workers_are_added_only_with_work_cores_and_memory_for_them(outlook, workers, spare, added):
    assert workers_to_add(outlook, workers, spare) == added


async def test_the_machine_is_measured_within_what_it_has():
    spare = await _more_workers.watch_the_machine()

    assert 0 <= spare.cores < os.cpu_count() + 1
    assert 0 < spare.coordinator <= 1
    assert _more_workers.cores_allowed() == 1  # As the tests' environment limits it.


@pytest.fixture
def _one_idle_core(monkeypatch):
    async def watch():
        await asyncio.sleep(0.02)
        return IDLE._replace(cores=1)

    monkeypatch.setattr(_more_workers, "watch_the_machine", watch)
    monkeypatch.setattr(_more_workers, "cores_allowed", lambda: 2)
    monkeypatch.setattr(_more_workers, "_SHORTEST_RUN_SECONDS", 0)
    monkeypatch.setattr(_more_workers, "_GROWING_SECONDS", math.inf)


async def run_held_until(job, condition):
    """Client 0 holds the first worker up meanwhile."""
    job.tell(0, "wait")
    settings = ClusterSettings(None, None, "cpu", "warning", may_grow=True)
    running = asyncio.create_task(run_job(load_job(job.file, []), job.file, job.out, settings))
    try:
        await until(lambda: job.steps(0) and condition())
    finally:
        job.release()
        await running


@pytest.mark.processes
@pytest.mark.usefixtures("_one_idle_core")
async def test_an_added_worker_takes_clients_and_changes_no_bit(tmp_path):
    job = PuppetJob(tmp_path)

    await run_held_until(job, lambda: job.steps(2))

    # A step notes its process's parent, and the added trainer is a child of this one.
    assert {pid for client in range(3) for pid, _ in job.steps(client)} == {
        os.getpid(),
        os.getppid(),
    }
    assert job.bits == await job.unbroken()


@pytest.mark.usefixtures("_one_idle_core")
async def test_a_worker_that_cannot_start_is_done_without(tmp_path, monkeypatch):
    tries = []

    async def fail(self, connection):
        connection.close()
        tries.append(self)
        raise RunFailed("no more processes")

    monkeypatch.setattr(supervisor._Process, "start", fail)
    job = PuppetJob(tmp_path)

    await run_held_until(job, lambda: tries)

    assert len(tries) == 1
    assert job.bits == await job.unbroken()


@pytest.mark.parametrize(
    "tables", [{"strategy": {"name": "fed_buff"}}, {"round": {"deadline": 600}}], ids=str
)
@pytest.mark.usefixtures("_one_idle_core")
async def test_none_is_added_where_the_order_of_arrival_counts(tmp_path, monkeypatch, tables):
    seen = []
    monkeypatch.setattr(_more_workers, "workers_to_add", lambda outlook, *_: seen.append(outlook))

    await run_held_until(PuppetJob(tmp_path, **tables), lambda: seen)

    assert {outlook.most_workers for outlook in seen} == {1}


@pytest.mark.usefixtures("_one_idle_core")
async def test_added_workers_leave_with_their_run(monkeypatch):
    """Or a later run whose order of arrival counts would have them too."""
    serving, outlooks = [], Outlooks()

    async def serve(self):
        serving.append(self)
        try:
            await asyncio.Event().wait()
        finally:
            serving.remove(self)

    monkeypatch.setattr(Worker, "serve", serve)
    adding = asyncio.create_task(
        _more_workers.add_workers_while_useful(MemoryTransport(), WorkerSettings(), outlooks)
    )
    for _ in range(2):
        with outlooks.including(lambda: LONG):
            await until(lambda: serving)
        await until(lambda: not serving)
    adding.cancel()
    await asyncio.wait([adding])

    assert adding.cancelled()
