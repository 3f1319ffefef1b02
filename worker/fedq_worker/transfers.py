"""A task's downloads and uploads. Each goes on from what has arrived, on whichever link is next."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedq_common.blob_files import Assembly, Coverage, remove
from fedq_common.concurrency import in_thread_if_large
from fedq_common.transport.chunks import (
    ChunkSizer,
    in_chunks,
    receive_chunks,
    send_chunks,
    write_chunk,
)
from fedq_common.transport.interface import Gone, LinkLost, WorkerLink
from fedq_protos.names import Blob
from fedq_protos.reports import (
    Fetch,
    Location,
    Result,
    TransferProgress,
    Upload,
    UploadChunk,
)
from fedq_protos.wire import BadMessage
from fedq_worker.blob_store import BlobStoreAccess
from fedq_worker.task_session import ANSWER_SECONDS, Closed, TaskSession, Unanswered

_DOWNLOAD_ATTEMPTS = 3
# For the largest chunk at 0.1 Mbit/s.
_SILENCE_SECONDS = 180


@dataclass
class LinkQuality:
    """What a worker has learnt of its link. It outlasts tasks, and only ever saves time."""

    up: ChunkSizer = field(default_factory=ChunkSizer)
    down: ChunkSizer = field(default_factory=ChunkSizer)
    # A stream's chunks suit the coordinator's link, and may be too large for this one.
    has_failed_a_stream: bool = False

    def lost(self) -> None:
        self.up.reset()
        self.down.reset()


@contextmanager
def _told(
    session: TaskSession, done: Callable[[], int], total: int, *, is_upload: bool
) -> Iterator[None]:
    began, before = time.monotonic(), done()

    def progress() -> TransferProgress:
        rate = max(0, done() - before) / max(time.monotonic() - began, 1e-3)
        return TransferProgress(
            is_upload=is_upload, done=done(), total=total, bytes_per_second=int(rate)
        )

    session.transfer = progress
    try:
        yield
    finally:
        session.transfer = lambda: None


class Download:
    """One blob, into a file that may hold its beginning from an earlier task."""

    def __init__(
        self,
        session: TaskSession,
        quality: LinkQuality,
        store: BlobStoreAccess,
        blob: Blob,
        path: Path,
    ) -> None:
        self._session, self._quality, self._store = session, quality, store
        self._blob, self._file = blob, Assembly(path)
        self._last_stream: str | None = None
        self._patience: float = ANSWER_SECONDS

    async def complete(self) -> None:
        blob = self._blob
        self._store.open(await self._session.claimed())
        with _told(self._session, lambda: self._file.arrived, blob.size, is_upload=False):
            for _ in range(_DOWNLOAD_ATTEMPTS):
                with suppress(BadMessage):
                    if await self._is_fetched():
                        return
                self._start_over()
        raise OSError(
            f"blob {blob.sha256[:12]} did not match its hash in {_DOWNLOAD_ATTEMPTS} downloads"
        )

    def _start_over(self) -> None:
        remove(self._file.path)
        self._file = Assembly(self._file.path)

    async def _is_fetched(self) -> bool:
        while self._file.arrived < self._blob.size or not self._file.path.exists():
            try:
                if name := await self._session.on_any_link(self._advance):
                    self._start_over()
                    if await self._store.get(name, self._blob, self._file.path):
                        return True
            except TimeoutError:
                if not self._session.is_answered:
                    raise Unanswered from None
                # Its answer was lost, or is still behind larger ones.
                self._quality.down.reset()
                self._patience = min(2 * self._patience, _SILENCE_SECONDS)
        return await in_thread_if_large(self._blob.size, self._file.blob) == self._blob

    async def _advance(self, link: WorkerLink) -> str | None:
        """Returns the blob's name in the blob store, if it is to be found there."""
        quality, file = self._quality, self._file
        location = await self._ask(
            link,
            file.arrived,
            quality.down.size,
            from_shelf=self._store.suits(self._blob),
            avoids_streams=quality.has_failed_a_stream and not quality.down.is_fast,
        )

        async def ask_for_chunk(position: int, length: int) -> None:
            with quality.down.timing(length):
                await self._ask(link, position, length, from_shelf=False, avoids_streams=True)

        if location.stream:
            await self._read(link, location.stream)
        elif location.data is not None:
            await in_chunks(range(file.arrived, self._blob.size), quality.down, ask_for_chunk)
        return location.shelved

    async def _ask(
        self, link: WorkerLink, position: int, length: int, from_shelf: bool, avoids_streams: bool
    ) -> Location:
        """Writes any chunk that comes with the answer."""
        wanted = Fetch(
            task=self._session.task,
            worker=self._session.worker,
            sha256=self._blob.sha256,
            broken=self._last_stream,
            from_shelf=from_shelf,
            position=position,
            length=length,
            avoids_streams=avoids_streams,
        )
        location = await self._session.ask(link, wanted, Location, self._patience)
        self._patience = ANSWER_SECONDS
        if location == Location():
            raise Closed
        if location.data is not None:
            await write_chunk(self._file, self._blob.size, location.position, location.data)
        return location

    async def _read(self, link: WorkerLink, stream: str) -> None:
        """If it is asked for again after this, the stream is to blame, unless the link is."""
        self._last_stream = stream
        try:
            with suppress(Gone):
                await receive_chunks(
                    link.read_stream(stream), self._blob.size, self._file, patience=_SILENCE_SECONDS
                )
        except (LinkLost, TimeoutError):
            self._quality.has_failed_a_stream, self._last_stream = True, None
            raise


