"""Calls to a service from ordinary code. The link lives on an event loop in a thread of its own,
so the caller may be inside another loop, as a notebook is.
"""

import asyncio
import concurrent.futures
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from pydantic import BaseModel, ValidationError

from fedq._toml import explain
from fedq_common import errors
from fedq_common.errors import FedqError, InvalidInput, NotAllowed, Unreachable
from fedq_common.transport.interface import AccessRefused, CallerLink, Gone, InboxFull, LinkLost
from fedq_common.transport.rabbit import RabbitTransport
from fedq_common.transport.reconnect import unreachable
from fedq_protos.service import Call, Pending, Refusal
from fedq_protos.wire import BadMessage, Message, decode, encode

Answer = TypeVar("Answer", bound=Message)
Value = TypeVar("Value")
Model = TypeVar("Model", bound=BaseModel)

_FIRST_TRY_SECONDS = 5
_RETRY_SECONDS = 0.2
_GLANCE_SECONDS = 0.5


def made(kind: type[Model], /, **fields: object) -> Model:
    """A message from a user's arguments."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidInput(explain(error, fields)) from None


def error_in(refusal: Refusal) -> FedqError:
    kind = vars(errors).get(refusal.error)
    is_known = isinstance(kind, type) and issubclass(kind, FedqError)
    error: FedqError = (kind if is_known and kind else FedqError)(refusal.reason)
    return error


def with_new_id(call: Call) -> Call:
    return call.model_copy(update={"id": secrets.token_hex(16)})


class Ask(Protocol):
    async def __call__(self, call: Call, kind: type[Answer]) -> Answer: ...


@dataclass
class Promise(Generic[Value]):
    future: concurrent.futures.Future[Value]
    # Why the answer is taking long.
    waiting: str | None = None

    def result(self, show: Callable[[str | None], None] = lambda why: None) -> Value:
        try:
            while not concurrent.futures.wait([self.future], _GLANCE_SECONDS).done:
                show(self.waiting)
            return self.future.result()
        finally:
            self.future.cancel()


class ServiceClient:
    """Owns the link to the service. A call that is sent again keeps its id, and counts once."""

    def __init__(
        self, address: str, connect: Callable[[], Awaitable[CallerLink]], patience: float
    ) -> None:
        """A call is sent again and again, until the service has been silent for `patience`."""
        if not patience > 0:
            raise InvalidInput(f"timeout must be above 0 seconds, not {patience}")
        self.address, self.patience, self._connect = address, patience, connect
        self._link: CallerLink | None = None
        self._linking = asyncio.Lock()
        self._has_answered = False
        self._closing = asyncio.Event()
        self.is_closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="fedq", daemon=True)
        self._thread.start()

    @classmethod
    def to_broker(cls, url: str, patience: float) -> Self:
        for library in map(logging.getLogger, ("aiormq", "aio_pika")):
            if not library.handlers:  # Or Python itself prints a traceback for each lost link.
                library.addHandler(logging.NullHandler())
        transport = RabbitTransport(url)
        return cls(transport.address, transport.caller_link, patience)

    def call(
        self,
        call: Call,
        kind: type[Answer],
        patience: float | None = None,
        show: Callable[[str | None], None] = lambda why: None,
    ) -> Answer:
        return self.send(call, kind, patience).result(show)

    def send(
        self, call: Call, kind: type[Answer], patience: float | None = None
    ) -> Promise[Answer]:
        identified = with_new_id(call)
        return self.start(lambda ask: ask(identified, kind), patience)

    def start(
        self, attempt: Callable[[Ask], Awaitable[Value]], patience: float | None = None
    ) -> Promise[Value]:
        """`attempt` is begun again whenever one of its calls goes unanswered."""
        if self.is_closed:
            raise InvalidInput("the connection is closed")
        promise = Promise[Value](concurrent.futures.Future())
        insisting = self._insist(attempt, patience or self.patience, promise)
        promise.future = asyncio.run_coroutine_threadsafe(insisting, self._loop)
        return promise

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            runner.run(self._drop(self._link))

    async def _insist(
        self, attempt: Callable[[Ask], Awaitable[Value]], patience: float, promise: Promise[Value]
    ) -> Value:
        try_seconds, link, now = _FIRST_TRY_SECONDS, None, self._loop.time
        silent = f"the service at {self.address} does not answer; is `fedq coordinator` running?"

        async def ask(call: Call, kind: type[Answer]) -> Answer:
            nonlocal try_seconds
            assert link
            while True:
                left = max((silence.when() or 0) - now(), _RETRY_SECONDS)
                outcome = _read(await link.call(encode(call), min(try_seconds, left)), kind)
                try_seconds, self._has_answered = _FIRST_TRY_SECONDS, True
                if not silence.expired():
                    silence.reschedule(now() + patience)
                if not isinstance(outcome, Pending):
                    return outcome
                promise.waiting = outcome.waiting

        with suppress(TimeoutError):
            async with asyncio.timeout(patience) as silence:
                while True:
                    try:
                        link = await self._linked()
                        return await attempt(ask)
                    except (TimeoutError, InboxFull):
                        if try_seconds > _FIRST_TRY_SECONDS:  # Large chunks may be clogging it.
                            await self._drop(link)
                        try_seconds *= 2  # The link may just be slow.
                        promise.waiting = silent
                    except (LinkLost, Gone) as error:
                        promise.waiting = self._why_lost(error) or silent
                        await self._drop(link)
                    await asyncio.sleep(_RETRY_SECONDS)
        raise Unreachable(f"gave up after {patience:g} s: {promise.waiting or silent}")

    def _why_lost(self, error: LinkLost | Gone) -> str | None:
        # Calling an exchange that no service has declared closes the channel.
        if isinstance(error, Gone) or "NOT_FOUND" in str(error):
            return None
        if isinstance(error, AccessRefused) and not self._has_answered:
            raise NotAllowed(unreachable(self.address, error)) from None
        return unreachable(self.address, error)

    async def _linked(self) -> CallerLink:
        async with self._linking:
            self._link = self._link or await self._connect()
            return self._link

    async def _drop(self, link: CallerLink | None) -> None:
        if link and link is self._link:
            self._link = None
            await link.close()


def _read(body: bytes, kind: type[Answer]) -> Answer | Pending:
    try:
        answer: Message = decode(body, Refusal, Pending, kind)
    except BadMessage as error:
        raise FedqError(f"cannot read the service's answer; its fedq may differ: {error}") from None
    if isinstance(answer, Refusal):
        raise error_in(answer)
    assert isinstance(answer, (kind, Pending))
    return answer
