"""The in-memory broker, behind lines that are slow, repeat, reorder, go silent and break."""

import asyncio
import time
from collections import Counter
from functools import partial

from fedq_common.concurrency import race
from fedq_common.transport.interface import LinkLost
from fedq_common.transport.memory import MemoryTransport
from fedq_common.transport.reconnect import until_lost
from fedq_common.transport.turns import Turns
from simulation.clock import process

# As a link to RabbitMQ gives up on a call, or on connecting.
_SILENCE_SECONDS, _CONNECT_SECONDS = 20, 10
# A small message has a connection of its own, and does not queue behind chunks.
_SMALL_BYTES = 2**14
_FRAMING_BYTES = 200


class Broker(MemoryTransport):
    def __init__(self, **options):
        super().__init__(**options)
        self._changes = {}  # A weak one would wake its waiters in the garbage collector's order.
        self.back_at = 0

    def wipe(self):
        for kept in (self.tasks, self.inboxes, self.streams):
            kept.clear()


class Line:
    """One machine's way to the broker, and the transport of whatever runs there."""

    address, blob_store, shard_finders = "the simulated broker", None, None

    def __init__(self, broker, random):
        self._broker, self.random = broker, random
        self.megabits, self.latency = 1000, 0.002
        self.moved = Counter()
        self.compute_seconds = {}  # Of its machine, by the kind of task.
        self._ends, self._free_at, self._links = Counter(), Counter(), []

    def suffer(self, fault, seconds):
        self._ends[fault] = time.monotonic() + seconds

    def has(self, fault):
        return time.monotonic() < self._ends[fault]

    def heal(self):
        self._ends.clear()

    async def reset(self):
        links, self._links = self._links, []
        for way, free_at in self._free_at.items():  # What was still queued never crosses.
            self.moved[way] -= max(0, free_at - time.monotonic()) * self.megabits * 1e6 / 8
        self._free_at.clear()
        for link in links:
            await link.close()

    async def cross(self, way, size=0):
        size, now = size + _FRAMING_BYTES, time.monotonic()
        self.moved[way] += size
        seconds = size * 8e-6 / (0.5 if self.has("throttle") else self.megabits)
        if size > _SMALL_BYTES:
            self._free_at[way] = max(now, self._free_at[way]) + seconds
            seconds = self._free_at[way] - now
        seconds += self.latency + 1.5 * self.has("delay")
        await asyncio.sleep(seconds + (self.random.random() if self.has("reorder") else 0))
        give_up_at = time.monotonic() + _SILENCE_SECONDS
        while self.has("partition"):
            if time.monotonic() > give_up_at:
                await self.reset()
                raise LinkLost("no answer")
            await asyncio.sleep(0.25)

    async def _open(self, connect):
        await asyncio.sleep(_CONNECT_SECONDS if self.has("partition") else 10 * self.latency)
        if (
            process.get().is_dead
            or self.has("partition")
            or time.monotonic() < self._broker.back_at
        ):
            raise LinkLost("no answer")
        self._links.append(link := await connect())
        return _Link(self, link)

    async def coordinator_link(self, inbox, sites):
        return await self._open(partial(self._broker.coordinator_link, inbox, sites))

    async def worker_link(self, site):
        return await self._open(partial(self._broker.worker_link, site))


class _Link:
    def __init__(self, line, link):
        self._line, self._link = line, link
        self.wait_lost, self.close = link.wait_lost, link.close
        self._questions = {False: Turns(), True: Turns()}

    async def _cross(self, way, size=0):
        self._link._require_live()
        await race(self._line.cross(way, size), until_lost(self._link))
        self._link._require_live()

    async def _call(self, act, *arguments, may_repeat=False):
        """The link can be lost before it takes effect, or after."""
        await self._cross("up", sum(len(each) for each in arguments if isinstance(each, bytes)))
        answer = await act(*arguments)
        if may_repeat and self._line.has("duplicates"):
            await act(*arguments)
        await self._cross("down", len(answer) if isinstance(answer, bytes) else 0)
        return answer

    def __getattr__(self, name):
        may_repeat = name in ("send", "send_task", "append")
        return partial(self._call, getattr(self._link, name), may_repeat=may_repeat)

    async def ask(self, inbox, body, timeout, *, bulk=False):
        async with self._questions[bulk].timeout(timeout):
            return await self._call(self._link.ask, inbox, body, None, may_repeat=True)

    async def next_task(self):
        delivery = await self._link.next_task()
        await self._cross("down", len(delivery.body))

        async def ack():  # It has no answer.
            await self._cross("up")
            await delivery.ack()

        return delivery._replace(ack=ack)

    async def receive(self):
        is_prefetched = bool(self._link._inbox)
        message = await self._link.receive()
        if len(message.body) > _SMALL_BYTES or not is_prefetched:
            await self._cross("down", len(message.body))
        return message._replace(reply=partial(self._call, message.reply))

    async def read_stream(self, name):
        await self._cross("up")
        async for body in self._link.read_stream(name):
            await self._cross("down", len(body))
            yield body
