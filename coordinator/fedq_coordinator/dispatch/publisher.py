"""Publishing blobs when a worker first asks for them, once however many others follow."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from fedq_common.blob_store.interface import SMALLEST_STORED_BYTES
from fedq_common.concurrency import in_thread, in_thread_if_large
from fedq_common.errors import RunFailed
from fedq_common.files import read_at
from fedq_common.transport.chunks import ChunkSizer, send_chunks, whole_chunks
from fedq_common.transport.interface import CoordinatorLink, Gone
from fedq_coordinator.dispatch.blob_store import BlobStoreClient
from fedq_coordinator.dispatch.enclosures import Enclosures
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import CHUNK_BYTES, SMALL_BYTES, Chunk, Fetch, Location
from fedq_protos.tasks import Request, Task
from fedq_protos.wire import encode

# A worker that has no answer for long takes its coordinator for dead.
_STORING_SECONDS = 3
_REMEMBERED_TASKS = 64

# By hash, each blob with the history's key for its bytes.
_Named = dict[str, tuple[Blob, str]]


class Unservable(Exception):
    """To this worker. Another may do."""


@dataclass
class _Stream:
    blob: Blob
    start: int
    has_whole_chunks: bool
    name: str
    exists: asyncio.Task[bool]
    publishing: asyncio.Task[None]

    def suits(self, blob: Blob, fetch: Fetch) -> bool:
        is_readable = self.has_whole_chunks or bool(fetch.length)
        return self.blob == blob and self.start == fetch.position and is_readable


def _blobs_named_in(task: Request) -> _Named:
    kinds: dict[Blob, str] = {}
    if isinstance(task, Task):
        kinds = dict.fromkeys(task.work.states().values(), "bytes_state_down")
        kinds |= dict.fromkeys(task.data_blobs(), "bytes_data")
    return {blob.sha256: (blob, kinds.get(blob, "bytes_down")) for blob in task.blobs()}


def _for_every_worker(task: Request) -> list[Blob]:
    if not isinstance(task, Task):
        return task.blobs()
    others = {*task.data_blobs(), *task.work.states().values()}
    if task.patch:  # Most workers need only that.
        others.add(task.weights)
    return [blob for blob in task.blobs() if blob not in others]


class BlobPublisher:
    """The streams of one link. Streams never expire, so each leaves a marker file until deleted."""

    def __init__(
        self,
        link: CoordinatorLink,
        background: asyncio.TaskGroup,
        blobs: BlobFolder,
        markers: Path,
        count_bytes: Callable[[str, int], None],
        open_blobs: Callable[[], set[Blob]],
        blob_store: BlobStoreClient | None,
        workers: Mapping[str, int],
    ) -> None:
        self._link, self._background = link, background
        self._blobs, self._markers, self._count_bytes = blobs, markers, count_bytes
        self._open_blobs = open_blobs
        self._streams: dict[str, _Stream] = {}
        self._has_streams, self._sizer = True, ChunkSizer()
        self.enclosures = Enclosures(workers, self._sizer)
        self._blob_store = blob_store
        self._named = LRUCache[str, tuple[Request, _Named]](_REMEMBERED_TASKS)
        self._stored: dict[Blob, asyncio.Task[str | None]] = {}

    def enclosed_in(self, task: Request) -> dict[str, bytes]:
        """By their hashes. They are too small to be worth a thread."""
        enclosed = {}
        for blob in self.enclosures.choose(task.site, _for_every_worker(task)):
            with suppress(OSError):  # Its worker's fetch will say what is wrong with it.
                enclosed[blob.sha256] = self._blobs.path(blob).read_bytes()
                self._count_bytes("bytes_down", blob.size)
        return enclosed

    def _named_in(self, task: Request) -> _Named:
        """Remembered, since a group's worker may ask for each of hundreds of shards."""
        known = self._named.get(task.id)
        if known is None or known[0] is not task:
            known = self._named[task.id] = task, _blobs_named_in(task)
        return known[1]

    async def locate(self, task: Request, fetch: Fetch) -> Location:
        if fetch.sha256 not in (named := self._named_in(task)):
            return Location()
        blob, kind = named[fetch.sha256]
        # A stream costs some 20 ms to create and delete, which a few small copies do not repay.
        if blob.size > SMALL_BYTES or (kind == "bytes_down" and not self.enclosures.is_small(blob)):
            may_store = fetch.from_shelf and task.site == POOL and blob.size > SMALLEST_STORED_BYTES
            if may_store and (location := await self._in_store(blob, kind)):
                return location
            self._retire(fetch.broken)
            if self._has_streams and not fetch.avoids_streams:
                stream = self._stream_for(task, blob, fetch, kind)
                await asyncio.wait([stream.exists])
                if stream.exists.result():
                    return Location(stream=stream.name)
        return await self._chunk(blob, fetch, kind)

    async def _chunk(self, blob: Blob, fetch: Fetch, kind: str) -> Location:
        if not fetch.length and blob.size > CHUNK_BYTES:
            raise Unservable("this worker's fedq is too old for a broker without streams")
        position, length = (
            min(fetch.position, blob.size),
            min(fetch.length or blob.size, CHUNK_BYTES),
        )
        try:
            path = self._blobs.path(blob)
            data = await in_thread_if_large(blob.size, read_at, path, position, length)
        except FileNotFoundError:
            self._require_released(blob)
            return Location()
        if len(data) < min(length, blob.size - position):
            raise RunFailed(f"{self._blobs.path(blob)} is cut short; restore it from a backup")
        self._count_bytes(kind, len(data))
        return Location(data=data, position=position)

    def _stream_for(self, task: Request, blob: Blob, fetch: Fetch, kind: str) -> _Stream:
        for stream in (each for each in self._streams.values() if each.suits(blob, fetch)):
            return stream
        start = fetch.position
        # A site's user may read `model.*`, and of the rest only its own names.
        prefix = "model" if kind == "bytes_down" else f"data.{task.site}"
        name = f"{prefix}.{secrets.token_hex(16)}"
        exists = self._background.create_task(self._create(name))
        publishing = self._background.create_task(self._publish(name, kind))
        self._streams[name] = _Stream(blob, start, not fetch.length, name, exists, publishing)
        return self._streams[name]

    async def _in_store(self, blob: Blob, kind: str) -> Location | None:
        async def store_blob(blob_store: BlobStoreClient) -> str | None:
            if name := await blob_store.put(self._blobs.path(blob)):
                self._count_bytes(kind, blob.size)
            return name

        if blob not in self._stored:
            if not (self._blob_store and self._blob_store.is_usable):
                return None
            self._stored[blob] = self._background.create_task(store_blob(self._blob_store))
        await asyncio.wait([storing := self._stored[blob]], timeout=_STORING_SECONDS)
        if not storing.done():
            return Location(ask_again=True)
        return Location(shelved=name) if (name := storing.result()) else None

    async def _create(self, name: str) -> bool:
        await in_thread((self._markers / name).touch)
        if not (exists := await self._link.create_stream(name)):
            self._has_streams = False
            (self._markers / name).unlink()
        return exists

    async def _publish(self, name: str, kind: str) -> None:
        async def send(position: int, data: bytes) -> None:
            self._count_bytes(kind, len(data))
            with sizer.timing(len(data)):
                await self._link.append(name, encode(Chunk(position=position, data=data)))

        stream = self._streams.get(name)
        if stream is None or not await asyncio.shield(stream.exists):
            return
        blob, sizer = stream.blob, whole_chunks() if stream.has_whole_chunks else self._sizer
        try:
            await send_chunks(self._blobs.path(blob), range(stream.start, blob.size), sizer, send)
        except FileNotFoundError:
            self._require_released(blob)
        except Gone:  # Its readers will ask again, and must not be sent to half a stream.
            self._retire(name)

    def _require_released(self, blob: Blob) -> None:
        """A blob may vanish only because its task closed and a commit removed it."""
        if blob in self._open_blobs():
            raise RunFailed(f"{self._blobs.path(blob)} is missing; restore it from a backup")

    def delete_unneeded(self) -> None:
        needed = self._open_blobs() if self._streams or self._stored else set()
        for blob in self._stored.keys() - needed:
            if self._stored[blob].done() and (name := self._stored.pop(blob).result()):
                assert self._blob_store
                self._background.create_task(self._blob_store.delete(name))
        for stream in [each for each in self._streams.values() if each.blob not in needed]:
            self._retire(stream.name)

    def _retire(self, name: str | None) -> None:
        async def retire(stream: _Stream) -> None:
            if await asyncio.shield(stream.exists):
                stream.publishing.cancel()
                await delete_streams(self._link, [self._markers / stream.name])

        if name and name in self._streams:
            self._background.create_task(retire(self._streams.pop(name)))


async def delete_streams(link: CoordinatorLink, markers: list[Path]) -> None:
    for marker in markers:
        await link.delete_stream(marker.name)
        marker.unlink(missing_ok=True)
