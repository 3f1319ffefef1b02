"""Keeping a link open through broker restarts and cut connections."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NoReturn, TypeVar

import structlog

from fedq_common.errors import InvalidInput
from fedq_common.transport.interface import AccessRefused, Link, LinkLost

log = structlog.get_logger()

AnyLink = TypeVar("AnyLink", bound=Link)

_RETRY_SECONDS = 0.5
_REMINDER_SECONDS = 60
# Credentials that once worked may be missing for a moment, while the broker is restored.
_REFUSAL_SECONDS = 60


class Reconnector(Generic[AnyLink]):
    def __init__(self, address: str, connect: Callable[[], Awaitable[AnyLink]]) -> None:
        self._address = address
        self._connect = connect
        self._has_connected = False
        self.outage: str | None = None

    async def forever(self, use: Callable[[AnyLink], Awaitable[object]]) -> NoReturn:
        """Call `use` with one link after another. It ends its turn by raising LinkLost."""
        while True:
            link = await self._next_link()
            try:
                await use(link)
            except AccessRefused as error:
                raise InvalidInput(unreachable(self._address, error)) from error
            except LinkLost as error:
                self.outage = f"the broker at {self._address} was lost: {error}"
                log.warning("broker lost; reconnecting", broker=self._address, reason=str(error))
            finally:
                await link.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _next_link(self) -> AnyLink:
        remind_at, give_up_at = 0.0, None
        while True:
            try:
                link = await self._connect()
            except LinkLost as error:
                self.outage = unreachable(self._address, error)
                if isinstance(error, AccessRefused):
                    give_up_at = give_up_at or time.monotonic() + _REFUSAL_SECONDS
                    if not self._has_connected or time.monotonic() >= give_up_at:
                        raise InvalidInput(self.outage) from error
                else:
                    give_up_at = None
                if time.monotonic() >= remind_at:
                    log.warning("waiting for the broker", broker=self._address, reason=str(error))
                    remind_at = time.monotonic() + _REMINDER_SECONDS
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                log.info("connected", broker=self._address)
                self._has_connected, self.outage = True, None
                return link


def unreachable(address: str, error: LinkLost) -> str:
    verb = "use" if isinstance(error, AccessRefused) else "reach"
    return f"cannot {verb} the broker at {address}: {error}"


async def until_lost(link: Link) -> NoReturn:
    raise await link.wait_lost()
