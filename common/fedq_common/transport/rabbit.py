"""The transport on RabbitMQ. docs/formats.md shows the layout of queues and exchanges."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import structlog
from aio_pika import DeliveryMode, ExchangeType, Message
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage
from aiormq.exceptions import ChannelAccessRefused, ChannelPreconditionFailed
from yarl import URL

from fedq_common.blob_store.interface import BlobStore
from fedq_common.concurrency import race, task_group
from fedq_common.transport.address import parse_urls, why_no_streams, without_secrets
from fedq_common.transport.amqp import Consumer, Receipts
from fedq_common.transport.interface import (
    Delivery,
    Gone,
    InboxFull,
    InboxMessage,
    LinkLost,
    QueueStats,
)
from fedq_common.transport.rabbit_calls import RabbitCallerLink, RabbitServiceLink
from fedq_common.transport.rabbit_link import RabbitLink

log = structlog.get_logger()

_TASK_QUEUE: dict[str, Any] = {
    "x-queue-type": "quorum",
    # A task stays unacknowledged while it trains, so that a dead worker's moves on at once.
    "x-consumer-timeout": 7 * 24 * 3600 * 1000,
}
_INBOX: dict[str, Any] = {
    "x-expires": 3600 * 1000,
    "x-max-length-bytes": 256 * 2**20,
    "x-overflow": "reject-publish",
}
_PREFETCH = 8
_SMALL_TASK_BYTES = 2**16
_DECLARING_CHANNELS = 8
_QUEUE_POLL_SECONDS = 0.5
# Each look at a missing queue costs the broker a channel and an error in its log.
_LONGEST_POLL_SECONDS = 2
_IDLE_SECONDS = 45


class _CoordinatorLink(RabbitLink):
    """Declares the queues and streams that it uses, so a new link restores what a broker lost."""

    def __init__(self, inbox: str, sites: list[str]) -> None:
        super().__init__()
        self._key, self._inbox, self._sites = inbox, f"inbox.{inbox}", sites
        self._messages = Consumer(self._session)
        self._receipts = Receipts(self._session, batch=_PREFETCH // 2)
        self._streams_channel: AbstractChannel | None = None
        self._proven: set[str] = set()  # The sites whose queues have confirmed a task.
        self._one_stream = asyncio.Lock()

    async def open(self, url: URL) -> None:
        await super().open(url)
        self._has_streams = not why_no_streams(url)
        channel = await self._session.channel(self._session.consuming)
        inbox = await self._declare_classic(channel, self._inbox, _INBOX)
        # A channel does one thing at a time, and each new queue waits for the broker's disk.
        async with task_group() as declaring:
            for first in range(min(len(self._sites), _DECLARING_CHANNELS)):
                declaring.create_task(self._declare(self._sites[first::_DECLARING_CHANNELS]))
        # An answer that is lost is missed by its asker, so a confirmation would tell nobody more.
        self._answering = await self._session.channel(self._session.publishing, confirms=False)
        await self._messages.start(inbox, _PREFETCH)

    async def _declare(self, sites: list[str]) -> None:
        call, channel = self._call, await self._session.passing_channel(self._session.consuming)
        inbox = await call(channel.get_queue(self._inbox, ensure=False))
        for site in sites:
            up = channel.declare_exchange(f"up.{site}", ExchangeType.DIRECT, durable=True)
            await call(inbox.bind(await call(up), self._key))
            await call(channel.declare_queue(f"tasks.{site}", durable=True, arguments=_TASK_QUEUE))
        await call(channel.close())

    async def close(self) -> None:
        try:
            await self._receipts.flush()
        finally:
            await super().close()

    async def send_task(self, site: str, body: bytes, expiry: float | None = None) -> None:
        queue, message = f"tasks.{site}", _persistent(body, expiry)
        try:
            if site in self._proven:
                channel = (
                    self._session.small if len(body) < _SMALL_TASK_BYTES else self._session.bulk
                )
                return await self._publish(channel, "", queue, message)
            # A quorum queue whose node was killed just after its birth never confirms anything.
            await race(
                self._publish(self._session.small, "", queue, message),
                self._delete_when_stuck(queue),
            )
            return self._proven.add(site)
        except (Gone, InboxFull) as error:
            raise self._session.lose(f"the queue {queue} did not take a task") from error

    async def queue_stats(self, site: str) -> QueueStats:
        workers, queued = await self._count(f"tasks.{site}")
        _, unread = await self._count(self._inbox)
        return QueueStats(workers, queued, unread)

    async def _count(self, queue: str) -> tuple[int, int]:
        found = await self._manage(self._session.small.declare_queue(queue, passive=True))
        counts = found.declaration_result
        return counts.consumer_count or 0, counts.message_count or 0

    async def receive(self) -> InboxMessage:
        try:
            message = await self._messages.next()
        except Gone as error:
            raise self._session.lose("the inbox is gone") from error
        site = (message.exchange or "").removeprefix("up.")
        reply = partial(self._reply, self._answering, message)
        return InboxMessage(site, message.body, partial(self._receipts.add, message), reply)

    async def delete_inbox(self) -> None:
        await self._manage(self._session.small.queue_delete(self._inbox))

    async def create_stream(self, name: str) -> bool:
        arguments: dict[str, Any] = {"x-queue-type": "stream"}
        self._has_streams = self._has_streams and await self._unless_refused(
            lambda channel: channel.declare_queue(name, durable=True, arguments=arguments)
        )
        return self._has_streams

    async def _unless_refused(self, act: Callable[[AbstractChannel], Awaitable[object]]) -> bool:
        """A refusal closes its channel, so streams are managed on one of their own."""

        async def attempt(channel: AbstractChannel) -> bool:
            try:
                await act(channel)
            except (ChannelAccessRefused, ChannelPreconditionFailed) as error:
                log.warning("the broker refuses streams; doing without", reason=str(error))
                self._streams_channel = None
                return False
            return True

        async with self._one_stream:
            channel = self._streams_channel = (
                self._streams_channel
                or await self._session.passing_channel(self._session.publishing)
            )
            return await self._manage(attempt(channel))

    async def append(self, stream: str, body: bytes) -> None:
        try:
            await self._publish(self._session.bulk, "", stream, _persistent(body))
        except InboxFull as error:  # A stream refuses entries only while it is being deleted.
            raise Gone(stream) from error

    async def delete_stream(self, name: str) -> None:
        await self._unless_refused(lambda channel: channel.queue_delete(name))


class _WorkerLink(RabbitLink):
    """Declares nothing, so that a site's user needs no right to configure."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self._site = site
        self._tasks: tuple[AbstractChannel, Consumer] | None = None

    async def open(self, url: URL) -> None:
        await super().open(url)
        async with task_group() as group:
            for channel in (self._session.small, self._session.bulk):
                group.create_task(self._await_answers(channel))

    async def next_task(self) -> Delivery:
        while True:
            self._tasks = self._tasks or await self._subscribe()
            channel, tasks = self._tasks
            try:
                async with asyncio.timeout(_IDLE_SECONDS):
                    message = await tasks.next()
            except Gone as error:
                raise self._session.lose("the task queue is gone") from error
            except TimeoutError:
                # A node that is cut off from its cluster keeps its subscribers, and gives them
                # nothing. It cannot take a new one.
                self._tasks = await self._subscribe()
                await self._close_channel(channel)
            else:
                return Delivery(
                    message.body, bool(message.redelivered), partial(self._ack, message)
                )

    async def _ack(self, message: AbstractIncomingMessage) -> None:
        await self._call(message.ack())

    async def _subscribe(self) -> tuple[AbstractChannel, Consumer]:
        pause = _QUEUE_POLL_SECONDS
        while True:
            with suppress(Gone):  # No coordinator has declared the site yet.
                return await self._consume(f"tasks.{self._site}", prefetch=1)
            await asyncio.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_POLL_SECONDS)

    async def _consume(
        self, name: str, prefetch: int, offset: str | None = None
    ) -> tuple[AbstractChannel, Consumer]:
        channel = await self._session.passing_channel(self._session.consuming)
        consumer = Consumer(self._session)
        try:
            queue = await self._call(channel.get_queue(name, ensure=False))
            await consumer.start(queue, prefetch, offset=offset)
        except BaseException:
            await self._close_channel(channel)
            raise
        return channel, consumer

    async def _close_channel(self, channel: AbstractChannel) -> None:
        with suppress(LinkLost, Gone):
            await self._call(channel.close())

    async def send(self, inbox: str, body: bytes) -> None:
        await self._publish(self._session.bulk, f"up.{self._site}", inbox, _persistent(body))

    async def ask(self, inbox: str, body: bytes, timeout: float, *, bulk: bool = False) -> bytes:
        channel = self._session.bulk if bulk else self._session.small
        return await self._ask(channel, f"up.{self._site}", inbox, body, timeout)

    async def read_stream(self, name: str) -> AsyncGenerator[bytes, None]:
        channel, entries = await self._consume(name, _PREFETCH, offset="first")
        try:
            while True:
                message = await entries.next()
                await self._call(message.ack())
                yield message.body
        finally:
            await self._close_channel(channel)


