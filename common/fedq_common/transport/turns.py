"""Timeouts for operations that queue on one connection, where waiting one's turn is no silence."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import dropwhile


class Turns:
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Timeout, float] = {}

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """As asyncio.timeout, but it starts again whenever an earlier block succeeds."""
        async with asyncio.timeout(seconds) as own:
            self._waiting[own] = seconds
            try:
                yield
                now = asyncio.get_running_loop().time()
                for later in dropwhile(lambda each: each is not own, self._waiting):
                    if not later.expired():
                        later.reschedule(now + self._waiting[later])
            finally:
                del self._waiting[own]
