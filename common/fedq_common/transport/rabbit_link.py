"""What every kind of link to RabbitMQ does: publishing, and questions by direct reply-to."""

import asyncio
import secrets
from contextlib import suppress

from aio_pika import Message
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage
from yarl import URL

from fedq_common.transport.amqp import CALL_SECONDS, Session
from fedq_common.transport.interface import Gone

_REPLY_TO = "amq.rabbitmq.reply-to"
# Long enough for a window of chunks to cross a link of 1 Mbit/s.
_BULK_SECONDS = 180


class RabbitLink:
    def __init__(self) -> None:
        self._session = Session()
        self._call = self._session.call
        self._answers: dict[str | None, asyncio.Future[bytes]] = {}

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
            await target.publish(message, key, mandatory=channel.publisher_confirms)

        await self._call(
            publish(), _BULK_SECONDS if channel is self._session.bulk else CALL_SECONDS
        )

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
            async with asyncio.timeout(timeout):
                await self._publish(channel, exchange, key, question)
                return await self._session.wait(answer)
        finally:
            self._answers.pop(ticket, None)

    async def _reply(
        self, channel: AbstractChannel, question: AbstractIncomingMessage, body: bytes
    ) -> None:
        # Any other address would let the asker write, through us, into a queue of its choice.
        if question.reply_to and question.reply_to.startswith(f"{_REPLY_TO}."):
            answer = Message(body, correlation_id=question.correlation_id)
            with suppress(Gone):
                await self._publish(channel, "", question.reply_to, answer)
