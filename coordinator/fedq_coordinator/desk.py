"""The tasks that await a result, and what each report from a worker does to them."""

import asyncio
import time
from collections import Counter
from typing import NamedTuple

import structlog

from fedq_common.concurrency import in_thread
from fedq_coordinator.board import Board
from fedq_coordinator.spool import Spool
from fedq_protos.reports import (
    UPDATE_UPLOAD,
    Claim,
    Failed,
    HandBack,
    Report,
    Result,
    UploadChunk,
    state_upload,
)
from fedq_protos.tasks import Task, Train

log = structlog.get_logger()

MAX_LOST_WORKERS = 5


def upload_limit(task: Task) -> int:
    """Room for a half-precision model's float32 sum, or for all that a client may keep."""
    return 12 * sum(blob.size for blob in (task.weights, task.recipe.personal) if blob) + 2**20


class _Awaited(NamedTuple):
    task: Task
    result: asyncio.Future[Result]


class Desk:
    def __init__(self, board: Board, spool: Spool, traffic: Counter[str]) -> None:
        self._board, self._spool, self._traffic = board, spool, traffic
        self._awaited: dict[str, _Awaited] = {}
        self.spooled = spool.recorded()
        self.environments: set[str] = set()
        self.changed = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        return not self._awaited

    async def result_of(self, task: Task) -> Result:
        """The one left in the spool by an earlier coordinator, or else the first to arrive."""
        self.changed.set()
        if result := self.spooled.pop(task.id, None):
            log.info("result taken from the spool", **task.log_fields())
            for upload in result.uploads():
                self._traffic[_traffic_kind(upload.id)] += upload.blob.size
            return result
        awaited = _Awaited(task, asyncio.get_running_loop().create_future())
        self._awaited[task.id] = awaited
        self._board.add(task.id)
        try:
            return await awaited.result
        finally:
            self._close(task.id)

    async def take(self, report: Report) -> bool:
        """Act on a report, and say whether its worker should go on with the task."""
        now = time.monotonic()
        if isinstance(report, HandBack):
            self._board.hand_back(report.task, report.worker, now)
            return False
        if isinstance(report, Claim):
            return self._take_claim(report, now)
        if not self._board.hear(report.task, report.worker, now):
            return False
        if isinstance(report, UploadChunk):
            await self._take_chunk(report)
        elif isinstance(report, Result):
            if not isinstance(report.outcome, Failed):
                await in_thread(self._spool.record, report)
            self._close(report.task, report)
        return True

    def _take_claim(self, claim: Claim, now: float) -> bool:
        if not self._board.claim(claim.task, claim.worker, now, redelivered=claim.redelivered):
            return False
        if (lost := self._board.workers_lost_on(claim.task)) >= MAX_LOST_WORKERS:
            self._fail(claim, f"set aside: {lost} workers died or froze while running it")
            return False
        self.environments.add(claim.environment.model_dump_json())
        return True

    async def _take_chunk(self, chunk: UploadChunk) -> None:
        task = self._awaited[chunk.task].task
        clients = task.work.clients if isinstance(task.work, Train) else []
        if chunk.upload not in {UPDATE_UPLOAD, *(state_upload(c.position) for c in clients)}:
            self._fail(chunk, f"it uploaded an unexpected {chunk.upload!r}")
        elif chunk.position + len(chunk.data) > (limit := upload_limit(task)):
            self._fail(chunk, f"its upload is over the limit of {limit} bytes")
        else:
            self._traffic[_traffic_kind(chunk.upload)] += len(chunk.data)
            await in_thread(self._spool.write, chunk)

    def _fail(self, report: Report, reason: str) -> None:
        failure = Result(task=report.task, worker=report.worker, outcome=Failed(reason=reason))
        self._close(report.task, failure)

    def _close(self, task: str, result: Result | None = None) -> None:
        awaited = self._awaited.pop(task, None)
        if awaited and result and not awaited.result.done():
            awaited.result.set_result(result)
        self._board.remove(task)
        self.changed.set()


def _traffic_kind(upload: str) -> str:
    return "bytes_up" if upload == UPDATE_UPLOAD else "bytes_state_up"
