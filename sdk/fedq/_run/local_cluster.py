"""The broker and the workers that `fedq run` starts for a job, and takes away after it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from fedq._broker.node import Node
from fedq._broker.temporary import LOCAL, temporary_node
from fedq._more_workers import add_workers_while_useful
from fedq._run.watching import Watch
from fedq._worker import load_site
from fedq._worker_processes import WorkerProcess
from fedq_common.blob_store import open_blob_store
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.transport.interface import LinkLost, Transport
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import unreachable
from fedq_protos.names import POOL
from fedq_worker.trainer.pytorch.device_choice import devices_for, names_several
from fedq_worker.worker import Worker, WorkerSettings


@dataclass(frozen=True)
class ClusterSettings:
    """The options that say which broker to use, and which workers to start on which devices."""

    broker: str | None
    workers: int | None
    device: str
    log_level: str
    site_files: tuple[Path, ...] = ()
    blob_store: str | None = None
    capture: bool = True
    # Whether a lone worker in this process may be joined by others, on cores that are idle.
    may_grow: bool = False
    # The local broker, if it has been started ahead.
    node: Awaitable[Node] | None = None

    def site_files_of_workers(self, sites: list[str]) -> list[Path | None]:
        """For each worker to start for a job on these sites, its site's file. The pool has none."""
        if sites != [POOL]:
            return [file for file in self.site_files for _ in range(self._count(usual=1))]
        return [None] * self._count(usual={None: 1, LOCAL: 2}.get(self.broker, 0))

    def _count(self, *, usual: int) -> int:
        if self.workers is not None:
            return self.workers
        return len(devices_for(self.device)) if names_several(self.device) else usual

    def placements(self, sites: list[str]) -> list[tuple[Path | None, str]]:
        """Each post with its device. The workers take the devices in turn."""
        site_files_of_workers = self.site_files_of_workers(sites)
        return (
            list(zip(site_files_of_workers, cycle(devices_for(self.device))))
            if site_files_of_workers
            else []
        )

    async def transport_to(self, url: str) -> Transport:
        return RabbitTransport(url, await open_blob_store(self.blob_store))

    async def lasting_transport(self) -> Transport | None:
        """To a broker that is there before this command and after it."""
        return (
            await self.transport_to(self.broker) if self.broker and self.broker != LOCAL else None
        )

    async def check(self, sites: list[str], *, resuming: bool) -> None:
        """A resumed run waits for its broker, which may be recovering from the same fault."""
        self._check_sites(sites)
        if self.blob_store and sites != [POOL]:
            raise InvalidInput("--blob-store is for the pool; private sites use only the broker")
        if self.blob_store and not self.broker:
            raise InvalidInput(
                "--blob-store is a way around a broker; add --broker, or leave it out"
            )
        starts_workers = bool(self.placements(sites))
        if not starts_workers and self.broker in (None, LOCAL):
            raise InvalidInput("--workers 0 needs a --broker URL, through which others can join")
        if not starts_workers and (self.device != "auto" or not self.capture):
            option = "--device" if self.capture else "--capture"
            raise InvalidInput(
                f"{option} is for workers that this command starts; add --workers N, "
                "or give the option to `fedq worker`"
            )
        if (transport := await self.lasting_transport()) and not resuming:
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


class LocalCluster:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.background: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self.workers: list[Worker | WorkerProcess] = []
        self.grows_from: WorkerSettings | None = None

    async def support(
        self, work: Callable[[], Coroutine[Any, Any, None]], watch: Watch | None = None
    ) -> None:
        """Do the work, from when every worker is warm, so that start-up counts toward no round."""
        duties = list(self.background)
        if watch:
            monitor, watched = watch
            watched += self.workers
            if self.grows_from:
                how = self.transport, self.grows_from, monitor.outlooks, watched.append
                duties.append(partial(add_workers_while_useful, *how))

        async def when_warm() -> None:
            for worker in self.workers:
                await worker.warm.wait()
            await work()

        await race(when_warm(), *(duty() for duty in duties))


@asynccontextmanager
async def assemble(
    settings: ClusterSettings, sites: list[str], run: str, folder: Path
) -> AsyncIterator[LocalCluster]:
    """The pool's workers trust the run and import from `folder`. A site's follow its own file."""
    if settings.broker is None:
        yield _embedded(settings, settings.placements(sites))
        return
    async with AsyncExitStack() as resources:
        url, node = settings.broker, None
        if url == LOCAL:
            node = await (settings.node or await resources.enter_async_context(temporary_node()))
            url = node.url
        cluster = LocalCluster(await settings.transport_to(url))
        if node:
            cluster.background.append(node.restart_when_stopped)
        for file, device in settings.placements(sites):
            options = [f"--config={file}"] if file else [f"--trust={run}", f"--path={folder}"]
            options += [f"--device={device}", f"--log-level={settings.log_level}"]
            options += [f"--blob-store={settings.blob_store or ''}"]
            options += [] if settings.capture else ["--capture=off"]
            worker = WorkerProcess(url, options)
            cluster.background.append(worker.keep_running)
            cluster.workers.append(worker)
        yield cluster


def _embedded(settings: ClusterSettings, placements: list[tuple[Path | None, str]]) -> LocalCluster:
    cluster = LocalCluster(MemoryTransport(shares_shards=True))
    for file, device in placements:
        each = WorkerSettings(
            device=device,
            capture=settings.capture,
            log_level=settings.log_level,
            in_process=settings.workers is None and len(placements) == 1 and device == "cpu",
        )
        if file:
            each = replace(
                each, site=load_site(file), import_folders=(str(file.absolute().parent),)
            )
        else:
            each = replace(each, trusts=lambda run: True)
            cluster.grows_from = each if each.in_process and settings.may_grow else None
        worker = Worker(cluster.transport, each)
        cluster.background.append(worker.serve)
        cluster.workers.append(worker)
    return cluster
