"""How much training is left, for whoever may start more workers for it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Outlook(NamedTuple):
    seconds_a_round: float
    rounds_left: float
    # How many could train at once without changing the result.
    most_workers: int
    threads_a_worker: int


class Outlooks:
    """Of the runs that are training."""

    def __init__(self) -> None:
        self._sources: list[Callable[[], Outlook]] = []
        self.some_run, self.no_run = asyncio.Event(), asyncio.Event()

    def now(self) -> list[Outlook]:
        return [source() for source in self._sources]

    @contextmanager
    def including(self, source: Callable[[], Outlook]) -> Iterator[None]:
        self._sources.append(source)
        self.no_run.clear()
        self.some_run.set()
        try:
            yield
        finally:
            self._sources.remove(source)
            if not self._sources:
                self.some_run.clear()
                self.no_run.set()
