"""Blobs as series of chunks, each small enough to cross the link in a moment."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

from fedq_common.blob_files import Assembly
from fedq_common.concurrency import in_thread, in_thread_if_large, task_group
from fedq_common.files import read_at
from fedq_protos.reports import CHUNK_BYTES, SMALL_BYTES, Chunk
from fedq_protos.wire import BadMessage, decode

_IN_FLIGHT = 8
_SMALLEST_BYTES = 2**14
# For all that is in flight to cross. A lost connection wastes at most this much of the link.
_FLIGHT_SECONDS = 2
_FASTEST_GROWTH = 8


class ChunkSizer:
    """Fits chunks to the rate that one direction of a link has lately shown."""

    def __init__(self, smallest: int = _SMALLEST_BYTES, largest: int = CHUNK_BYTES) -> None:
        self._smallest, self._largest = min(smallest, largest), largest
        self._delivered = 0
        self.size = self._smallest

    @property
    def window(self) -> int:
        return _IN_FLIGHT * self.size

    @property
    def enclosable(self) -> int:
        """What may go in one message beside something else."""
        return min(self.window, SMALL_BYTES)

    @property
    def is_fast(self) -> bool:
        return self.size == self._largest

    def reset(self) -> None:
        self.size = self._smallest

    @contextmanager
    def timing(self, length: int) -> Iterator[None]:
        """Around one chunk's way there, and its receipt's way back."""
        began, before = time.monotonic(), self._delivered
        yield
        self._delivered += length
        seconds = max(time.monotonic() - began, 1e-6)
        fitting = int((self._delivered - before) / seconds * _FLIGHT_SECONDS / _IN_FLIGHT)
        if seconds < _FLIGHT_SECONDS:  # A link that was not kept busy is no slower for it.
            fitting = max(self.size, min(fitting, _FASTEST_GROWTH * length))
        self.size = min(max(fitting, self._smallest), self._largest)


def whole_chunks() -> ChunkSizer:
    """For a reader of the first release, which counts them."""
    return ChunkSizer(smallest=CHUNK_BYTES)


async def in_chunks(
    span: range, sizer: ChunkSizer, move: Callable[[int, int], Awaitable[None]]
) -> None:
    """Call `move(position, length)` until the span is covered: in order, and a few at a time."""
    position = span.start

    async def keep_moving() -> None:
        nonlocal position
        while length := min(sizer.size, span.stop - position):
            position += length
            await move(position - length, length)

    async with task_group() as group:
        for _ in span[:: sizer.size][:_IN_FLIGHT]:
            group.create_task(keep_moving())


async def send_chunks(
    path: Path, span: range, sizer: ChunkSizer, send: Callable[[int, bytes], Awaitable[None]]
) -> None:
    in_order = asyncio.Lock()

    async def send_one(position: int, length: int) -> None:
        async with in_order:
            data = await in_thread(read_at, path, position, length)
        await send(position, data)

    await in_chunks(span, sizer, send_one)


async def receive_chunks(
    stream: AsyncGenerator[bytes, None], size: int, file: Assembly, *, patience: float
) -> None:
    """Write a stream's chunks, in any order and with any repeats, until none is missing."""
    async with aclosing(stream):
        while file.arrived < size:
            async with asyncio.timeout(patience):
                chunk = decode(await anext(stream), Chunk)
            await write_chunk(file, size, chunk.position, chunk.data)


async def write_chunk(file: Assembly, size: int, position: int, data: bytes) -> None:
    if position + len(data) > size:
        raise BadMessage(f"a chunk lies outside the blob of {size} bytes")
    await in_thread_if_large(size, file.write, position, data)
