"""Getting each task done exactly once, over a broker that delivers at least once or not at all."""

import asyncio
import hashlib
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog

from fedq_common.concurrency import in_thread, race, task_group, within
from fedq_common.transport.interface import CoordinatorLink, InboxMessage, LinkLost, Transport
from fedq_common.transport.reconnect import Reconnector, until_lost
from fedq_coordinator.dispatch.blob_store import BlobStoreClient
from fedq_coordinator.dispatch.leases import TaskLeases, Timeouts
from fedq_coordinator.dispatch.pending import PendingTasks
from fedq_coordinator.dispatch.publisher import BlobPublisher, delete_streams
from fedq_coordinator.dispatch.retries import Retries
from fedq_coordinator.dispatch.spool import Spool
from fedq_coordinator.dispatch.wording import some, subject_of
from fedq_coordinator.monitoring.monitor import Monitor, RetryCause
from fedq_coordinator.monitoring.reporter import RunReporter
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.refcounts import count_down
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import (
    Claim,
    ClaimReply,
    Environment,
    Failed,
    Fetch,
    HandBack,
    Heartbeat,
    Location,
    Report,
    Result,
    UploadChunk,
)
from fedq_protos.service import Device, device_kind
from fedq_protos.tasks import Request, Task
from fedq_protos.wire import BadMessage, Message, decode, encode

log = structlog.get_logger()

_COUNT_SECONDS = 0.5
# With many sites each is counted less often, so that counting costs no more.
_MOST_COUNTS_A_SECOND = 20
_QUIET_SECONDS = 10
_LEAVE_SECONDS = 5


def inbox_of(run: str, folder: Path) -> str:
    """The same after a restart, so that results wait for it, but not in a copy of the folder."""
    return f"{run}-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"


