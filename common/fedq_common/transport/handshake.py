"""An aio-pika connection that keeps the broker's reason for refusing it, which aiormq drops."""

from typing import Any

import aio_pika
import aiormq
from aio_pika.abc import TimeoutType, UnderlayConnection
from pamqp import commands
from yarl import URL

from fedq_common.concurrency import within


class _Open(commands.Connection.Open):
    synchronous = False  # So that a Close in answer is read, and not called an invalid frame.


class _Handshake(aiormq.Connection):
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
        await within(timeout, (connection := _Handshake(url, **kwargs)).connect())
        return connection


class Connection(aio_pika.Connection):
    async def connect(self, timeout: TimeoutType = None) -> None:
        self.transport = await _Underlay.connect(
            self.url, self._on_connection_close, timeout=timeout, **self.kwargs
        )
        await self._on_connected()
