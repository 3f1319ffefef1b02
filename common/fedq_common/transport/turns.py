"""Timeouts for operations that queue on one connection, where waiting one's turn is no silence."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import dropwhile

# A little over, or each of a hundred waiting blocks would get a new timer at every success.
_SLACK = 1.01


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
                    patience = self._waiting[later]
                    if (later.when() or 0) < now + patience and not later.expired():
                        later.reschedule(now + patience * _SLACK)
            finally:
                del self._waiting[own]
