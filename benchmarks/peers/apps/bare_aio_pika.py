"""The workload's bytes through the broker and nothing else: no hash, file, sum or commit.

As fedq does, it sends the weights once to a stream, and each client's copy back through one queue,
in persistent and confirmed chunks. Weights of one chunk go to a queue for each client instead.

python -m bare_aio_pika server|CLIENT URL
"""

import asyncio
import sys

import aio_pika
import numpy as np
import numpy_weights
from aio_pika.abc import AbstractChannel, AbstractExchange, AbstractQueue
from trial_link import CLIENTS, FOLDER, ROUNDS, Stopwatch

CHUNK_BYTES, IN_FLIGHT = 2 * 2**20, 8
FIRST = FOLDER / "first.npz"
CHUNKS = -(-FIRST.stat().st_size // CHUNK_BYTES)
IS_STREAMED = CHUNKS > 1


async def send(exchange: AbstractExchange, key: str, chunks: list[bytes], sender: str) -> None:
    async def keep_sending() -> None:
        for chunk in waiting:
            await exchange.publish(aio_pika.Message(chunk, delivery_mode=2, app_id=sender), key)

    waiting = iter(chunks)
    await asyncio.gather(*(keep_sending() for _ in range(IN_FLIGHT)))


class Receiver:
    def __init__(self) -> None:
        self._arrived = asyncio.Queue()

    async def listen(self, queue: AbstractQueue) -> None:
        await queue.consume(self._arrived.put)

    async def take(self, count: int) -> list[bytes]:
        """Of so many chunks, those of the first one's sender."""
        kept, sender = [], None
        for _ in range(count):
            await (message := await self._arrived.get()).ack()
            if message.app_id == (sender := sender or message.app_id):
                kept.append(message.body)
        return kept


async def serve(inbound: Receiver, down: AbstractExchange) -> None:
    content = FIRST.read_bytes()
    chunks = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
    await inbound.take(CLIENTS)
    stopwatch = Stopwatch()
    for _ in range(ROUNDS):
        sending = send(down, "", chunks, "server")
        _, chunks = await asyncio.gather(sending, inbound.take(CLIENTS * CHUNKS))
        stopwatch.end_round()
    (FOLDER / "returned.npz").write_bytes(b"".join(chunks))
    numpy_weights.save_final(dict(np.load(FOLDER / "returned.npz")))
    await asyncio.Event().wait()


async def echo(inbound: Receiver, channel: AbstractChannel, name: str) -> None:
    chunks = [b""]
    while True:
        await send(channel.default_exchange, "up", chunks, name)
        chunks = await inbound.take(CHUNKS)


async def main(name: str, url: str) -> None:
    bytes(2**24)  # As in fedq's processes, glibc then uses freed chunks again.
    reading, writing = [await (await aio_pika.connect(url)).channel() for _ in range(2)]
    await reading.set_qos(prefetch_count=IN_FLIGHT)
    down = await writing.declare_exchange("down", aio_pika.ExchangeType.FANOUT)
    up, inbound = await reading.declare_queue("up", durable=True), Receiver()
    if name == "server":
        await inbound.listen(up)
        return await serve(inbound, down)
    queue = await reading.declare_queue(
        "weights" if IS_STREAMED else name,
        durable=True,
        arguments={"x-queue-type": "stream" if IS_STREAMED else "quorum"},
    )
    await queue.bind("down")
    await inbound.listen(queue)
    return await echo(inbound, writing, name)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
