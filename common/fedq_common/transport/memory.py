"""A broker made of Python objects, for a coordinator and workers on one event loop."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakValueDictionary

from fedq_common.transport.interface import (
    AlreadyServed,
    Delivery,
    Gone,
    InboxMessage,
    IncomingCall,
    LinkLost,
    QueueStats,
)
from fedq_protos.names import Blob

_INBOX_MESSAGES = 32

# What can be waited on, by kind and name, so that a change wakes only those whom it concerns.
_Place = tuple[Literal["tasks", "inbox", "stream", "calls"], str]
_CALLS: _Place = ("calls", "")


class _Post(NamedTuple):
    sender: str
    body: bytes
    answer: asyncio.Future[bytes] | None

    async def reply(self, body: bytes) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_result(body)


class _QueuedTask(NamedTuple):
    body: bytes
    expires_at: float
    redelivered: bool = False


class MemoryTransport:
    address = "in-process"
    blob_store = None

    def __init__(
        self, user: str = "local", *, has_streams: bool = True, shares_shards: bool = False
    ) -> None:
        self.shard_finders: dict[str, Callable[[Blob], Path]] | None = {} if shares_shards else None
        self.user, self.has_streams = user, has_streams
        self.calls: deque[_Post] | None = None
        self.is_served = False
        self.tasks: defaultdict[str, deque[_QueuedTask]] = defaultdict(deque)
        self.consumers: defaultdict[str, set[object]] = defaultdict(set)
        self.inboxes: dict[str, deque[_Post]] = {}
        self.streams: dict[str, list[bytes]] = {}
        self._changes: WeakValueDictionary[_Place, asyncio.Event] = WeakValueDictionary()

    def wanted_tasks(self, site: str) -> deque[_QueuedTask]:
        """As on RabbitMQ, one expires only at the head of its queue."""
        queue = self.tasks[site]
        while queue and queue[0].expires_at < time.monotonic():
            queue.popleft()
        return queue

    async def next_change(self, place: _Place) -> None:
        await self._changes.setdefault(place, asyncio.Event()).wait()

    def announce_change(self, *places: _Place) -> None:
        """Everywhere, if no place is given."""
        for place in places or list(self._changes):
            if change := self._changes.pop(place, None):
                change.set()

    async def coordinator_link(self, inbox: str, sites: list[str]) -> "_CoordinatorLink":
        self.inboxes.setdefault(inbox, deque())
        return _CoordinatorLink(self, inbox)

    async def worker_link(self, site: str) -> "_WorkerLink":
        return _WorkerLink(self, site)

    async def service_link(self) -> "_ServiceLink":
        if self.is_served:
            raise AlreadyServed("another service is running there")
        return _ServiceLink(self)

    async def caller_link(self) -> "_CallerLink":
        return _CallerLink(self)


class _Link:
    def __init__(self, broker: MemoryTransport) -> None:
        self._broker = broker
        self._closed = asyncio.Event()

    async def wait_lost(self) -> LinkLost:
        await self._closed.wait()
        return LinkLost("the link was closed")

    async def close(self) -> None:
        self._closed.set()
        self._broker.announce_change()

    def _require_live(self) -> MemoryTransport:
        if self._closed.is_set():
            raise LinkLost("the link was closed")
        return self._broker

    def _changing(self, place: _Place) -> MemoryTransport:
        """The broker, which the caller may change in that place before its next await."""
        self._require_live().announce_change(place)
        return self._broker

    async def _until(self, place: _Place, condition: Callable[[], object]) -> None:
        self._require_live()
        while not condition():
            await self._broker.next_change(place)
            self._require_live()


class _CoordinatorLink(_Link):
    def __init__(self, broker: MemoryTransport, inbox: str) -> None:
        super().__init__(broker)
        self._name = inbox
        self._place: _Place = ("inbox", inbox)
        self._inbox = broker.inboxes[inbox]
        self._unacked: list[_Post] = []

    async def close(self) -> None:
        self._inbox.extendleft(reversed(self._unacked))
        self._unacked.clear()
        await super().close()

    async def send_task(self, site: str, body: bytes, expiry: float | None = None) -> None:
        task = _QueuedTask(body, time.monotonic() + (expiry or math.inf))
        self._changing(("tasks", site)).tasks[site].append(task)

    async def queue_stats(self, site: str) -> QueueStats:
        broker = self._require_live()
        queued = len(broker.wanted_tasks(site))
        return QueueStats(len(broker.consumers[site]), queued, len(self._inbox))

    async def receive(self) -> InboxMessage:
        await self._until(self._place, lambda: self._inbox)
        self._changing(self._place)  # Makes room for a sender.
        post = self._inbox.popleft()
        self._unacked.append(post)

        async def ack() -> None:
            self._require_live()
            self._unacked.remove(post)

        return InboxMessage(post.sender, post.body, ack, post.reply)

    async def delete_inbox(self) -> None:
        self._changing(self._place).inboxes.pop(self._name, None)

    async def create_stream(self, name: str) -> bool:
        if self._changing(("stream", name)).has_streams:
            self._broker.streams[name] = []
        return self._broker.has_streams

    async def append(self, stream: str, body: bytes) -> None:
        if stream not in self._changing(("stream", stream)).streams:
            raise Gone(stream)
        self._broker.streams[stream].append(body)

    async def delete_stream(self, name: str) -> None:
        self._changing(("stream", name)).streams.pop(name, None)


class _WorkerLink(_Link):
    def __init__(self, broker: MemoryTransport, site: str) -> None:
        super().__init__(broker)
        self._site = site
        self._queue = broker.tasks[site]
        self._unacked: _QueuedTask | None = None

    async def close(self) -> None:
        self._broker.consumers[self._site].discard(self)
        if self._unacked is not None:
            self._queue.appendleft(self._unacked._replace(redelivered=True))
            self._unacked = None
        await super().close()

    async def next_task(self) -> Delivery:
        self._require_live().consumers[self._site].add(self)
        await self._until(
            ("tasks", self._site),
            lambda: self._unacked is None and self._broker.wanted_tasks(self._site),
        )
        task = self._unacked = self._queue.popleft()
        return Delivery(task.body, task.redelivered, self._ack)

    async def _ack(self) -> None:
        self._changing(("tasks", self._site))
        self._unacked = None

    async def send(self, inbox: str, body: bytes) -> None:
        await self._post(inbox, _Post(self._site, body, None))

    async def ask(self, inbox: str, body: bytes, timeout: float, *, bulk: bool = False) -> bytes:
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        async with asyncio.timeout(timeout):
            await self._post(inbox, _Post(self._site, body, answer))
            return await answer

    async def _post(self, inbox: str, post: _Post) -> None:
        inboxes = self._broker.inboxes
        await self._until(("inbox", inbox), lambda: len(inboxes.get(inbox, ())) < _INBOX_MESSAGES)
        if inbox not in inboxes:
            raise Gone(inbox)
        self._changing(("inbox", inbox)).inboxes[inbox].append(post)

    async def read_stream(self, name: str) -> AsyncGenerator[bytes, None]:
        streams, index = self._broker.streams, 0

        def can_go_on() -> bool:
            return name not in streams or index < len(streams[name])

        while True:
            await self._until(("stream", name), can_go_on)
            if name not in streams:
                raise Gone(name)
            yield streams[name][index]
            index += 1


class _ServiceLink(_Link):
    def __init__(self, broker: MemoryTransport) -> None:
        super().__init__(broker)
        self._calls = broker.calls = broker.calls or deque()
        self._unacked: list[_Post] = []
        broker.is_served = True

    async def close(self) -> None:
        if not self._closed.is_set():
            self._calls.extendleft(reversed(self._unacked))
            self._broker.is_served = False
        await super().close()

    async def next_call(self) -> IncomingCall:
        while True:
            await self._until(_CALLS, lambda: self._calls)
            post = self._calls.popleft()
            if post.answer and not post.answer.cancelled():
                break
        self._unacked.append(post)

        async def ack() -> None:
            self._require_live()
            self._unacked.remove(post)

        return IncomingCall(post.sender, post.body, ack, post.reply)


class _CallerLink(_Link):
    async def call(self, body: bytes, timeout: float) -> bytes:
        if (calls := self._changing(_CALLS).calls) is None:
            raise Gone("there is no service")
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        calls.append(_Post(self._broker.user, body, answer))
        async with asyncio.timeout(timeout):
            return await answer
