"""Taking calls from the broker, so that each takes effect once however often it is sent."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, NoReturn

import structlog

from fedq_common import errors
from fedq_common.concurrency import task_group
from fedq_common.errors import FedqError, InvalidInput, NotAllowed, one_line, users_traceback
from fedq_common.transport.interface import IncomingCall, ServiceLink
from fedq_common.transport.reconnect import until_lost
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog
from fedq_protos import service as calls
from fedq_protos.service import Call, Pending, Refusal
from fedq_protos.wire import MAX_MESSAGE_BYTES, BadMessage, Message, decode, encode

log = structlog.get_logger()

Handler = Callable[[Caller, Any], Awaitable[Message]]

_PENDING_SECONDS = 0.5
_LEFT_SECONDS = 10
_FORSAKEN_SECONDS = 60
# These leave no receipt, and must not wait behind calls that do.
_REPEATABLE = (calls.Hello, calls.Put, calls.Get, calls.GetStatus)


@dataclass
class _Work:
    caller: Caller
    answer: asyncio.Task[bytes]
    asked_at: float = 0


class RpcServer:
    """Owns the calls under way. After a crash the caller sends one again, and finds its receipt."""

    def __init__(
        self,
        handlers: Mapping[type[Call], Handler],
        catalog: Catalog,
        admins: Set[str],
        background: asyncio.TaskGroup,
    ) -> None:
        self._handlers, self._catalog = handlers, catalog
        self._admins, self._background = admins, background
        self._work: dict[tuple[str, str], _Work] = {}

    async def serve(self, link: ServiceLink) -> NoReturn:
        async with task_group() as answering:
            answering.create_task(until_lost(link))
            while True:
                answering.create_task(self._answer(await link.next_call()))

    def waiting_callers(self) -> list[Caller]:
        """Those that wait for sites, and have asked again lately."""
        since = time.monotonic() - _LEFT_SECONDS
        under_way = (each for each in self._work.values() if not each.answer.done())
        return [w.caller for w in under_way if w.caller.awaits_sites and w.asked_at > since]

    def forget_forsaken(self) -> None:
        for key, work in list(self._work.items()):
            if time.monotonic() - work.asked_at > _FORSAKEN_SECONDS:
                if work.caller.awaits_sites:
                    work.answer.cancel()
                if work.answer.done():
                    del self._work[key]

    async def _answer(self, incoming: IncomingCall) -> None:
        try:
            if not incoming.user:
                raise NotAllowed("a call must carry its sender's name as user_id")
            answer = await self._outcome(incoming.user, decode(incoming.body, *self._handlers))
        except BadMessage as error:
            answer = refusal_of(InvalidInput(f"the service cannot read the call: {error}"))
        except NotAllowed as error:
            answer = refusal_of(error)
        await incoming.reply(answer)
        await incoming.ack()

    async def _outcome(self, user: str, call: Call) -> bytes:
        """The work outlives the link. A call that comes again finds it, or else its receipt."""
        key = user, call.id
        if key not in self._work or self._work[key].answer.cancelled():
            caller = Caller(user, user in self._admins, call.id)
            handling = self._background.create_task(self._handle(caller, call))
            self._work[key] = _Work(caller, handling)
        work = self._work[key]
        work.asked_at = time.monotonic()
        work.caller.is_listening.set()
        await asyncio.wait([work.answer], timeout=_PENDING_SECONDS)
        work.caller.is_listening.clear()
        if not work.answer.done() or work.answer.cancelled():
            return encode(Pending(waiting=work.caller.obstacle()))
        if self._work.get(key) is work:
            del self._work[key]
        return work.answer.result()

    async def _handle(self, caller: Caller, call: Call) -> bytes:
        try:
            receipt = None if isinstance(call, _REPEATABLE) else await self._catalog.receipt(caller)
            answer = receipt or encode(await self._handlers[type(call)](caller, call))
            if len(answer) > MAX_MESSAGE_BYTES:
                raise InvalidInput(f"the answer is over the limit of {MAX_MESSAGE_BYTES} bytes")
        except FedqError as error:
            return refusal_of(error)
        except (OSError, sqlite3.OperationalError) as error:
            log.error("cannot use the state folder", reason=one_line(error))
            cause = error.strerror if isinstance(error, OSError) else None
            return refusal_of(FedqError(f"the service cannot use its disk: {cause or error}"))
        except Exception as error:  # One caller's call must not end everybody's runs.
            log.error("a call raised", user=caller.user, traceback=users_traceback(error))
            return refusal_of(FedqError(f"the service failed: {type(error).__name__}; see its log"))
        return answer


def refusal_of(error: FedqError) -> bytes:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return encode(Refusal(error=kind.__name__, reason=str(error)[:100_000]))
