"""How `fedq run` ended, and getting that to the open pages before its server goes."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fedq_common.errors import FedqError, one_line
from fedq_protos.service import RunState

# A page that has just been served needs a moment to start listening.
_LOADING_SECONDS = 1
_LONGEST_WAIT_SECONDS = 5
_CHECK_SECONDS = 0.05


class Ending(NamedTuple):
    state: RunState
    error: str | None
    ended: float


def ending_after(error: BaseException | None) -> Ending:
    if not isinstance(error, Exception):  # A signal cancels the command.
        return Ending("stopped" if error else "finished", None, time.time())
    cause = str(error) if isinstance(error, FedqError) else one_line(error)
    return Ending("failed", cause, time.time())


class EndNotice:
    """It delays the end only while a page is open."""

    def __init__(self, *, is_private: bool) -> None:
        self.is_private = is_private
        self.is_given = asyncio.Event()
        self._listeners = 0
        self._served_at = -math.inf

    def page_served(self) -> None:
        if not self.is_given.is_set():
            self._served_at = time.monotonic()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Until the page has fetched itself once more, or is closed."""
        self._listeners += 1
        try:
            yield
        finally:
            self._listeners -= 1

    async def give(self) -> None:
        give_up_at = time.monotonic() + _LONGEST_WAIT_SECONDS
        self.is_given.set()
        while (now := time.monotonic()) < give_up_at and (
            self._listeners or now < self._served_at + _LOADING_SECONDS
        ):
            await asyncio.sleep(_CHECK_SECONDS)
