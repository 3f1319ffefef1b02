"""The broker and the workers that `fedq run` starts for a job, and takes away after it."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import structlog

from fedq._broker.node import running_node
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.files import scratch_folder
from fedq_common.transport.interface import LinkLost, Transport
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import unreachable
from fedq_protos.job import LOSSES, Job
from fedq_protos.names import POOL
from fedq_worker.trainer.devices import choose_device
from fedq_worker.worker import Worker, WorkerSettings

log = structlog.get_logger()

LOCAL = "local"
_STOP_SECONDS = 10
_START_ATTEMPTS = 3


@dataclass(frozen=True)
class CrewSettings:
    broker: str | None
    workers: int | None
    device: str
    log_level: str

    @property
    def worker_count(self) -> int:
        return {None: 1, LOCAL: 2}.get(self.broker, 0) if self.workers is None else self.workers

    def lasting_transport(self) -> Transport | None:
        """To a broker that is there before this command and after it."""
        return RabbitTransport(self.broker) if self.broker and self.broker != LOCAL else None

    async def check(self, *, resuming: bool) -> None:
        """A resumed run waits for its broker, which may be recovering from the same fault."""
        if self.worker_count:
            choose_device(self.device)
        elif self.broker in (None, LOCAL):
            raise InvalidInput("--workers 0 needs a --broker URL, through which others can join")
        elif self.device != "auto":
            raise InvalidInput(
                "--device is for workers that this command starts; add --workers N, "
                "or give the option to `fedq worker`"
            )
        if (transport := self.lasting_transport()) and not resuming:
            try:
                await (await transport.worker_link(POOL)).close()
            except LinkLost as error:
                raise InvalidInput(unreachable(transport.address, error)) from error


class Crew:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.duties: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self.warm: list[asyncio.Event] = []

    async def support(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Do the work, from when every worker is warm, so that start-up counts toward no round."""

        async def when_warm() -> None:
            for event in self.warm:
                await event.wait()
            await work()

        await race(when_warm(), *(duty() for duty in self.duties))


@asynccontextmanager
async def assemble(settings: CrewSettings, job: Job, folder: Path) -> AsyncIterator[Crew]:
    trusted = [name for name in (job.model.factory, job.train.loss) if name not in LOSSES]
    if settings.broker is None:
        yield _embedded(settings, trusted)
        return
    async with AsyncExitStack() as resources:
        url, node = settings.broker, None
        if url == LOCAL:
            scratch = resources.enter_context(scratch_folder("fedq-broker-"))
            node = await resources.enter_async_context(running_node(scratch))
            url = node.url
        crew = Crew(RabbitTransport(url))
        if node:
            crew.duties.append(node.restart_when_stopped)
        for _ in range(settings.worker_count):
            worker = _WorkerProcess(url, settings, trusted, folder)
            crew.duties.append(worker.keep_running)
            crew.warm.append(worker.warm)
        yield crew


def _embedded(settings: CrewSettings, trusted: list[str]) -> Crew:
    crew = Crew(MemoryTransport())
    each = WorkerSettings(
        device=settings.device,
        allow=trusted,
        log_level=settings.log_level,
        in_process=settings.workers is None,
    )
    for _ in range(settings.worker_count):
        worker = Worker(crew.transport, each)
        crew.duties.append(worker.serve)
        crew.warm.append(worker.warm)
    return crew


class _WorkerProcess:
    def __init__(self, url: str, settings: CrewSettings, trusted: list[str], folder: Path) -> None:
        self.warm = asyncio.Event()
        self._command = [
            *(sys.executable, "-P", "-m", "fedq", "worker", "--lifeline"),
            *(f"--device={settings.device}", f"--log-level={settings.log_level}"),
            *(f"--allow={name}" for name in trusted),
            f"--path={folder}",
        ]
        # Not an argument, which every user of the machine could read.
        self._environment = os.environ | {"FEDQ_BROKER": url}

    async def keep_running(self) -> NoReturn:
        failed_starts = 0
        while failed_starts < _START_ATTEMPTS:
            failed_starts = 0 if await self._run_once() else failed_starts + 1
            log.warning("a worker stopped; starting another")
        raise RunFailed("workers keep stopping as they start; their output above says why")

    async def _run_once(self) -> bool:
        """Whether the worker got as far as being warm."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=theirs.fileno(), env=self._environment, start_new_session=True
            )
        inbound, lifeline = await asyncio.open_unix_connection(sock=ours)
        try:
            if started := bool(await inbound.read(1)):
                self.warm.set()
            await process.wait()
            return started
        finally:
            lifeline.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
