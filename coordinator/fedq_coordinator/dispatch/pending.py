"""The tasks that await a result, and what each report from a worker does to them."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from fedq_common.concurrency import in_thread
from fedq_coordinator.dispatch.leases import TaskLeases
from fedq_coordinator.dispatch.spool import Spool
from fedq_protos.reports import (
    PREDICTIONS_UPLOAD,
    UPDATE_UPLOAD,
    Claim,
    Failed,
    HandBack,
    Report,
    Result,
    UploadChunk,
    state_upload,
)
from fedq_protos.tasks import Evaluate, Predict, Request, Task

log = structlog.get_logger()

MAX_LOST_WORKERS = 5


def _upload_limits(task: Request) -> dict[str, int]:
    """The uploads that the task may send, and the most bytes in each."""
    if not isinstance(task, Task) or isinstance(task.work, Evaluate):
        return {}
    if isinstance(task.work, Predict):
        values = task.work.shard.rows * math.prod(task.blueprint.casting.output_shape or [])
        return {PREDICTIONS_UPLOAD: 8 * values + 2**20}
    # Room for a half-precision model's float32 sum, or for all that a client may keep.
    limit = 12 * sum(blob.size for blob in (task.weights, task.blueprint.personal) if blob) + 2**20
    states = (state_upload(each.position) for each in task.work.clients)
    return dict.fromkeys([UPDATE_UPLOAD, *states], limit)


class _Awaited(NamedTuple):
    task: Request
    upload_limits: dict[str, int]
    result: asyncio.Future[Result]


class PendingTasks:
    def __init__(
        self,
        leases_at: dict[str, TaskLeases],
        spool: Spool,
        count_bytes: Callable[[str, int], None],
    ) -> None:
        self._leases_at, self._spool, self._count_bytes = leases_at, spool, count_bytes
        self._awaited: dict[str, _Awaited] = {}
        self.spooled = spool.recorded()
        self.environments: set[str] = set()
        self.changed = asyncio.Event()

    def awaited_sites(self) -> set[str]:
        return {each.task.site for each in self._awaited.values()}

    async def result_of(self, task: Request) -> Result:
        """The one left in the spool by an earlier coordinator, or else the first to arrive."""
        self.changed.set()
        if result := self.spooled.pop(task.id, None):
            log.info("result taken from the spool", **task.log_fields())
            for upload in result.uploads():
                self._count_bytes(_traffic_kind(upload.id), upload.blob.size)
            return result
        awaited = _Awaited(task, _upload_limits(task), asyncio.get_running_loop().create_future())
        self._awaited[task.id] = awaited
        self._leases_at[task.site].add(task.id)
        try:
            return await awaited.result
        finally:
            self._close(task.id)

    async def take(self, report: Report, site: str) -> bool:
        """Act on a report, and say whether its worker should go on with the task."""
        # A site's leases cover only its own tasks, so no site can answer for another.
        now, leases = time.monotonic(), self._leases_at.get(site)
        if leases is None:
            return False
        if isinstance(report, HandBack):
            leases.hand_back(report.task, report.worker, now)
            return False
        if isinstance(report, Claim):
            return self._take_claim(leases, report, now)
        if not leases.hear(report.task, report.worker, now):
            return False
        if isinstance(report, UploadChunk):
            await self._take_chunk(report)
        elif isinstance(report, Result) and self._accepts_stored(report):
            if not isinstance(report.outcome, Failed):
                await in_thread(self._spool.record, report)
            self._close(report.task, report)
        return True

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
            self._count_bytes(_traffic_kind(chunk.upload), len(chunk.data))
            await in_thread(self._spool.write, chunk)

    def _accepts_stored(self, result: Result) -> bool:
        for upload in (each for each in result.uploads() if each.id in result.shelved):
            if not self._accepts(result, upload.id, upload.blob.size):
                return False
            self._count_bytes(_traffic_kind(upload.id), upload.blob.size)
        return True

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
            self._leases_at[awaited.task.site].remove(task)
            if result and not awaited.result.done():
                awaited.result.set_result(result)
        self.changed.set()


def _traffic_kind(upload: str) -> str:
    return "bytes_up" if upload == UPDATE_UPLOAD else "bytes_state_up"
