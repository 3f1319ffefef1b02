"""Getting each task done exactly once, over a broker that delivers at least once or not at all."""

import asyncio
import hashlib
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog

from fedq_common.concurrency import in_thread, race, task_group
from fedq_common.transport.interface import Census, CoordinatorLink, Letter, LinkLost, Transport
from fedq_common.transport.reconnect import Reconnector, until_lost
from fedq_coordinator.board import Board, Patience
from fedq_coordinator.downlink import Downlink, delete_stream
from fedq_coordinator.spool import Spool
from fedq_coordinator.store import StoredRun
from fedq_protos.reports import (
    UPDATE_UPLOAD,
    Claim,
    Failed,
    Fetch,
    HandBack,
    Heartbeat,
    Location,
    Report,
    Result,
    UploadChunk,
    Verdict,
    state_upload,
)
from fedq_protos.tasks import POOL, Blob, Task, Train
from fedq_protos.wire import BadMessage, Message, decode, encode

log = structlog.get_logger()

MAX_CRASHES = 3
MAX_LOST_WORKERS = 5
_CENSUS_SECONDS = 0.5
_QUIET_SECONDS = 10
_LEAVE_SECONDS = 5


def upload_limit(task: Task) -> int:
    """Room for a half-precision model's float32 sum, or for all that a client may keep."""
    return 12 * sum(blob.size for blob in (task.weights, task.recipe.personal) if blob) + 2**20


def inbox_of(run: str, folder: Path) -> str:
    """The same after a restart, so that results wait for it, but not in a copy of the folder."""
    return f"{run}-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"


@dataclass
class _Awaited:
    task: Task
    result: asyncio.Future[Result]