class Dispatcher:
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
        self._is_connected = False
        self.inbox, self._device = inbox, device
        self.reports_heard = self.stalls = 0
        self._environments: dict[str, Environment] = {}
        self.spool = Spool(folder / "spool")
        store = transport.blob_store if POOL in sites else None
        self._blob_store = BlobStoreClient(store(inbox)) if store else None
        self.traffic = Counter[str]()
        self.workers = dict.fromkeys(sites, 0)
        self.leases_at = {site: TaskLeases(timeouts) for site in sites}
        self.pending = PendingTasks(self.leases_at, self.spool, self._count_bytes)
        self._blobs, self._timeouts = BlobFolder(folder / "blobs"), timeouts
        self._markers = folder / "streams"
        self._markers.mkdir(exist_ok=True)
        self.open: dict[str, Request] = {}
        self._open_blobs = Counter[Blob]()
        self._backlogged: set[str] = set()  # sites
        # Tasks that have lost an upload. At their next try, the blob store may be in use again.
        self._via_broker: set[str] = set()
        self._connect = partial(transport.coordinator_link, self.inbox)
        self._reconnector = Reconnector(transport.address, partial(self._connect, sites))
        self._counted_at = self._progressed_at = time.monotonic()

    async def perform(self, task: Request) -> Result:
        """Wait for a result whose uploads are whole in the spool, or a failure that is final."""
        self.open[task.id] = task
        self._open_blobs.update(blobs := task.blobs())
        retries = Retries(self._timeouts.refusal)
        try:
            while True:
                self._backlogged.add(task.site)
                result = await self.pending.result_of(task)
                failure = result.outcome
                if not isinstance(failure, Failed):
                    if await self._has_arrived(result):
                        return result
                    self._via_broker.add(task.id)
                    await in_thread(self.spool.discard, result)
                    failure = Failed(reason="its upload arrived damaged", cause="crash")
                self.stalls += failure.hung
                workers = self.workers[task.site]
                if final := retries.final(failure, result.worker, workers, time.monotonic()):
                    return result.model_copy(update={"outcome": final})
                if failure.cause == "refusal":
                    self.reporter.retried(task, "refusal", failure.reason)
                    await asyncio.sleep(_COUNT_SECONDS)  # Or the same idle worker would get it.
                else:
                    self._tell_of_retry(task, "crash", failure.reason)
        finally:
            del self.open[task.id]
            self._via_broker.discard(task.id)
            count_down(self._open_blobs, blobs)
            self._progressed_at = time.monotonic()

    def _tell_of_retry(self, task: Request, cause: RetryCause, reason: str) -> None:
        log.warning("task issued again", reason=reason, **task.log_fields())
        self.reporter.retried(task, cause, reason)

    def _count_bytes(self, kind: str, size: int) -> None:
        self.traffic[kind] += size
        self.reporter.moved(kind, size)

    async def _has_arrived(self, result: Result) -> bool:
        if self._blob_store and result.shelved:
            return await self._blob_store.collect(result, self.spool)
        return await in_thread(self.spool.is_whole, result)

    def open_blobs(self) -> set[Blob]:
        return set(self._open_blobs)

    def busy_workers(self, site: str) -> dict[str, Environment]:
        holders = self.leases_at[site].holders() if site in self.leases_at else {}
        return {worker: its for worker, its in self._environments.items() if worker in holders}

    def awaits_a_worker(self) -> bool:
        """It has tasks, and none of them is being worked on."""
        sites = self.pending.awaited_sites()
        return bool(sites) and not any(self.leases_at[site].holders() for site in sites)

    def why_unconnected(self) -> str | None:
        return None if self._is_connected else self._reconnector.outage or "connecting"

    def obstacle(self) -> str | None:
        """What the run is waiting for, if it is not moving."""
        now, sites = time.monotonic(), sorted(self.pending.awaited_sites())
        if self._reconnector.outage or not sites:
            return self._reconnector.outage
        if now - self._counted_at > _QUIET_SECONDS:
            return "the broker is not answering; it may have a memory or disk alarm"
        holders = {site: self.leases_at[site].holders() for site in sites}
        if unserved := [site for site in sites if not holders[site] and not self.workers[site]]:
            return f"no worker is serving site {some(unserved)}"
        if now - self._progressed_at < _QUIET_SECONDS:
            return None
        busy = [
            f"{subject_of(self.open[task])} on worker {worker}"
            for site in sites
            for worker, task in holders[site].items()
        ]
        return f"waiting for {some(busy) or f'a free worker of site {some(sites)}'}"

    async def serve(self) -> NoReturn:
        # Results that waited through a restart must not be read before their tasks are open.
        await self.pending.changed.wait()
        with self.reporter.attending(self):
            await self._reconnector.forever(self._use)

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
        for leases in self.leases_at.values():
            leases.start_over()
        async with task_group() as background:
            if self._blob_store:
                await self._blob_store.open()
                background.create_task(self._blob_store.keep_tidy(self.open))
            background.create_task(delete_streams(link, list(self._markers.iterdir())))
            publisher = BlobPublisher(
                link,
                background,
                self._blobs,
                self._markers,
                self._count_bytes,
                self.open_blobs,
                self._blob_store,
            )
            self._is_connected = True
            try:
                await race(
                    until_lost(link),
                    self._watch_queues(link, publisher),
                    self._feed_queues(link, background),
                    self._read_inbox(link, publisher, background),
                )
            finally:
                self._is_connected = False

    async def _feed_queues(self, link: CoordinatorLink, background: asyncio.TaskGroup) -> NoReturn:
        while True:
            self.pending.changed.clear()
            for site in list(self._backlogged):
                leases = self.leases_at[site]
                for task in leases.to_send(self.workers[site], time.monotonic()):
                    # Not awaited: the next task need not wait for this one to reach a disk.
                    background.create_task(link.send_task(site, encode(self.open[task])))
                if not leases.has_backlog:
                    self._backlogged.remove(site)
            await self.pending.changed.wait()

    async def _watch_queues(self, link: CoordinatorLink, publisher: BlobPublisher) -> NoReturn:
        for site in self.leases_at:
            await self._review(link, site)
        pause = max(_COUNT_SECONDS / len(self.leases_at), 1 / _MOST_COUNTS_A_SECOND)
        while True:
            for site in self.leases_at:
                await asyncio.sleep(pause)
                await self._review(link, site)
                publisher.delete_unneeded()

    async def _review(self, link: CoordinatorLink, site: str) -> None:
        queue_stats, leases = await link.queue_stats(site), self.leases_at[site]
        self.workers[site], self._counted_at = queue_stats.workers, time.monotonic()
        self.reporter.counted(site, queue_stats.workers)
        for task, reason in leases.review(queue_stats, self._counted_at).items():
            self._tell_of_retry(self.open[task], "lost", reason)
        if leases.has_backlog:
            self._backlogged.add(site)
            self.pending.changed.set()

    async def _read_inbox(
        self, link: CoordinatorLink, publisher: BlobPublisher, background: asyncio.TaskGroup
    ) -> NoReturn:
        async def answer(message: InboxMessage, report: Report, is_open: bool) -> None:
            may_use_store = message.site == POOL and report.task not in self._via_broker
            has_shelf = bool(may_use_store and self._blob_store and self._blob_store.is_usable)
            reply: Message = ClaimReply(proceed=is_open, has_shelf=has_shelf)
            if isinstance(report, Fetch):
                task = self.open.get(report.task) if is_open else None
                reply = (
                    await publisher.locate(task, report) if isinstance(task, Task) else Location()
                )
            await message.reply(encode(reply))

        while True:
            message = await link.receive()
            try:
                report = decode(
                    message.body, Claim, Heartbeat, HandBack, Fetch, UploadChunk, Result
                )
            except BadMessage as error:
                log.warning("unreadable message dropped", site=message.site, reason=str(error))
            else:
                is_open = await self._take(report, message.site)
                if isinstance(report, Claim | Heartbeat | Fetch):
                    # Not awaited: an alarm blocks publishing, and clears only if we go on reading.
                    background.create_task(answer(message, report, is_open))
            await message.ack()

    async def _take(self, report: Report, site: str) -> bool:
        self.reports_heard += 1
        if isinstance(report, Claim):
            self._hear_claim(report, site)
            if self._device not in ("auto", found := device_kind(report.environment)):
                reason = f"the device {self._device} was asked for, but site {site} offers {found}"
                refusal = Failed(reason=reason, cause="refusal")
                await self.pending.take(
                    Result(task=report.task, worker=report.worker, outcome=refusal), site
                )
                return False
        return await self.pending.take(report, site)

    def _hear_claim(self, claim: Claim, site: str) -> None:
        self._environments[claim.worker] = claim.environment
        if site in self.leases_at:
            self.reporter.heard(site, claim.worker, claim.environment)
            if claim.redelivered and claim.task in self.leases_at[site]:
                reason = "its worker died, lost the broker or handed it back"
                self.reporter.retried(self.open[claim.task], "redelivered", reason)
