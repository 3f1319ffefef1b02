"""What every kind of link to RabbitMQ does: publishing, and questions by direct reply-to."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from aio_pika import Message
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage, AbstractQueue
from yarl import URL

from fedq_common.concurrency import race
from fedq_common.transport.amqp import CALL_SECONDS, Session
from fedq_common.transport.interface import Gone, LinkLost
from fedq_common.transport.turns import Turns

Value = TypeVar("Value")

_REPLY_TO = "amq.rabbitmq.reply-to"
# For the largest chunk at 0.1 Mbit/s. On a link that is known to be slow they are far smaller.
_BULK_SECONDS = 180
_STUCK_SECONDS = 7
_SMALL_ANSWER_BYTES = 2**14


class RabbitLink:
    """Owns one session. Once that is lost every call raises LinkLost, and a new link is needed."""

    def __init__(self) -> None:
        self._session = Session()
        self._call = self._session.call
        self._answers: dict[str | None, asyncio.Future[bytes]] = {}
        self._mending = asyncio.Lock()
        self._when_broken: Callable[[], None] = lambda: None
        self._publishes = defaultdict[AbstractChannel, Turns](Turns)
        self._questions = defaultdict[AbstractChannel, Turns](Turns)

    async def wait_lost(self) -> LinkLost:
        return await self._session.wait_lost()

    def when_broken(self, callback: Callable[[], None]) -> None:
        self._when_broken = callback

    async def close(self) -> None:
        if self._session.is_lost:
            self._when_broken()
        await self._session.close()

    async def open(self, url: URL) -> None:
        await self._session.connect(url)

    async def _manage(self, operation: Awaitable[Value]) -> Value:
        """One missing queue closes the channel, and fails every call that is on it."""
        try:
            return await self._call(operation)
        except Gone as error:
            raise self._session.lose(str(error)) from error

    async def _declare_classic(
        self, channel: AbstractChannel, name: str, arguments: dict[str, Any]
    ) -> AbstractQueue:
        """It lives on one node. While that node is down, a cluster leaves this call unanswered."""
        arguments = arguments | {"x-queue-type": "classic"}
        declaring = self._call(channel.declare_queue(name, durable=True, arguments=arguments))
        return await race(declaring, self._delete_when_stuck(name))

    async def _delete_when_stuck(self, queue: str) -> NoReturn:
        """Nothing is lost for good: the next link declares it anew, and senders try again."""
        await asyncio.sleep(_STUCK_SECONDS)
        async with self._mending:
            # Under an alarm this waits too, so the queue is blamed only if the connection works.
            channel = await self._session.passing_channel(self._session.publishing)
            await asyncio.sleep(1)
            await self._manage(channel.queue_delete(queue))
            raise self._session.lose(f"the queue {queue} was stuck and has been deleted")

    async def _publish(
        self, channel: AbstractChannel, exchange: str, key: str, message: Message
    ) -> None:
        async def publish() -> None:
            target = await channel.get_exchange(exchange, ensure=False)
            await target.publish(message, key, mandatory=channel.publisher_confirms)

        seconds = _BULK_SECONDS if channel is self._session.bulk else CALL_SECONDS
        try:
            async with self._publishes[channel].timeout(seconds):
                await self._call(publish(), None)
        except TimeoutError:
            raise self._session.lose_to_silence(seconds) from None

    async def _await_answers(self, channel: AbstractChannel) -> None:
        """To the questions that will be asked on this channel."""
        answers = await self._call(channel.get_queue(_REPLY_TO, ensure=False))
        await self._call(answers.consume(self._on_answer, no_ack=True))

    async def _on_answer(self, message: AbstractIncomingMessage) -> None:
        if answer := self._answers.pop(message.correlation_id, None):
            answer.set_result(message.body)

    async def _ask(
        self,
        channel: AbstractChannel,
        exchange: str,
        key: str,
        body: bytes,
        timeout: float,
        user: str | None = None,
    ) -> bytes:
        ticket = secrets.token_hex(8)
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._answers[ticket] = answer
        question = Message(
            body, reply_to=_REPLY_TO, correlation_id=ticket, expiration=timeout, user_id=user
        )
        try:
            async with self._questions[channel].timeout(timeout):
                await self._publish(channel, exchange, key, question)
                return await self._session.wait(answer)
        finally:
            self._answers.pop(ticket, None)

    async def _reply(
        self, small: AbstractChannel, question: AbstractIncomingMessage, body: bytes
    ) -> None:
        channel = small if len(body) < _SMALL_ANSWER_BYTES else self._session.bulk
        # Any other address would let the asker write, through us, into a queue of its choice.
        if question.reply_to and question.reply_to.startswith(f"{_REPLY_TO}."):
            answer = Message(body, correlation_id=question.correlation_id)
            with suppress(Gone):
                await self._publish(channel, "", question.reply_to, answer)
