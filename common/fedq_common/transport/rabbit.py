"""The transport on RabbitMQ. docs/protocol.md shows the layout of queues and exchanges."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from aio_pika import DeliveryMode, ExchangeType, Message
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage
from yarl import URL

from fedq_common.concurrency import race
from fedq_common.transport.amqp import CALL_SECONDS, Consumer, Session, parse_url, without_secrets
from fedq_common.transport.interface import Census, Delivery, Gone, InboxFull, Letter, LinkLost

Value = TypeVar("Value")

_TASK_QUEUE: dict[str, Any] = {
    "x-queue-type": "quorum",
    # A task stays unacknowledged while it trains, so that a dead worker's moves on at once.
    "x-consumer-timeout": 7 * 24 * 3600 * 1000,
}
_INBOX: dict[str, Any] = {
    "x-queue-type": "classic",
    "x-expires": 3600 * 1000,
    "x-max-length-bytes": 256 * 2**20,
    "x-overflow": "reject-publish",
}
_REPLY_TO = "amq.rabbitmq.reply-to"
_PREFETCH = 8
# Long enough for a window of chunks to cross a link of 1 Mbit/s.
_BULK_SECONDS = 180
_QUEUE_POLL_SECONDS = 0.5
_STUCK_SECONDS = 7


class _Link:
    def __init__(self) -> None:
        self._session = Session()
        self._call = self._session.call

    async def wait_lost(self) -> str:
        return await self._session.wait_lost()

    async def close(self) -> None:
        await self._session.close()

    async def open(self, url: URL) -> None:
        await self._session.connect(url)

    async def _publish(
        self, channel: AbstractChannel, exchange: str, key: str, message: Message
    ) -> None:
        async def publish() -> None:
            target = await channel.get_exchange(exchange, ensure=False)
            await target.publish(message, key)

        await self._call(
            publish(), _BULK_SECONDS if channel is self._session.bulk else CALL_SECONDS
        )


class _CoordinatorLink(_Link):
    def __init__(self, inbox: str, sites: list[str]) -> None:
        super().__init__()
        self._key, self._inbox, self._sites = inbox, f"inbox.{inbox}", sites
        self._letters = Consumer(self._session)
        self._mending = asyncio.Lock()

    async def open(self, url: URL) -> None:
        await super().open(url)
        channel = await self._session.channel(self._session.consuming)
        inbox = await self._call(channel.declare_queue(self._inbox, durable=True, arguments=_INBOX))
        for site in self._sites:
            up = channel.declare_exchange(f"up.{site}", ExchangeType.DIRECT, durable=True)
            await self._call(inbox.bind(await self._call(up), self._key))
            await self._call(
                channel.declare_queue(f"tasks.{site}", durable=True, arguments=_TASK_QUEUE)
            )
        await self._letters.start(inbox, _PREFETCH)

    async def send_task(self, site: str, body: bytes) -> None:
        queue = f"tasks.{site}"
        try:
            await race(
                self._publish(self._session.small, "", queue, _persistent(body)),
                self._delete_when_stuck(queue),
            )
        except (Gone, InboxFull) as error:
            raise self._session.lose(f"the queue {queue} did not take a task") from error

    async def _delete_when_stuck(self, queue: str) -> NoReturn:
        """A quorum queue whose node was killed just after its birth never confirms anything again.
        Nothing in it is lost for good: the next link declares it anew, and tasks are issued again.
        """
        await asyncio.sleep(_STUCK_SECONDS)
        async with self._mending:
            # Under an alarm this waits too, so the queue is blamed only if the connection works.
            channel = await self._session.passing_channel(self._session.publishing)
            await asyncio.sleep(1)
            await self._manage(channel.queue_delete(queue))
            raise self._session.lose(f"the queue {queue} was stuck and has been deleted")

    async def census(self, site: str) -> Census:
        workers, queued = await self._count(f"tasks.{site}")
        _, unread = await self._count(self._inbox)
        return Census(workers, queued, unread)

    async def _count(self, queue: str) -> tuple[int, int]:
        found = await self._manage(self._session.small.declare_queue(queue, passive=True))
        counts = found.declaration_result
        return counts.consumer_count or 0, counts.message_count or 0

    async def _manage(self, operation: Awaitable[Value]) -> Value:
        """One missing queue closes the channel, and fails every call that is on it."""
        try:
            return await self._call(operation)
        except Gone as error:
            raise self._session.lose(str(error)) from error

    async def receive(self) -> Letter:
        try:
            message = await self._letters.next()
        except Gone as error:
            raise self._session.lose("the inbox is gone") from error
        site = (message.exchange or "").removeprefix("up.")

        async def reply(body: bytes) -> None:
            # Any other address would let a site write, through us, into a queue of its choice.
            if message.reply_to and message.reply_to.startswith(f"{_REPLY_TO}."):
                answer = Message(body, correlation_id=message.correlation_id)
                with suppress(Gone):
                    await self._publish(self._session.small, "", message.reply_to, answer)

        return Letter(site, message.body, lambda: self._call(message.ack()), reply)

    async def delete_inbox(self) -> None:
        await self._manage(self._session.small.queue_delete(self._inbox))

    async def create_stream(self, name: str) -> None:
        arguments: dict[str, Any] = {"x-queue-type": "stream"}
        await self._manage(
            self._session.small.declare_queue(name, durable=True, arguments=arguments)
        )

    async def append(self, stream: str, body: bytes) -> None:
        try:
            await self._publish(self._session.bulk, "", stream, _persistent(body))
        except InboxFull as error:  # A stream refuses entries only while it is being deleted.
            raise Gone(stream) from error

    async def delete_stream(self, name: str) -> None:
        await self._manage(self._session.small.queue_delete(name))


class _WorkerLink(_Link):
    """Declares nothing, so that a site's user needs no right to configure."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self._site = site
        self._tasks: Consumer | None = None
        self._answers: dict[str | None, asyncio.Future[bytes]] = {}

    async def open(self, url: URL) -> None:
        await super().open(url)
        answers = await self._call(self._session.small.get_queue(_REPLY_TO, ensure=False))
        await self._call(answers.consume(self._on_answer, no_ack=True))

    async def _on_answer(self, message: AbstractIncomingMessage) -> None:
        if answer := self._answers.pop(message.correlation_id, None):
            answer.set_result(message.body)

    async def next_task(self) -> Delivery:
        while self._tasks is None:
            try:
                _, self._tasks = await self._consume(f"tasks.{self._site}", prefetch=1)
            except Gone:  # No coordinator has declared the site yet.
                await asyncio.sleep(_QUEUE_POLL_SECONDS)
        try:
            message = await self._tasks.next()
        except Gone as error:
            raise self._session.lose("the task queue is gone") from error
        return Delivery(message.body, bool(message.redelivered), lambda: self._call(message.ack()))

    async def _consume(
        self, name: str, prefetch: int, **arguments: str
    ) -> tuple[AbstractChannel, Consumer]:
        channel = await self._session.passing_channel(self._session.consuming)
        consumer = Consumer(self._session)
        try:
            queue = await self._call(channel.get_queue(name, ensure=False))
            await consumer.start(queue, prefetch, **arguments)
        except BaseException:
            await self._close_channel(channel)
            raise
        return channel, consumer

    async def _close_channel(self, channel: AbstractChannel) -> None:
        with suppress(LinkLost, Gone):
            await self._call(channel.close())

    async def send(self, inbox: str, body: bytes) -> None:
        await self._publish(self._session.bulk, f"up.{self._site}", inbox, _persistent(body))

    async def ask(self, inbox: str, body: bytes, timeout: float) -> bytes:
        ticket = secrets.token_hex(8)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._answers[ticket] = answer
        question = Message(body, reply_to=_REPLY_TO, correlation_id=ticket, expiration=timeout)
        try:
            async with asyncio.timeout(timeout):
                await self._publish(self._session.small, f"up.{self._site}", inbox, question)
                return await self._session.wait(answer)
        finally:
            self._answers.pop(ticket, None)

    async def read_stream(self, name: str) -> AsyncGenerator[bytes, None]:
        channel, entries = await self._consume(name, _PREFETCH, **{"x-stream-offset": "first"})
        try:
            while True:
                message = await entries.next()
                await self._call(message.ack())
                yield message.body
        finally:
            await self._close_channel(channel)


AnyLink = TypeVar("AnyLink", bound=_Link)


class RabbitTransport:
    def __init__(self, url: str) -> None:
        self._url = parse_url(url)
        self.address = without_secrets(self._url)

    async def coordinator_link(self, inbox: str, sites: list[str]) -> _CoordinatorLink:
        return await self._open(_CoordinatorLink(inbox, sites))

    async def worker_link(self, site: str) -> _WorkerLink:
        return await self._open(_WorkerLink(site))

    async def _open(self, link: AnyLink) -> AnyLink:
        try:
            await link.open(self._url)
        except BaseException as error:
            await link.close()
            if isinstance(error, Gone):
                raise LinkLost(str(error)) from error
            raise
        return link


def _persistent(body: bytes) -> Message:
    return Message(body, delivery_mode=DeliveryMode.PERSISTENT)
