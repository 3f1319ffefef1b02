"""Blobs as series of chunks, each far below the broker's limit on a message."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from fedq_common.blob_files import Assembly
from fedq_common.concurrency import in_thread, task_group
from fedq_common.files import read_at
from fedq_protos.names import Blob
from fedq_protos.reports import CHUNK_BYTES, Chunk
from fedq_protos.wire import BadMessage, decode

_UNCONFIRMED_CHUNKS = 8


async def send_chunks(path: Path, size: int, send: Callable[[int, bytes], Awaitable[None]]) -> None:
    """Call `send(position, data)` for each chunk: in order, and a few at a time."""
    window = asyncio.Semaphore(_UNCONFIRMED_CHUNKS)

    async def send_one(position: int, data: bytes) -> None:
        await send(position, data)
        window.release()

    async with task_group() as group:
        for position in range(0, size, CHUNK_BYTES):
            await window.acquire()
            data = await in_thread(read_at, path, position, min(CHUNK_BYTES, size - position))
            group.create_task(send_one(position, data))


async def receive_chunks(
    stream: AsyncGenerator[bytes, None], blob: Blob, path: Path, *, patience: float
) -> Blob:
    """Write a stream's chunks, in any order and with any repeats, until none is missing.

    Returns what the file then holds.
    """
    file, received = Assembly(path), set[int]()
    async with aclosing(stream):
        while len(received) * CHUNK_BYTES < blob.size:
            async with asyncio.timeout(patience):
                chunk = decode(await anext(stream), Chunk)
            if chunk.position + len(chunk.data) > blob.size:
                raise BadMessage(f"a chunk lies outside the blob of {blob.size} bytes")
            await in_thread(file.write, chunk.position, chunk.data)
            received.add(chunk.position)
    return await in_thread(file.blob)
