"""The latest mishaps that each run went on after. A file in its state folder outlasts a restart."""

import asyncio
import heapq
import time
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog
from cachetools import FIFOCache, LRUCache
from pydantic import TypeAdapter

from fedq_common.concurrency import in_thread
from fedq_common.errors import one_line
from fedq_common.files import replacing

log = structlog.get_logger()

_FILE = "incidents.json"
_KEPT = 200
_RUNS_KEPT = 200
_SAVE_SECONDS = 1


class Incident(NamedTuple):
    run: str
    round: int
    what: str
    reason: str | None  # None where privacy withholds it
    is_retry: bool


class Occurrence(NamedTuple):
    times: int
    last_at: float


Seen = tuple[Incident, Occurrence]
_STORED = TypeAdapter(list[Seen])


class Incidents:
    """One that repeats, as a refusal does twice a second, takes one place."""

    def __init__(self) -> None:
        self._by_run: LRUCache[str, FIFOCache[Incident, Occurrence]] = LRUCache(_RUNS_KEPT)
        self._unsaved: dict[str, asyncio.Event] = {}

    def note(self, incident: Incident) -> None:
        seen = self._by_run.setdefault(incident.run, FIFOCache(_KEPT))
        before = seen.get(incident)
        seen[incident] = Occurrence(before.times + 1 if before else 1, time.time())
        if unsaved := self._unsaved.get(incident.run):
            unsaved.set()

    def newest_first(self, runs: Container[str]) -> list[Seen]:
        found = (each for run, its in self._by_run.items() if run in runs for each in its.items())
        return heapq.nlargest(_KEPT, found, key=lambda each: each[1].last_at)

    async def restore(self, folder: Path) -> None:
        for incident, occurrence in reversed(await in_thread(_read, folder / _FILE)):
            seen = self._by_run.setdefault(incident.run, FIFOCache(_KEPT))
            seen.setdefault(incident, occurrence)

    async def keep(self, run: str, folder: Path) -> NoReturn:
        """Save the run's incidents as they come, and the last of them when cancelled."""

        async def save() -> None:
            unsaved.clear()
            await in_thread(_write, folder / _FILE, self.newest_first({run}))

        unsaved = self._unsaved[run] = asyncio.Event()
        await self.restore(folder)
        try:
            while True:
                await unsaved.wait()
                await save()
                await asyncio.sleep(_SAVE_SECONDS)
        finally:
            self._unsaved.pop(run, None)
            if unsaved.is_set():
                await save()


def _read(path: Path) -> list[Seen]:
    try:
        return _STORED.validate_json(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, ValueError) as error:
        log.warning("cannot read a run's incidents", file=str(path), reason=one_line(error))
        return []


def _write(path: Path, seen: list[Seen]) -> None:
    """A run does not fail for the sake of its page."""
    try:
        with replacing(path) as draft:
            draft.write_bytes(_STORED.dump_json(seen))
    except OSError as error:
        log.warning("cannot save a run's incidents", reason=one_line(error))
