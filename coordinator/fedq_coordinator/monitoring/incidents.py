"""The latest mishaps that a run went on after."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import FIFOCache

_KEPT = 200


class Incident(NamedTuple):
    run: str
    round: int
    what: str
    reason: str | None  # None where privacy withholds it
    is_retry: bool


class Occurrence(NamedTuple):
    times: int
    last_at: float


class Incidents:
    """One that repeats, as a refusal does twice a second, takes one place."""

    def __init__(self) -> None:
        self._seen: FIFOCache[Incident, Occurrence] = FIFOCache(_KEPT)

    def note(self, incident: Incident) -> None:
        before = self._seen.get(incident)
        self._seen[incident] = Occurrence(before.times + 1 if before else 1, time.time())

    def newest_first(self) -> Sequence[tuple[Incident, Occurrence]]:
        return sorted(self._seen.items(), key=lambda each: -each[1].last_at)
