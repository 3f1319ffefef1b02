"""The tasks that await a result, and what each report from a worker does to them."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import structlog

from fedq_common.concurrency import in_thread, in_thread_if_large
from fedq_coordinator.dispatch.leases import TaskLeases
from fedq_coordinator.dispatch.spool import Spool
from fedq_coordinator.state.refcounts import count_down
from fedq_protos.names import Blob
from fedq_protos.reports import Claim, Failed, HandBack, Heartbeat, Report, Result, UploadChunk
from fedq_protos.tasks import UPDATE_UPLOAD, Request

log = structlog.get_logger()

MAX_LOST_WORKERS = 5


class _Awaited(NamedTuple):
    task: Request
    upload_limits: dict[str, int]
    result: asyncio.Future[Result]


class PendingTasks:
    """Every open task, with its lease. A crash loses them, and the engine makes them again."""

    def __init__(
        self, leases_at: dict[str, TaskLeases], spool: Spool, moved: Callable[[str, int], None]
    ) -> None:
        self.leases_at, self._spool, self._moved = leases_at, spool, moved
        self.open: dict[str, Request] = {}
        self.open_blobs = Counter[Blob]()
        self._awaited: dict[str, _Awaited] = {}
        self.backlogged: dict[str, None] = {}  # sites
        # Tasks that have lost an upload. At their next try, the blob store may be in use again.
        self.via_broker: set[str] = set()
        self._sent: set[str] = set()
        self.spooled = spool.recorded()
        self.environments: set[str] = set()
        self.traffic = Counter[str]()
        self.closed_at = time.monotonic()
        self.changed = asyncio.Event()

    @contextmanager
    def opened(self, task: Request) -> Iterator[None]:
        """Over all of its tries."""
        self.open[task.id] = task
        self.open_blobs.update(blobs := task.blobs())
        try:
            yield
        finally:
            del self.open[task.id]
            self.via_broker.discard(task.id)
            self._sent.discard(task.id)
            count_down(self.open_blobs, blobs)
            self.closed_at = time.monotonic()

    def is_first_send(self, task: Request) -> bool:
        is_first = task.id not in self._sent
        self._sent.add(task.id)
        return is_first

    def count_bytes(self, kind: str, size: int) -> None:
        self.traffic[kind] += size
        self._moved(kind, size)

    def awaited_sites(self) -> set[str]:
        return {each.task.site for each in self._awaited.values()}

    async def result_of(self, task: Request) -> Result:
        """The one left in the spool by an earlier coordinator, or else the first to arrive."""
        self.backlogged[task.site] = None
        self.changed.set()
        if result := self.spooled.pop(task.id, None):
            log.info("result taken from the spool", **task.log_fields())
            for upload in result.uploads():
                self.count_bytes(_traffic_kind(upload.id), upload.blob.size)
            return result
        awaited = _Awaited(task, task.upload_limits(), asyncio.get_running_loop().create_future())
        self._awaited[task.id] = awaited
        self.leases_at[task.site].add(task.id)
        try:
            return await awaited.result
        finally:
            self._close(task.id)

    async def take(self, report: Report, site: str) -> bool:
        """Act on a report, and say whether its worker should go on with the task."""
        # A site's leases cover only its own tasks, so no site can answer for another.
        now, leases = time.monotonic(), self.leases_at.get(site)
        if leases is None:
            return False
        if isinstance(report, HandBack):
            leases.hand_back(report.task, report.worker, now)
            return False
        if isinstance(report, Claim):
            return self._take_claim(leases, report, now)
        if not leases.hear(report.task, report.worker, now):
            return False
        if isinstance(report, Heartbeat):
            return not leases.dismiss_if_outranked(report.task, report.worker)
        if isinstance(report, UploadChunk):
            await self._take_chunk(report)
        elif isinstance(report, Result):
            await self._take_result(report)
        return True

    async def arrived(self, report: Report) -> dict[str, int]:
        awaited = self._awaited.get(report.task)
        return await in_thread(
            self._spool.arrived, report, awaited.upload_limits if awaited else ()
        )

    def _take_claim(self, leases: TaskLeases, claim: Claim, now: float) -> bool:
        if not leases.claim(claim.task, claim.worker, now, redelivered=claim.redelivered):
            return False
        if (lost := leases.workers_lost_on(claim.task)) >= MAX_LOST_WORKERS:
            self._fail(claim, f"set aside: {lost} workers died or froze while running it")
            return False
        self.environments.add(claim.environment.as_recorded())
        return True

    async def _take_chunk(self, chunk: UploadChunk) -> None:
        if self._accepts(chunk, chunk.upload, chunk.position + len(chunk.data)):
            self.count_bytes(_traffic_kind(chunk.upload), len(chunk.data))
            await in_thread_if_large(chunk.position + len(chunk.data), self._spool.write, chunk)

    async def _take_result(self, whole: Result) -> None:
        stored = {each.id: each.blob.size for each in whole.uploads() if each.id in whole.shelved}
        for upload, size in (stored | {k: len(v) for k, v in whole.enclosed.items()}).items():
            if not self._accepts(whole, upload, size):
                return
            self.count_bytes(_traffic_kind(upload), size)
        result = whole.model_copy(update={"claim": None, "enclosed": {}})
        if not isinstance(result.outcome, Failed):
            size = sum(map(len, whole.enclosed.values()))
            await in_thread_if_large(size, self._spool.record, result, whole.enclosed)
        self._close(result.task, result)

    def _accepts(self, report: Report, upload: str, size: int) -> bool:
        """Otherwise the task has failed."""
        limit = self._awaited[report.task].upload_limits.get(upload)
        if limit is None:
            self._fail(report, f"it uploaded an unexpected {upload!r}")
        elif size > limit:
            self._fail(report, f"its upload is over the limit of {limit} bytes")
        return report.task in self._awaited

    def _fail(self, report: Report, reason: str) -> None:
        failure = Result(task=report.task, worker=report.worker, outcome=Failed(reason=reason))
        self._close(report.task, failure)

    def _close(self, task: str, result: Result | None = None) -> None:
        if awaited := self._awaited.pop(task, None):
            self.leases_at[awaited.task.site].remove(task)
            if result and not awaited.result.done():
                awaited.result.set_result(result)
        self.changed.set()


def _traffic_kind(upload: str) -> str:
    return "bytes_up" if upload == UPDATE_UPLOAD else "bytes_state_up"
