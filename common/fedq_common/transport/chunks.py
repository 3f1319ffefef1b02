"""Blobs as series of chunks, each far below the broker's limit on a message."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from fedq_common.concurrency import in_thread, task_group
from fedq_common.files import read_at, write_at
from fedq_protos.names import Blob
from fedq_protos.reports import CHUNK_BYTES, Chunk
from fedq_protos.wire import BadMessage, decode

_UNCONFIRMED_CHUNKS = 8


async def send_chunks(path: Path, size: int, send: Callable[[int, bytes], Awaitable[None]]) -> None:
    """Call `send(position, data)` for each chunk, a few at a time."""
    positions = iter(range(0, size, CHUNK_BYTES))

    async def keep_sending() -> None:
        for position in positions:
            await send(position, await in_thread(read_at, path, position, CHUNK_BYTES))

    async with task_group() as group:
        for _ in range(_UNCONFIRMED_CHUNKS):
            group.create_task(keep_sending())


async def receive_chunks(
    stream: AsyncGenerator[bytes, None], blob: Blob, path: Path, *, patience: float
) -> None:
    """Write a stream's chunks, in any order and with any repeats, until none is missing."""
    received: set[int] = set()
    async with aclosing(stream):
        while len(received) * CHUNK_BYTES < blob.size:
            async with asyncio.timeout(patience):
                chunk = decode(await anext(stream), Chunk)
            if chunk.position + len(chunk.data) > blob.size:
                raise BadMessage(f"a chunk lies outside the blob of {blob.size} bytes")
            await in_thread(write_at, path, chunk.position, chunk.data)
            received.add(chunk.position)
