"""The broker and the workers that `fedq run` starts for a job, and takes away after it."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import structlog

from fedq._broker.node import running_node
from fedq._worker import load_site
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput, RunFailed
from fedq_common.files import scratch_folder
from fedq_common.transport.interface import LinkLost, Transport
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import unreachable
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
    site_files: tuple[Path, ...] = ()

    def posts(self, sites: list[str]) -> list[Path | None]:
        """For each worker to start for a job on these sites, its site's file. The pool has none."""
        if sites != [POOL]:
            return [*self.site_files] * (1 if self.workers is None else self.workers)
        usual = {None: 1, LOCAL: 2}.get(self.broker, 0)
        return [None] * (usual if self.workers is None else self.workers)

    def lasting_transport(self) -> Transport | None:
        """To a broker that is there before this command and after it."""
        return RabbitTransport(self.broker) if self.broker and self.broker != LOCAL else None

    async def check(self, sites: list[str], *, resuming: bool) -> None:
        """A resumed run waits for its broker, which may be recovering from the same fault."""
        self._check_sites(sites)
        if self.posts(sites):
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

    def _check_sites(self, sites: list[str]) -> None:
        here = {load_site(file).name: file for file in self.site_files}
        for name, file in here.items():
            if name not in sites or name == POOL:
                raise InvalidInput(f"--site {file}: the job has no private site named {name!r}")
        absent = [site for site in sites if site != POOL and site not in here]
        if absent and self.broker in (None, LOCAL):
            raise InvalidInput(
                f"no worker of site {absent[0]} could join; give the --broker URL that its "
                "workers use, or start them here with --site and its file"
            )
        if absent and self.workers and not here:
            raise InvalidInput("for private sites, --workers needs --site to say whose they are")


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
async def assemble(
    settings: CrewSettings, sites: list[str], run: str, folder: Path
) -> AsyncIterator[Crew]:
    """The pool's workers trust the run and import from `folder`. A site's follow its own file."""
    if settings.broker is None:
        yield _embedded(settings, settings.posts(sites))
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
        for file in settings.posts(sites):
            options = [f"--config={file}"] if file else [f"--trust={run}", f"--path={folder}"]
            worker = _WorkerProcess(url, settings, options)
            crew.duties.append(worker.keep_running)
            crew.warm.append(worker.warm)
        yield crew


def _embedded(settings: CrewSettings, posts: list[Path | None]) -> Crew:
    crew = Crew(MemoryTransport())
    for file in posts:
        each = WorkerSettings(
            device=settings.device,
            log_level=settings.log_level,
            in_process=settings.workers is None and len(posts) == 1,
        )
        if file:
            each = replace(
                each, site=load_site(file), import_folders=(str(file.absolute().parent),)
            )
        else:
            each = replace(each, trusts=lambda run: True)
        worker = Worker(crew.transport, each)
        crew.duties.append(worker.serve)
        crew.warm.append(worker.warm)
    return crew


class _WorkerProcess:
    def __init__(self, url: str, settings: CrewSettings, options: list[str]) -> None:
        self.warm = asyncio.Event()
        self._command = [
            *(sys.executable, "-P", "-m", "fedq", "worker", "--lifeline"),
            *(f"--device={settings.device}", f"--log-level={settings.log_level}"),
            *options,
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
