"""Finding out what a broker is and what it lets us do, and leaving it as it was."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aio_pika import Message
from aio_pika.abc import AbstractChannel
from aiormq import exceptions

from fedq_common.transport.rabbit_calls import EXCHANGE, RabbitCallerLink


class Rights(NamedTuple):
    works: bool  # for the site that was asked about
    coordinates: bool
    # May take other sites' tasks or send its own.
    oversteps: bool


class RabbitProbe(RabbitCallerLink):
    """RabbitMQ checks a right by name, before it looks for the thing. So asking it to unbind or
    delete an exchange that does not exist tests the right to a queue of that name.
    """

    @property
    def version(self) -> str:
        transport = self._session.consuming.transport
        assert transport
        return str(transport.connection.server_properties.get("version"))

    async def rights(self, site: str) -> Rights:
        other = secrets.token_hex(8)
        own = [f"tasks.{site}", f"model.{other}", f"data.{site}.{other}"]
        works = all([await self._may_pipe(name, f"up.{site}") for name in own])
        sends_tasks = await self._may(lambda on: on.default_exchange.publish(Message(b""), other))
        declares = [f"{kind}.{other}" for kind in ("tasks", "up", "inbox", "model", "data")]
        coordinates = (
            sends_tasks
            and await self._may_pipe(f"up.{other}", f"inbox.{other}")
            and all([await self._may_configure(name) for name in declares])
        )
        reads_others = await self._may_pipe(f"tasks.{other}", f"up.{site}")
        return Rights(works, coordinates, sends_tasks or reads_others)

    async def why_no_streams(self) -> str | None:
        """The one trial that makes something: a stream, which it writes, reads and deletes."""
        channel = await self._session.passing_channel(self._session.publishing)

        async def attempt() -> str | None:
            name, read = f"model.{secrets.token_hex(16)}", asyncio.Queue[object]()
            try:
                stream = await channel.declare_queue(
                    name, durable=True, arguments={"x-queue-type": "stream"}
                )
            except (exceptions.ChannelAccessRefused, exceptions.ChannelPreconditionFailed) as error:
                return f"it refuses them: {error}"
            await channel.default_exchange.publish(Message(b""), name)
            await channel.set_qos(prefetch_count=1)
            await stream.consume(read.put, arguments={"x-stream-offset": "first"})
            await read.get()
            await channel.queue_delete(name)
            return None

        return await self._call(attempt())

    async def may_call(self, harmless_call: bytes) -> bool:
        """Whether or not a service is there to answer."""

        async def send(channel: AbstractChannel) -> None:
            message = Message(harmless_call, expiration=1, user_id=self._user)
            await (await channel.get_exchange(EXCHANGE, ensure=False)).publish(message, "")

        return await self._may(send)

    async def _may_pipe(self, read: str, write: str) -> bool:
        async def unbind(channel: AbstractChannel) -> None:
            await (await channel.get_exchange(write, ensure=False)).unbind(read)

        return await self._may(unbind)

    async def _may_configure(self, name: str) -> bool:
        return await self._may(lambda channel: channel.exchange_delete(name))

    async def _may(self, act: Callable[[AbstractChannel], Awaitable[object]]) -> bool:
        channel = await self._session.passing_channel(self._session.publishing)

        async def attempt() -> bool:
            try:
                await act(channel)
            except exceptions.ChannelAccessRefused:
                return False
            except (exceptions.ChannelNotFoundEntity, exceptions.DeliveryError):
                pass
            return True

        return await self._call(attempt())