AnyLink = TypeVar("AnyLink", bound=RabbitLink)


class RabbitTransport:
    shard_finders = None

    def __init__(self, url: str, blob_store: BlobStore | None = None) -> None:
        """`url` may list several nodes of one cluster."""
        self._nodes, self.blob_store = parse_urls(url), blob_store
        self.address = without_secrets(*self._nodes)

    async def coordinator_link(self, inbox: str, sites: list[str]) -> _CoordinatorLink:
        return await self._open(partial(_CoordinatorLink, inbox, sites))

    async def worker_link(self, site: str) -> _WorkerLink:
        return await self._open(partial(_WorkerLink, site))

    async def service_link(self) -> RabbitServiceLink:
        return await self._open(RabbitServiceLink)

    async def caller_link(self) -> RabbitCallerLink:
        return await self._open(RabbitCallerLink)

    async def _open(self, new_link: Callable[[], AnyLink]) -> AnyLink:
        """To the first node that works. One that fails goes to the back of the line."""
        failures: list[LinkLost] = []
        for node in list(self._nodes):
            try:
                link = await _opened(new_link(), node)
            except LinkLost as error:
                failures.append(error)
                self._send_to_the_back(node)
            else:
                link.when_broken(partial(self._send_to_the_back, node))
                return link
        # A node that is down says less than one that has answered.
        raise max(failures, key=lambda error: type(error) is not LinkLost)

    def _send_to_the_back(self, node: URL) -> None:
        self._nodes.remove(node)
        self._nodes.append(node)


async def _opened(link: AnyLink, url: URL) -> AnyLink:
    try:
        await link.open(url)
    except BaseException as error:
        await link.close()
        if isinstance(error, Gone):
            raise LinkLost(str(error)) from error
        raise
    return link


def _persistent(body: bytes, expiry: float | None = None) -> Message:
    return Message(body, delivery_mode=DeliveryMode.PERSISTENT, expiration=expiry)
