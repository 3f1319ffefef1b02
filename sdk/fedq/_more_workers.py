"""Putting idle cores to work for an embedded run that is long enough to repay starting them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple, NoReturn

import psutil
import structlog

from fedq_common.concurrency import in_thread, race, task_group
from fedq_common.errors import FedqError
from fedq_common.memory import available_memory
from fedq_common.transport.interface import Transport
from fedq_coordinator.monitoring.outlook import Outlook, Outlooks
from fedq_worker.stats import HasStats
from fedq_worker.worker import Worker, WorkerSettings

log = structlog.get_logger()

_LOOK_SECONDS = 0.5
# A new trainer takes about three seconds to import torch.
_SHORTEST_RUN_SECONDS = 5
# With less than this to do in a round, a worker costs the coordinator more than it saves.
_SHORTEST_SHARE_SECONDS = 0.05
# A few at a time, so that it shows when the coordinator has become the slowest part.
_GROWTH = 4
# Only early in a run, since a new worker imports the user's modules, which may be edited meanwhile.
_GROWING_SECONDS = 30
_BUSY_COORDINATOR = 0.7


class Spare(NamedTuple):
    """What the machine has left."""

    cores: float
    # In copies of this process, which holds a trainer with its model and data.
    processes: float
    # The share of a core that the event loop leaves unused.
    coordinator: float


def workers_wanted(outlook: Outlook, workers: int) -> int:
    if outlook.seconds_a_round * outlook.rounds_left < _SHORTEST_RUN_SECONDS:
        return workers
    with_enough_to_do = int(workers * outlook.seconds_a_round / _SHORTEST_SHARE_SECONDS)
    return min(outlook.most_workers, with_enough_to_do, _GROWTH * workers)


def workers_to_add(outlook: Outlook, workers: int, spare: Spare) -> int:
    if workers > 1 and spare.coordinator < 1 - _BUSY_COORDINATOR:
        return 0
    room = min(round(spare.cores) // outlook.threads_a_worker, int(spare.processes / 2))
    return max(0, min(workers_wanted(outlook, workers) - workers, room))


def _idle_seconds() -> float:
    process, times = psutil.Process(), psutil.cpu_times(percpu=True)
    ours = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    return sum(each.idle for core, each in enumerate(times) if core in ours)


async def watch_the_machine() -> Spare:
    idle, own, began = _idle_seconds(), time.thread_time(), time.monotonic()
    await asyncio.sleep(_LOOK_SECONDS)
    seconds = time.monotonic() - began
    return Spare(
        cores=(_idle_seconds() - idle) / seconds,
        processes=available_memory() / psutil.Process().memory_info().rss,
        coordinator=1 - (time.thread_time() - own) / seconds,
    )


def cores_allowed() -> int:
    """In a container with a CPU limit, the host's other cores look idle but cannot be had."""
    return int(import_module("joblib").cpu_count())


async def add_workers_while_useful(
    transport: Transport,
    first: WorkerSettings,
    outlooks: Outlooks,
    on_added: Callable[[HasStats], None] = lambda worker: None,
) -> NoReturn:
    """Beside one worker that trains in this process. They leave when no run is training."""

    def new_worker() -> Worker:
        on_added(worker := Worker(transport, replace(first, in_process=False)))
        return worker

    while True:
        await outlooks.some_run.wait()
        await race(_grow(outlooks, new_worker), outlooks.no_run.wait())


async def _grow(outlooks: Outlooks, new_worker: Callable[[], Worker]) -> bool:
    workers, until = 1, time.monotonic() + _GROWING_SECONDS
    async with task_group() as serving:
        while time.monotonic() < until:
            spare, count = await watch_the_machine(), 0
            for outlook in outlooks.now():
                if wanted := workers_to_add(outlook, workers, spare):
                    allowed = await in_thread(cores_allowed) // outlook.threads_a_worker
                    count = max(count, min(wanted, allowed - workers))
            if added := [new_worker() for _ in range(count)]:
                workers += count
                log.info("starting more workers on idle cores", workers=workers)
            for worker in added:
                serving.create_task(_serve(worker))
            for worker in added:
                await worker.warm.wait()
    return await outlooks.no_run.wait()


async def _serve(worker: Worker) -> None:
    try:
        await worker.serve()
    except (FedqError, OSError) as error:
        log.warning("going on without an added worker", reason=str(error))
        worker.warm.set()
