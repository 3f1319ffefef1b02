"""The process behind an embedded connection: a service and its workers, with no broker.

Its argument is its settings, and its standard input a socket to the caller.
"""

import asyncio
import socket
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch

from fedq._api.embedded import LAST_WORDS, HostSettings, frame, read_frame
from fedq._more_workers import add_workers_while_useful
from fedq._worker import load_site
from fedq_common.concurrency import race, task_group
from fedq_common.errors import FedqError, InvalidInput
from fedq_common.files import scratch_folder
from fedq_common.logs import configure_logs
from fedq_common.transport.interface import Gone
from fedq_common.transport.memory import MemoryTransport
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.service.rpc import refusal_of
from fedq_coordinator.service.service import ServiceSettings, serve
from fedq_coordinator.tracking.tracker import tracking
from fedq_worker.trainer.pytorch.device_choice import devices_for
from fedq_worker.worker import Worker, WorkerSettings

_LOG_LEVEL = "error"
_ANSWER_SECONDS = 600
_STARTING_SECONDS = 0.01


async def host(settings: HostSettings, caller: socket.socket) -> None:
    inbound, outbound = await asyncio.open_unix_connection(sock=caller)
    transport = MemoryTransport(shares_shards=True)
    try:
        with ExitStack() as files:
            state = settings.state or files.enter_context(scratch_folder("fedq-service-")) / "state"
            cluster = _worker_settings(settings)
            sites = tuple(each.site.name for each in cluster if each.site.holds_own_data)
            workers = [Worker(transport, each) for each in cluster]
            service = ServiceSettings(Path(state), frozenset([transport.user]), sites, True)
            monitor = Monitor()
            async with tracking(settings.mlflow, hurry=True) as monitor.tracker:
                duties = [worker.serve() for worker in workers]
                if settings.workers is None and cluster[0].in_process:
                    duties.append(add_workers_while_useful(transport, cluster[0], monitor.outlooks))
                await race(
                    serve(transport, service, monitor),
                    _relay(transport, workers, inbound, outbound),
                    *duties,
                )
    except FedqError as error:
        outbound.write(frame(LAST_WORDS, refusal_of(error)))
        with suppress(ConnectionError):
            await inbound.read()


def _worker_settings(settings: HostSettings) -> list[WorkerSettings]:
    devices = cycle(available := devices_for(settings.device))
    usual = WorkerSettings(log_level=_LOG_LEVEL, capture=settings.capture)
    count = settings.workers or 1
    in_process = count == 1 and available == ["cpu"]
    pool = replace(usual, trusts=lambda run: True, in_process=in_process)
    cluster = [replace(pool, device=next(devices)) for _ in range(count)]
    for file in map(Path, settings.site_files):
        if not (site := load_site(file)).holds_own_data:
            raise InvalidInput(f"{file} does not name a private site")
        folders = (str(file.parent),)
        cluster.append(replace(usual, device=next(devices), site=site, import_folders=folders))
    return cluster


async def _relay(
    transport: MemoryTransport,
    workers: list[Worker],
    inbound: asyncio.StreamReader,
    outbound: asyncio.StreamWriter,
) -> None:
    """Pass calls on until the caller leaves."""
    link = await transport.caller_link()

    async def relay(ticket: int, body: bytes) -> None:
        for worker in workers:
            await worker.warm.wait()
        while not transport.is_served:  # Or the caller would wait for seconds to try again.
            await asyncio.sleep(_STARTING_SECONDS)
        with suppress(Gone, TimeoutError):  # The caller will send it again.
            outbound.write(frame(ticket, await link.call(body, _ANSWER_SECONDS)))

    with suppress(EOFError, ConnectionError):
        async with task_group() as relaying:
            while True:
                relaying.create_task(relay(*await read_frame(inbound)))


if __name__ == "__main__":
    _settings = HostSettings.model_validate_json(sys.argv[1])
    sys.path[:] = _settings.import_path
    configure_logs(_LOG_LEVEL)
    torch.set_num_threads(1)
    asyncio.run(host(_settings, socket.socket(fileno=0)))
