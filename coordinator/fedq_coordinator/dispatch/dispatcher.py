"""Getting each task done exactly once, over a broker that delivers at least once or not at all."""

import asyncio
import hashlib
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from fedq_common.concurrency import in_thread, in_thread_if_large, task_group, within
from fedq_common.transport.interface import CoordinatorLink, LinkLost, Transport
from fedq_common.transport.reconnect import Reconnector
from fedq_coordinator.dispatch.blob_store import BlobStoreClient
from fedq_coordinator.dispatch.broker_session import COUNT_SECONDS, BrokerSession
from fedq_coordinator.dispatch.leases import TaskLeases, Timeouts
from fedq_coordinator.dispatch.pending import PendingTasks
from fedq_coordinator.dispatch.progress import DispatchProgress
from fedq_coordinator.dispatch.publisher import BlobPublisher, delete_streams
from fedq_coordinator.dispatch.retries import Retries
from fedq_coordinator.dispatch.spool import Spool
from fedq_coordinator.monitoring.monitor import Monitor, RetryCause
from fedq_coordinator.monitoring.reporter import RunReporter
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import (
    Failed,
    Result,
)
from fedq_protos.service import Device
from fedq_protos.tasks import Request

_LEAVE_SECONDS = 5


def inbox_of(run: str, folder: Path) -> str:
    """The same after a restart, so that results wait for it, but not in a copy of the folder."""
    return f"{run}-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"


class Dispatcher:
    """Performs tasks, and retries those that fail. After a crash only the spool is left of it."""

    def __init__(
        self,
        transport: Transport,
        inbox: str,
        sites: list[str],
        folder: Path,
        timeouts: Timeouts,
        device: Device = "auto",
        reporter: RunReporter | None = None,
    ) -> None:
        self.reporter = reporter or RunReporter(Monitor())
        self.inbox, self._device, self.timeouts = inbox, device, timeouts
        self.spool, self._blobs = Spool(folder / "spool"), BlobFolder(folder / "blobs")
        store = transport.blob_store if POOL in sites else None
        self._blob_store = BlobStoreClient(store(inbox)) if store else None
        self._shard_finders = {} if transport.shard_finders is None else transport.shard_finders
        self._markers = folder / "streams"
        self._markers.mkdir(exist_ok=True)
        self._connect = partial(transport.coordinator_link, self.inbox)
        self._reconnector = Reconnector(transport.address, partial(self._connect, sites))
        leases_at = {site: TaskLeases(timeouts) for site in sites}
        self._pending = PendingTasks(leases_at, self.spool, self.reporter.moved)
        self.is_serving = asyncio.Event()
        self.progress = DispatchProgress(self._pending, self.reporter, self._reconnector)

    async def perform(self, task: Request) -> Result:
        """Wait for a result whose uploads are whole in the spool, or a failure that is final."""
        retries = Retries(self.timeouts.refusal)
        with self._pending.opened(task):
            while True:
                result = await self._pending.result_of(task)
                failure = result.outcome
                if not isinstance(failure, Failed):
                    if await self._has_arrived(result):
                        return result
                    self._pending.via_broker.add(task.id)
                    await in_thread(self.spool.discard, result)
                    failure = Failed(reason="its upload arrived damaged", cause="crash")
                self.progress.stalls += failure.hung
                workers = self.progress.workers[task.site]
                if final := retries.final(failure, result.worker, workers, time.monotonic()):
                    return result.model_copy(update={"outcome": final})
                cause: RetryCause = "refusal" if failure.cause == "refusal" else "crash"
                self.progress.retried(task, cause, failure.reason, result.worker)
                if cause == "refusal":
                    await asyncio.sleep(COUNT_SECONDS)  # Or the same idle worker would get it.

    async def _has_arrived(self, result: Result) -> bool:
        if self._blob_store and result.shelved:
            return await self._blob_store.collect(result, self.spool)
        size = sum(upload.blob.size for upload in result.uploads())
        return await in_thread_if_large(size, self.spool.is_whole, result)

    def open_blobs(self) -> set[Blob]:
        return set(self._pending.open_blobs)

    def spooled(self) -> dict[str, Result]:
        """Results from before a restart that no task has taken yet. The caller may drop some."""
        return self._pending.spooled

    def take_traffic(self) -> Counter[str]:
        """The bytes that have moved since the last call, by the history's keys."""
        taken, self._pending.traffic = self._pending.traffic, Counter()
        return taken

    def environments(self) -> set[str]:
        return set(self._pending.environments)

    async def serve(self) -> NoReturn:
        # Results that waited through a restart must not be read before their tasks are open.
        await self._pending.changed.wait()
        self.is_serving.set()
        self._shard_finders[self.inbox] = self._find_shard
        try:
            with self.reporter.attending(self.progress):
                await self._reconnector.forever(self._use)
        finally:
            self._shard_finders.pop(self.inbox, None)

    def _find_shard(self, shard: Blob) -> Path:
        self._pending.count_bytes("bytes_data", shard.size)
        return self._blobs.path(shard)

    async def leave(self) -> None:
        """Remove all that the run has on the broker and in the blob store, if they answer."""
        if self._blob_store:
            await self._blob_store.close()
        with suppress(LinkLost, TimeoutError):
            link = await within(_LEAVE_SECONDS, self._connect([]))
            try:
                await within(_LEAVE_SECONDS, link.delete_inbox())
                await delete_streams(link, list(self._markers.iterdir()))
            finally:
                await link.close()

    async def _use(self, link: CoordinatorLink) -> None:
        for leases in self._pending.leases_at.values():
            leases.start_over(time.monotonic())
        async with task_group() as background:
            if self._blob_store:
                await self._blob_store.open()
                background.create_task(self._blob_store.keep_tidy(self._pending.open))
            background.create_task(delete_streams(link, list(self._markers.iterdir())))
            publisher = BlobPublisher(
                link,
                background,
                self._blobs,
                self._markers,
                self._pending.count_bytes,
                self.open_blobs,
                self._blob_store,
                self.progress.workers,
            )
            parts = self._pending, self.progress, publisher, self._blob_store
            self.progress.is_connected = True
            try:
                await BrokerSession(link, background, *parts, self._device, self.timeouts).serve()
            finally:
                self.progress.is_connected = False
