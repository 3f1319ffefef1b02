"""A worker as a process: its signals, and its tie to the command that started it."""

import asyncio
import os.path
import signal
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import filterfalse
from pathlib import Path

from pydantic import SecretStr

from fedq._signals import CLEAN_STOP_SECONDS, forced_exit
from fedq._toml import read_tables, validated
from fedq_common.blob_store import open_blob_store
from fedq_common.concurrency import race
from fedq_common.errors import InvalidInput
from fedq_common.monitoring.address import Address
from fedq_common.transport.address import with_files_beside
from fedq_common.transport.rabbit import RabbitTransport
from fedq_protos.names import importable
from fedq_protos.site import Site
from fedq_worker.stats import HasStats
from fedq_worker.worker import Worker, WorkerSettings

_STATS_SECONDS = 1


def load_site(path: Path | None, allow: Sequence[str] = ()) -> Site:
    """The pool, without a file. `allow` adds to the policy."""
    site = validated(Site, read_tables(path, "site"), path) if path else Site()
    try:
        allowed = [*site.policy.allow, *map(importable, allow)]
    except ValueError as error:
        raise InvalidInput(f"--allow: {error}") from None
    for name, dataset in site.datasets.items():
        files = (file for files in dataset.files.values() for file in files)
        # Path.exists raises for a folder that may not be entered, or a name that is too long.
        for missing in filterfalse(os.path.exists, files):
            raise InvalidInput(
                f"{path}: datasets.{name}: {missing} does not exist or is out of reach"
            )
    changes: dict[str, object] = {"policy": site.policy.model_copy(update={"allow": allowed})}
    if path and site.broker:
        changes["broker"] = SecretStr(with_files_beside(site.broker.get_secret_value(), path))
    return site.model_copy(update=changes)


@asynccontextmanager
async def watched(metrics: Address | None, site: Site) -> AsyncIterator[list[HasStats]]:
    """Add to the list each worker that is started."""
    workers: list[HasStats] = []
    async with AsyncExitStack() as servers:
        if metrics:
            from fedq_worker.monitoring.serving import serving_metrics

            await servers.enter_async_context(serving_metrics(metrics, site, workers))
        yield workers


async def serve_until_stopped(
    url: str,
    blob_store: str | None,
    settings: WorkerSettings,
    watched: list[HasStats],
    *,
    lifeline: bool,
) -> None:
    """The first SIGTERM or Ctrl-C starts the grace period, and the second ends it."""
    worker = Worker(RabbitTransport(url, await open_blob_store(blob_store)), settings)
    watched.append(worker)
    asked = Counter[str]()

    def drain(source: str) -> None:
        # A service manager signals the parent too, and its word is no second signal.
        if asked[source] == max(asked.values(), default=0):
            worker.drain()
        asked[source] += 1
        exit_after(settings.grace_seconds + CLEAN_STOP_SECONDS, 1)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, drain, "signal")
    with forced_exit() as exit_after:
        if lifeline:
            await race(worker.serve(), _hold_lifeline(worker, lambda: drain("parent")))
        else:
            await worker.serve()


async def _hold_lifeline(worker: Worker, drain: Callable[[], None]) -> None:
    """Standard input is a socket to the parent, which closes however that process ends."""
    inbound, outbound = await asyncio.open_unix_connection(sock=socket.socket(fileno=0))

    async def announce() -> None:
        """A line for each change of its stats. The first says that it is warm."""
        await worker.warm.wait()
        told = None
        while True:
            if (stats := worker.stats().model_dump_json()) != told:
                outbound.write(f"{stats}\n".encode())
                told = stats
            await asyncio.sleep(_STATS_SECONDS)

    async def wait_for_end() -> None:
        with suppress(ConnectionError):
            while await inbound.read(1):
                drain()

    await race(announce(), wait_for_end())
