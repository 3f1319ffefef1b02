"""A worker's dealings with the coordinator of one task, across any number of lost links."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from fedq_common.blob_files import remove, write_whole
from fedq_common.blob_store.interface import BlobStore
from fedq_common.concurrency import in_thread
from fedq_common.transport.chunks import receive_chunks, send_chunks
from fedq_common.transport.interface import Gone, InboxFull, LinkLost, WorkerLink
from fedq_protos.names import Blob
from fedq_protos.reports import (
    Claim,
    ClaimReply,
    Environment,
    Fetch,
    HandBack,
    Heartbeat,
    Location,
    Outcome,
    Report,
    Result,
    UploadChunk,
)
from fedq_protos.tasks import TaskHeader
from fedq_protos.wire import AnyMessage, BadMessage, decode, encode
from fedq_worker.blob_store import BlobStoreAccess

Value = TypeVar("Value")

_HEARTBEAT_SECONDS = 1.5
_ANSWER_SECONDS = 8
_RETRY_SECONDS = 0.2
# After a broker restart the coordinator may need this long to declare its inbox again.
_REDECLARE_SECONDS = 15
_STALL_SECONDS = 180
_DOWNLOAD_ATTEMPTS = 3


class Dropped(Exception):
    """Nobody is waiting for this task. If that is wrong, its coordinator will issue it again."""


class TaskSession:
    """Lasts for one task. If the worker dies, the broker gives that task to another."""

    def __init__(
        self,
        task: TaskHeader,
        worker: str,
        first_link: WorkerLink,
        link: Callable[[], Awaitable[WorkerLink]],
        blob_store: BlobStore | None = None,
    ) -> None:
        self._inbox, self._task, self._worker = task.inbox, task.id, worker
        self._first_link, self._link = first_link, link
        self._blob_store, self._store_access = blob_store, BlobStoreAccess(None)

    async def claim(self, environment: Environment, *, redelivered: bool) -> None:
        claim = Claim(
            task=self._task, worker=self._worker, redelivered=redelivered, environment=environment
        )
        if not (reply := await self._ask(claim, ClaimReply)).proceed:
            raise Dropped("it is closed, or another worker has it")
        if reply.has_shelf and self._blob_store:
            self._store_access = BlobStoreAccess(self._blob_store(self._inbox))

    async def keep_alive(self) -> NoReturn:
        """Send heartbeats until the task is dropped. A silent coordinator may yet come back."""
        heartbeat = Heartbeat(task=self._task, worker=self._worker)
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            reply = await self._try_asking(heartbeat, ClaimReply)
            if reply and not reply.proceed:
                raise Dropped("it was closed meanwhile")

    async def fetch(self, blob: Blob, path: Path) -> None:
        broken, damaged = None, 0
        while damaged < _DOWNLOAD_ATTEMPTS:
            location = await self._locate(blob, broken)
            if location.shelved:
                if await self._store_access.get(location.shelved, blob, path):
                    return
                continue
            try:
                if await self._download(location, blob, path) == blob:
                    return
            except (LinkLost, TimeoutError):
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            except Gone:
                broken = location.stream
                continue
            except BadMessage:
                pass
            broken, damaged = location.stream, damaged + 1
        raise OSError(f"blob {blob.sha256[:12]} did not match its hash in {damaged} downloads")

    async def _locate(self, blob: Blob, broken: str | None) -> Location:
        wanted = Fetch(
            task=self._task,
            worker=self._worker,
            sha256=blob.sha256,
            broken=broken,
            from_shelf=self._store_access.suits(blob),
        )
        while (location := await self._ask(wanted, Location)).ask_again:
            pass
        if location == Location():
            raise Dropped("it was closed meanwhile")
        return location

    async def _download(self, location: Location, blob: Blob, path: Path) -> Blob:
        """Returns what has arrived."""
        remove(path)  # Never written to, since it may be a link to a file in the blob store.
        if location.stream:
            stream = (await self._link()).read_stream(location.stream)
            return await receive_chunks(stream, blob, path, patience=_STALL_SECONDS / 3)
        return await in_thread(write_whole, location.data or b"", path)

    async def report(self, outcome: Outcome, outbox: Path) -> None:
        """Upload the outcome's files and then the result. A new link starts over."""
        result = Result(task=self._task, worker=self._worker, outcome=outcome)
        for upload in result.uploads():
            name = result.upload_name(upload.id)
            if await self._store_access.put(name, upload.blob, outbox / upload.id):
                result.shelved.append(upload.id)

        async def send_all(link: WorkerLink) -> None:
            for upload in (each for each in result.uploads() if each.id not in result.shelved):
                send = partial(self._send_chunk, link, upload.id)
                await send_chunks(outbox / upload.id, upload.blob.size, send)
            await self._send(link, result)

        await self._on_any_link(send_all)

    async def hand_back(self, link: WorkerLink) -> None:
        await link.send(self._inbox, encode(HandBack(task=self._task, worker=self._worker)))

    async def _send_chunk(self, link: WorkerLink, upload: str, position: int, data: bytes) -> None:
        chunk = UploadChunk(
            task=self._task, worker=self._worker, upload=upload, position=position, data=data
        )
        await self._send(link, chunk)

    async def _send(self, link: WorkerLink, report: Report) -> None:
        body, give_up_at = encode(report), time.monotonic() + _STALL_SECONDS
        while time.monotonic() < give_up_at:
            try:
                return await link.send(self._inbox, body)
            except InboxFull:
                await asyncio.sleep(_RETRY_SECONDS)
        raise Dropped("its coordinator's inbox stays full")

    async def _ask(self, question: Report, kind: type[AnyMessage]) -> AnyMessage:
        if (answer := await self._try_asking(question, kind)) is None:
            raise Dropped("its coordinator does not answer")
        return answer

    async def _try_asking(self, question: Report, kind: type[AnyMessage]) -> AnyMessage | None:
        async def ask(link: WorkerLink) -> bytes:
            async with asyncio.timeout(_ANSWER_SECONDS):
                while True:
                    try:
                        return await link.ask(self._inbox, encode(question), _ANSWER_SECONDS)
                    except InboxFull:
                        await asyncio.sleep(_RETRY_SECONDS)

        try:
            return decode(await self._on_any_link(ask), kind)
        except (TimeoutError, BadMessage):
            return None

    async def _on_any_link(self, action: Callable[[WorkerLink], Awaitable[Value]]) -> Value:
        gone_since = None
        while True:
            link = await self._link()
            try:
                return await action(link)
            except LinkLost:
                pass
            except Gone:
                gone_since = gone_since or time.monotonic()
                if link is self._first_link or time.monotonic() - gone_since > _REDECLARE_SECONDS:
                    raise Dropped("its coordinator has left") from None
            await asyncio.sleep(_RETRY_SECONDS)