class Dispatcher:
    def __init__(self, transport: Transport, run: StoredRun, patience: Patience) -> None:
        self.inbox = inbox_of(run.id, run.folder)
        self.spool = Spool(run.folder / "spool")
        self.traffic = Counter[str]()
        self.environments: set[str] = set()
        self.census = Census(workers=0, queued=0, unread=0)
        self._blobs = run.blobs
        self._markers = run.folder / "streams"
        self._markers.mkdir(exist_ok=True)
        self._patience = patience
        self._board = Board(patience)
        self._open: dict[str, Task] = {}
        self._awaited: dict[str, _Awaited] = {}
        self._spooled = self.spool.recorded()
        self._connect = partial(transport.coordinator_link, self.inbox, [POOL])
        self._reconnector = Reconnector(transport.address, self._connect)
        self._wake = asyncio.Event()
        self._counted_at = self._progressed_at = time.monotonic()

    async def perform(self, task: Task) -> Result:
        """Wait for a result whose uploads are whole in the spool, or a failure that is final."""
        self._open[task.id] = task
        crashes, refusals = 0, _Refusals(self._patience.refusal)
        try:
            while True:
                result = self._replay(task) or await self._issue(task)
                failure = result.outcome
                if not isinstance(failure, Failed):
                    if await in_thread(self.spool.is_whole, result):
                        return result
                    await in_thread(self.spool.discard, result)
                    failure = Failed(reason="its upload arrived damaged", cause="crash")
                if failure.cause == "error":
                    return result
                if failure.cause == "refusal":
                    if refusals.are_unanimous(result.worker, self.census.workers):
                        return result
                    await asyncio.sleep(_CENSUS_SECONDS)
                elif (crashes := crashes + 1) == MAX_CRASHES:
                    reason = f"set aside after {crashes} tries: {failure.reason}"
                    return _failure(result, reason, failure.traceback)
                else:
                    log.warning("task issued again", reason=failure.reason, **task.log_fields())
        finally:
            del self._open[task.id]
            self._progressed_at = time.monotonic()

    def _replay(self, task: Task) -> Result | None:
        self._wake.set()
        if result := self._spooled.pop(task.id, None):
            log.info("result taken from the spool", **task.log_fields())
            for upload in result.uploads():
                self.traffic[_upload_kind(upload.id)] += upload.blob.size
        return result

    async def _issue(self, task: Task) -> Result:
        awaited = _Awaited(task, asyncio.get_running_loop().create_future())
        self._awaited[task.id] = awaited
        self._board.add(task.id)
        try:
            return await awaited.result
        finally:
            self._close(task.id)

    def _close(self, task: str, result: Result | None = None) -> None:
        awaited = self._awaited.pop(task, None)
        if awaited and result and not awaited.result.done():
            awaited.result.set_result(result)
        self._board.remove(task)
        self._wake.set()

    def open_blobs(self) -> set[Blob]:
        return {blob for task in self._open.values() for blob in task.blobs()}

    def obstacle(self) -> str | None:
        """What the run is waiting for, if it is not moving."""
        now, holders = time.monotonic(), self._board.holders()
        if self._reconnector.outage or not self._awaited:
            return self._reconnector.outage
        if now - self._counted_at > _QUIET_SECONDS:
            return "the broker is not answering; it may have a memory or disk alarm"
        if not holders and not self.census.workers:
            return f"no worker is serving site {POOL}"
        if now - self._progressed_at < _QUIET_SECONDS:
            return None
        busy = [
            f"{_subject(self._open[task])} on worker {worker}" for worker, task in holders.items()
        ]
        return f"waiting for {', '.join(busy[:4]) or f'a free worker of site {POOL}'}"

    async def serve(self) -> NoReturn:
        # Results that waited through a restart must not be read before their tasks are open.
        await self._wake.wait()
        await self._reconnector.forever(self._use)

    async def leave(self) -> None:
        """Remove all that the run has on the broker, if it can be reached."""
        with suppress(LinkLost, TimeoutError):
            async with asyncio.timeout(_LEAVE_SECONDS):
                link = await self._connect()
            try:
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await link.delete_inbox()
                for marker in list(self._markers.iterdir()):
                    await delete_stream(link, marker)
            finally:
                await link.close()

    async def _use(self, link: CoordinatorLink) -> None:
        async def delete_leftovers(markers: list[Path]) -> None:
            for marker in markers:
                await delete_stream(link, marker)

        self._board.start_over()
        async with task_group() as background:
            downlink = Downlink(link, background, self._blobs, self._markers, self.traffic)
            background.create_task(delete_leftovers(list(self._markers.iterdir())))
            await race(
                until_lost(link),
                self._feed_queue(link, downlink),
                self._read_inbox(link, downlink, background),
            )

    async def _feed_queue(self, link: CoordinatorLink, downlink: Downlink) -> NoReturn:
        next_census = 0.0
        while True:
            self._wake.clear()
            if time.monotonic() >= next_census:
                self.census = await link.census(POOL)
                self._counted_at = time.monotonic()
                next_census = self._counted_at + _CENSUS_SECONDS
                for task, reason in self._board.review(self.census, self._counted_at).items():
                    log.warning("task issued again", reason=reason, **self._open[task].log_fields())
            async with task_group() as sending:
                for task in self._board.to_send(self.census.workers, time.monotonic()):
                    sending.create_task(link.send_task(POOL, encode(self._open[task])))
            if self._awaited:
                downlink.keep_only(self.open_blobs())
            with suppress(TimeoutError):
                async with asyncio.timeout(next_census - time.monotonic()):
                    await self._wake.wait()

    async def _read_inbox(
        self, link: CoordinatorLink, downlink: Downlink, background: asyncio.TaskGroup
    ) -> NoReturn:
        async def answer(letter: Letter, report: Report, is_open: bool) -> None:
            reply: Message = Verdict(proceed=is_open)
            if isinstance(report, Fetch):
                task = self._open.get(report.task) if is_open else None
                reply = await downlink.locate(task, letter.site, report) if task else Location()
            await letter.reply(encode(reply))

        while True:
            letter = await link.receive()
            try:
                report = decode(letter.body, Claim, Heartbeat, HandBack, Fetch, UploadChunk, Result)
            except BadMessage as error:
                log.warning("unreadable message dropped", site=letter.site, reason=str(error))
            else:
                is_open = await self._take(report)
                if isinstance(report, Claim | Heartbeat | Fetch):
                    # Not awaited: an alarm blocks publishing, and clears only if we go on reading.
                    background.create_task(answer(letter, report, is_open))
            await letter.ack()

    async def _take(self, report: Report) -> bool:
        """Act on a report, and say whether its worker should go on with the task."""
        now = time.monotonic()
        if isinstance(report, HandBack):
            self._board.hand_back(report.task, report.worker, now)
            return False
        if isinstance(report, Claim):
            return self._take_claim(report, now)
        if not self._board.hear(report.task, report.worker, now):
            return False
        task = self._awaited[report.task].task
        if isinstance(report, UploadChunk):
            await self._take_chunk(task, report)
        elif isinstance(report, Result):
            if not isinstance(report.outcome, Failed):
                await in_thread(self.spool.record, report)
            self._close(task.id, report)
        return True

    def _take_claim(self, claim: Claim, now: float) -> bool:
        if not self._board.claim(claim.task, claim.worker, now, redelivered=claim.redelivered):
            return False
        if (lost := self._board.workers_lost_on(claim.task)) >= MAX_LOST_WORKERS:
            reason = f"set aside: {lost} workers died or froze while running it"
            self._close(claim.task, _failure(claim, reason))
            return False
        self.environments.add(claim.environment.model_dump_json())
        return True

    async def _take_chunk(self, task: Task, chunk: UploadChunk) -> None:
        clients = task.work.clients if isinstance(task.work, Train) else []
        if chunk.upload not in {UPDATE_UPLOAD, *(state_upload(c.position) for c in clients)}:
            self._close(task.id, _failure(chunk, f"it uploaded an unexpected {chunk.upload!r}"))
        elif chunk.position + len(chunk.data) > (limit := upload_limit(task)):
            self._close(task.id, _failure(chunk, f"its upload is over the limit of {limit} bytes"))
        else:
            self.traffic[_upload_kind(chunk.upload)] += len(chunk.data)
            await in_thread(self.spool.write, chunk)


class _Refusals:
    """A site's workers may differ, so a refusal is final only once all of them have made it."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._first_at: float | None = None
        self._workers: set[str] = set()

    def are_unanimous(self, worker: str, workers: int) -> bool:
        now = time.monotonic()
        self._workers.add(worker)
        self._first_at = self._first_at or now
        return len(self._workers) >= workers and now - self._first_at >= self._patience


def _failure(report: Report, reason: str, traceback: str | None = None) -> Result:
    outcome = Failed(reason=reason, traceback=traceback)
    return Result(task=report.task, worker=report.worker, outcome=outcome)


def _upload_kind(upload: str) -> str:
    return "bytes_up" if upload == UPDATE_UPLOAD else "bytes_state_up"


def _subject(task: Task) -> str:
    trains = isinstance(task.work, Train)
    return f"client {', '.join(task.clients)}" if trains else "the evaluation"
