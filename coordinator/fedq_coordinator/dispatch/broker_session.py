"""The loops of one connection to the broker: feeding queues, watching them, and reading reports."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import NoReturn

import structlog

from fedq_common.concurrency import task_group
from fedq_common.transport.interface import CoordinatorLink, InboxMessage
from fedq_common.transport.reconnect import until_lost
from fedq_coordinator.dispatch.blob_store import BlobStoreClient
from fedq_coordinator.dispatch.leases import Timeouts
from fedq_coordinator.dispatch.pending import PendingTasks
from fedq_coordinator.dispatch.progress import DispatchProgress
from fedq_coordinator.dispatch.publisher import BlobPublisher, Unservable
from fedq_protos.names import POOL
from fedq_protos.reports import (
    Claim,
    ClaimReply,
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
from fedq_protos.tasks import Enclosure, Request, Task
from fedq_protos.wire import BadMessage, Message, decode, encode

log = structlog.get_logger()

COUNT_SECONDS = 0.5
# With many sites each is counted less often, so that counting costs no more.
_MOST_COUNTS_A_SECOND = 20


@dataclass
class BrokerSession:
    """Ends with its link. It holds nothing that the next one cannot do without."""

    _link: CoordinatorLink
    _background: asyncio.TaskGroup
    _pending: PendingTasks
    _progress: DispatchProgress
    _publisher: BlobPublisher
    _blob_store: BlobStoreClient | None
    _device: Device
    _timeouts: Timeouts

    async def serve(self) -> NoReturn:
        async with task_group() as loops:
            for loop in (self._watch_queues, self._feed_queues, self._read_inbox):
                loops.create_task(loop())
            await until_lost(self._link)

    async def _feed_queues(self) -> NoReturn:
        while True:
            self._pending.changed.clear()
            for site in list(self._pending.backlogged):
                leases = self._pending.leases_at[site]
                for task in leases.to_send(self._progress.workers[site], time.monotonic()):
                    self._send(self._pending.open[task])
                if not leases.has_backlog:
                    del self._pending.backlogged[site]
            await self._pending.changed.wait()

    def _send(self, task: Request) -> None:
        enclosure, expiry = Enclosure(), self._timeouts.expiry if isinstance(task, Task) else None
        if self._pending.is_first_send(task):
            enclosure = Enclosure(enclosed=self._publisher.enclosed_in(task), may_start=True)
        if enclosure.enclosed:  # Or it would block the queue of a link that has become too slow.
            expiry = min(expiry or math.inf, self._timeouts.queue)
        # Not awaited: the next task need not wait for this one to reach a disk.
        self._background.create_task(
            self._link.send_task(task.site, encode(task, enclosure), expiry)
        )

    async def _watch_queues(self) -> NoReturn:
        for site in self._pending.leases_at:
            await self._review(site)
        pause = max(COUNT_SECONDS / len(self._pending.leases_at), 1 / _MOST_COUNTS_A_SECOND)
        while True:
            for site in self._pending.leases_at:
                await asyncio.sleep(pause)
                await self._review(site)
                self._publisher.delete_unneeded()

    async def _review(self, site: str) -> None:
        queue_stats, leases = await self._link.queue_stats(site), self._pending.leases_at[site]
        self._progress.counted(site, queue_stats.workers)
        held_by = {task: worker for worker, task in leases.holders().items()}
        for task, reason in leases.review(queue_stats, time.monotonic()).items():
            self._progress.lost(self._pending.open[task], reason, held_by.get(task))
        if leases.has_backlog:
            self._pending.backlogged[site] = None
            self._pending.changed.set()

    async def _read_inbox(self) -> NoReturn:
        while True:
            message = await self._link.receive()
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
                    self._background.create_task(self._answer(message, report, is_open))
            await message.ack()

    async def _answer(self, message: InboxMessage, report: Report, is_open: bool) -> None:
        reply: Message
        if isinstance(report, Fetch):
            reply = await self._locate(report, message.site) if is_open else Location()
        else:
            may_use_store = message.site == POOL and report.task not in self._pending.via_broker
            asks = is_open and isinstance(report, Heartbeat) and report.asks_what_arrived
            reply = ClaimReply(
                proceed=is_open,
                has_shelf=bool(may_use_store and self._blob_store and self._blob_store.is_usable),
                arrived=await self._pending.arrived(report) if asks else None,
            )
        await message.reply(encode(reply))

    async def _locate(self, fetch: Fetch, site: str) -> Location:
        try:
            if task := self._pending.open.get(fetch.task):
                return await self._publisher.locate(task, fetch)
        except Unservable as error:
            await self._refuse(fetch, site, str(error))
        return Location()

    async def _take(self, report: Report, site: str) -> bool:
        if isinstance(report, Result) and report.claim:
            await self._take(report.claim, site)
        self._progress.heard(report, site)
        if isinstance(report, Claim) and site in self._progress.workers:
            self._publisher.enclosures.heard(site, report)
        if isinstance(report, Claim) and self._device not in (
            "auto",
            found := device_kind(report.environment),
        ):
            reason = f"the device {self._device} was asked for, but site {site} offers {found}"
            await self._refuse(report, site, reason)
            return False
        return await self._pending.take(report, site)

    async def _refuse(self, report: Report, site: str, reason: str) -> None:
        """In the worker's name, so that the task goes to another."""
        refusal = Failed(reason=reason, cause="refusal")
        await self._pending.take(
            Result(task=report.task, worker=report.worker, outcome=refusal), site
        )