class Reporting:
    """An outcome's files, and then the result that names them."""

    def __init__(
        self, session: TaskSession, sizer: ChunkSizer, store: BlobStoreAccess, outbox: Path
    ) -> None:
        self._session, self._sizer, self._store, self._outbox = session, sizer, store, outbox
        self._confirmed = defaultdict[str, Coverage](Coverage)

    async def _is_sent_whole(self, result: Result) -> bool:
        """All in one message, if it is small and the link holds."""
        uploads, session = result.uploads(), self._session
        if not session.may_enclose or sum(e.blob.size for e in uploads) > self._sizer.enclosable:
            return False
        # Too little to be worth a thread.
        enclosed = {each.id: (self._outbox / each.id).read_bytes() for each in uploads}
        whole = result.model_copy(update={"claim": session.unanswered_claim, "enclosed": enclosed})
        with suppress(LinkLost, Gone):
            await session.send(session.first_link, whole)
            return True
        return False

    async def send(self, result: Result) -> None:
        if await self._is_sent_whole(result):
            return
        session = self._session
        self._store.open(await session.claimed())
        for upload in result.uploads():
            name = result.upload_name(upload.id)
            if await self._store.put(name, upload.blob, self._outbox / upload.id):
                result.shelved.append(upload.id)
        uploads = [each for each in result.uploads() if each.id not in result.shelved]

        async def send_the_rest(link: WorkerLink) -> None:
            if self._confirmed:
                await self._learn_what_arrived()
            for upload in uploads:
                await self._upload(link, upload)
            await session.send(link, result)

        def done() -> int:
            return sum(each.end for each in self._confirmed.values())

        with _told(session, done, sum(each.blob.size for each in uploads), is_upload=True):
            await session.on_any_link(send_the_rest)

    async def _learn_what_arrived(self) -> None:
        """The broker may have taken more than it confirmed, or lost what it did."""
        reply = await self._session.heartbeat(asks_what_arrived=True)
        if reply and reply.arrived is not None:
            for upload in self._confirmed:
                self._confirmed[upload] = Coverage(reply.arrived.get(upload, 0))

    async def _upload(self, link: WorkerLink, upload: Upload) -> None:
        session, sizer, size = self._session, self._sizer, upload.blob.size
        confirmed = self._confirmed[upload.id]

        async def send(position: int, data: bytes) -> None:
            chunk = UploadChunk(
                task=session.task,
                worker=session.worker,
                upload=upload.id,
                position=position,
                data=data,
            )
            await session.send(link, chunk)
            confirmed.add(position, len(data))

        async def send_at_the_readers_rate(position: int, data: bytes) -> None:
            # The last ones hold up nothing. Nor does a coordinator that is away: the broker
            # keeps them for it.
            if position + sizer.window >= size or not session.is_answered:
                return await send(position, data)
            with sizer.timing(len(data)):
                await send(position, data)
                await session.heartbeat()
            return None

        rest = range(confirmed.end, size)
        await send_chunks(self._outbox / upload.id, rest, sizer, send_at_the_readers_rate)
