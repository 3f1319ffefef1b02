"""aio-pika's connection, with two faults mended.

It drops the broker's reason for refusing it, and keeps 5 KB of every channel that it has had.
"""

import asyncio
from typing import Any

import aio_pika
import aiormq
from aio_pika.abc import AbstractChannel, AbstractConnection, TimeoutType, UnderlayConnection
from pamqp import commands
from yarl import URL

from fedq_common.concurrency import within


class _Open(commands.Connection.Open):
    synchronous = False  # So that a Close in answer is read, and not called an invalid frame.


class _Protocol(aiormq.Connection):
    _observer: asyncio.Future[Any] | None = None

    @property
    def closing(self) -> asyncio.Future[Any]:
        """The same each time, or no callback could be removed from it."""
        if self._observer is None or self._observer.cancelled():
            self._observer = super().closing
        return self._observer

    @staticmethod
    async def _rpc(request: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request, commands.Connection.Open):
            request = _Open(virtual_host=request.virtual_host)
        return await aiormq.Connection._rpc(request, *args, **kwargs)


class _Underlay(UnderlayConnection):
    @classmethod
    async def make_connection(
        cls, url: URL, timeout: TimeoutType = None, **kwargs: Any
    ) -> aiormq.Connection:
        await within(timeout, (connection := _Protocol(url, **kwargs)).connect())
        return connection


class Connection(aio_pika.Connection):
    async def connect(self, timeout: TimeoutType = None) -> None:
        self.transport = await _Underlay.connect(
            self.url, self._on_connection_close, timeout=timeout, **self.kwargs
        )
        await self._on_connected()


async def open_channel(connection: AbstractConnection, *, confirms: bool) -> AbstractChannel:
    channel = await connection.channel(publisher_confirms=confirms, on_return_raises=confirms)
    if isinstance(channel, aio_pika.Channel) and (underlay := channel._channel):
        closing, callback = underlay.channel.connection.closing, underlay.close_callback
        channel.close_callbacks.add(lambda *_: closing.remove_done_callback(callback))
    return channel
