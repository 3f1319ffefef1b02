"""Three aio-pika connections that live and die together, and fail in only a few known ways."""

import asyncio
import re
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeVar

from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage, AbstractQueue
from aiormq import exceptions
from yarl import URL

from fedq_common.concurrency import task_group
from fedq_common.errors import InvalidInput, one_line
from fedq_common.transport.address import tls_context
from fedq_common.transport.connection import Connection, open_channel
from fedq_common.transport.diagnosis import diagnose
from fedq_common.transport.interface import AccessRefused, AlreadyServed, Gone, InboxFull, LinkLost

Value = TypeVar("Value")

_HEARTBEAT_SECONDS = 20
_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 3
CALL_SECONDS = 20
_RECEIPT_SECONDS = 0.05
_SMALL_BYTES = 2**20


class Session:
    """A broker under an alarm stops reading any connection that publishes. So acknowledgements
    have a connection of their own, and small messages one where no chunk stands before them.
    """

    def __init__(self) -> None:
        self._connections: list[AbstractConnection] = []
        self._calls: set[asyncio.Future[Any]] = set()
        self._lost: asyncio.Future[LinkLost] = asyncio.get_running_loop().create_future()

    async def connect(self, url: URL) -> None:
        try:
            # Read for each link, so that a renewed certificate needs no restart.
            tls = await asyncio.to_thread(tls_context, url) if url.scheme == "amqps" else None
        except InvalidInput as error:
            raise AccessRefused(str(error)) from error
        url = url.with_query(heartbeat=url.query.get("heartbeat", _HEARTBEAT_SECONDS))
        self.consuming = await self._connect(url, tls)

        async def for_publishing() -> tuple[AbstractConnection, AbstractChannel]:
            return (connection := await self._connect(url, tls)), await self.channel(connection)

        async with task_group() as group:
            small, bulk = group.create_task(for_publishing()), group.create_task(for_publishing())
        (self.publishing, self.small), (_, self.bulk) = small.result(), bulk.result()

    async def _connect(self, url: URL, tls: ssl.SSLContext | None) -> AbstractConnection:
        connection = Connection(url, ssl_context=tls)
        self._connections.append(connection)
        try:
            await connection.connect(timeout=_CONNECT_SECONDS)
        except TimeoutError as error:
            raise LinkLost(f"no answer in {_CONNECT_SECONDS} s") from error
        except (OSError, EOFError, StopAsyncIteration, exceptions.AMQPError) as error:
            raise diagnose(error) from error
        except ValueError as error:
            raise AccessRefused(f"its host or virtual host is not a valid name: {error}") from error
        connection.close_callbacks.add(self._on_close)
        return connection

    async def channel(
        self, connection: AbstractConnection, *, confirms: bool = True
    ) -> AbstractChannel:
        """A channel without which the session is lost."""
        channel = await self.passing_channel(connection, confirms=confirms)
        channel.close_callbacks.add(self._on_close)
        return channel

    async def passing_channel(
        self, connection: AbstractConnection, *, confirms: bool = True
    ) -> AbstractChannel:
        return await self.call(open_channel(connection, confirms=confirms))

    def _on_close(self, _sender: object, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._lose_to(error)
        else:
            self.lose("the connection was closed")

    def _lose_to(self, error: BaseException) -> LinkLost:
        if isinstance(error, exceptions.ChannelPreconditionFailed) and (
            refusal := re.search("(cannot declare|inequivalent arg).*", str(error))
        ):
            return self.lose(f"it refuses a queue that fedq needs: {refusal[0]}", AccessRefused)
        if not isinstance(error, exceptions.ChannelAccessRefused):
            return self.lose(one_line(error))
        if (detail := str(error).removeprefix("ACCESS_REFUSED - ")).endswith("in exclusive use"):
            return self.lose("another service is running there", AlreadyServed)
        return self.lose(f"these credentials are not for this purpose: {detail}", AccessRefused)

    def lose(self, reason: str, kind: type[LinkLost] = LinkLost) -> LinkLost:
        """The first loss is the one that everybody hears of."""
        if not self._lost.done():
            self._lost.set_result(kind(reason))
        return copy(self._lost.result())

    def lose_to_silence(self, seconds: float) -> LinkLost:
        return self.lose(
            f"no answer in {seconds:g} s; the network is down, or it has a memory or disk alarm"
        )

    async def wait_lost(self) -> LinkLost:
        return copy(await asyncio.shield(self._lost))

    @property
    def is_lost(self) -> bool:
        return self._lost.done()

    def require_live(self) -> None:
        if self.is_lost:
            raise copy(self._lost.result())

    @contextmanager
    def on_loss(self, callback: Callable[[object], None]) -> Iterator[None]:
        self._lost.add_done_callback(callback)
        try:
            yield
        finally:
            self._lost.remove_done_callback(callback)

    def start(self, operation: Awaitable[Value]) -> asyncio.Future[Value]:
        """Nobody need await a call on a channel whose failure loses the session."""
        call = asyncio.ensure_future(operation)
        self._calls.add(call)
        call.add_done_callback(self._forget)
        return call

    async def call(
        self, operation: Awaitable[Value], seconds: float | None = CALL_SECONDS
    ) -> Value:
        """Await an aio-pika call. It outlives a cancelled caller, as it would close its channel."""
        call = self.start(operation)
        await self._first_of(call, seconds)
        if not call.done():
            raise self.lose_to_silence(seconds or 0)
        try:
            return call.result()
        except (exceptions.PublishError, exceptions.ChannelNotFoundEntity) as error:
            raise Gone(str(error)) from error
        except exceptions.DeliveryError as error:
            raise InboxFull from error
        except (Exception, asyncio.CancelledError) as error:
            # aiormq ends the calls on a dying connection with whatever ended it, even a bare
            # Exception or a cancellation.
            raise self._lose_to(error) from error

    async def wait(self, future: asyncio.Future[Value]) -> Value:
        """Await a future that only a live session can resolve."""
        if not future.done():
            await self._first_of(future, None)
        self.require_live()
        return future.result()

    async def _first_of(self, future: asyncio.Future[Any], seconds: float | None) -> None:
        await asyncio.wait(
            [future, self._lost], timeout=seconds, return_when=asyncio.FIRST_COMPLETED
        )

    def _forget(self, call: asyncio.Future[Any]) -> None:
        self._calls.discard(call)
        if not call.cancelled():
            call.exception()  # Its caller has seen it, or has left.

    async def close(self) -> None:
        self.lose("the link was closed")
        closing = [asyncio.ensure_future(each.close()) for each in self._connections]
        self._connections = []
        for call in closing:
            call.add_done_callback(self._forget)
        if closing:
            await asyncio.wait(closing, timeout=_CLOSE_SECONDS)
        for unfinished in [*closing, *self._calls]:
            unfinished.cancel()


class Consumer:
    """A queue's deliveries, to be awaited one at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._arrived: asyncio.Queue[AbstractIncomingMessage | None] = asyncio.Queue()

    async def start(
        self,
        queue: AbstractQueue,
        prefetch: int,
        *,
        exclusive: bool = False,
        offset: str | None = None,
    ) -> None:
        call, channel = self._session.call, queue.channel
        await call(channel.set_qos(prefetch_count=prefetch))
        underlay = await call(channel.get_underlay_channel())
        underlay.on_consumer_cancel_callbacks.add(self._on_end)
        channel.close_callbacks.add(self._on_end)
        arguments: dict[str, Any] = {"x-stream-offset": offset} if offset else {}
        await call(queue.consume(self._arrived.put, exclusive=exclusive, arguments=arguments))

    async def _on_end(self, *_: object) -> None:
        self._arrived.put_nowait(None)

    async def next(self) -> AbstractIncomingMessage:
        """Raises Gone if the queue was deleted."""
        with self._session.on_loss(lambda _: self._arrived.put_nowait(None)):
            message = await self._arrived.get()
        self._session.require_live()
        if message is None:
            raise Gone("the queue was deleted")
        return message


class Receipts:
    """Acknowledges one channel's deliveries a few at a time, since each write wakes the broker."""

    def __init__(self, session: Session, batch: int) -> None:
        self._session, self._batch = session, batch
        self._owed: list[AbstractIncomingMessage] = []
        self._timer: asyncio.TimerHandle | None = None
        self._sending: asyncio.Future[None] | None = None

    async def add(self, message: AbstractIncomingMessage) -> None:
        """For this delivery and all before it."""
        self._session.require_live()
        self._owed.append(message)
        if len(self._owed) >= self._batch or len(message.body) > _SMALL_BYTES:
            self._send()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_RECEIPT_SECONDS, self._send)

    async def flush(self) -> None:
        self._send()
        if self._sending:
            await asyncio.wait([self._sending], timeout=_CLOSE_SECONDS)

    def _send(self) -> None:
        if self._timer:
            self._timer.cancel()
        owed, self._owed, self._timer = self._owed, [], None
        if owed:
            self._sending = self._session.start(owed[-1].ack(multiple=True))
