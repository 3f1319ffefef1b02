"""Calls to the service on RabbitMQ: one exchange, and one queue with one consumer."""

from functools import partial
from typing import Any

from aio_pika import ExchangeType
from yarl import URL

from fedq_common.transport.amqp import Consumer
from fedq_common.transport.interface import Gone, IncomingCall
from fedq_common.transport.rabbit_link import RabbitLink

EXCHANGE = "service"
_CALLS = "service.calls"
_QUEUE: dict[str, Any] = {
    "x-max-length-bytes": 256 * 2**20,
    "x-overflow": "reject-publish",
}
_PREFETCH = 64


class RabbitServiceLink(RabbitLink):
    async def open(self, url: URL) -> None:
        await super().open(url)
        channel = await self._session.channel(self._session.consuming)
        queue = await self._declare_classic(channel, _CALLS, _QUEUE)
        exchange = channel.declare_exchange(EXCHANGE, ExchangeType.FANOUT, durable=True)
        await self._call(queue.bind(await self._call(exchange)))
        self._incoming = Consumer(self._session)
        # Not an exclusive queue as the lock: a cluster keeps that locked while its node is down.
        await self._incoming.start(queue, _PREFETCH, exclusive=True)

    async def next_call(self) -> IncomingCall:
        try:
            message = await self._incoming.next()
        except Gone as error:
            raise self._session.lose("the queue of calls is gone") from error

        reply = partial(self._reply, self._session.small, message)
        return IncomingCall(message.user_id, message.body, lambda: self._call(message.ack()), reply)


class RabbitCallerLink(RabbitLink):
    """Declares nothing: a caller's user needs only the right to write to the exchange."""

    async def open(self, url: URL) -> None:
        await super().open(url)
        self._user = url.user or "guest"  # whom aio-pika logs in as
        await self._await_answers(self._session.bulk)

    async def call(self, body: bytes, timeout: float) -> bytes:
        return await self._ask(self._session.bulk, EXCHANGE, "", body, timeout, self._user)
