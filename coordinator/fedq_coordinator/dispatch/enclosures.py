"""Which small weights ride in a task, to spare its worker the round trips of a fetch."""

from collections.abc import Mapping

from cachetools import LRUCache

from fedq_common.transport.chunks import ChunkSizer
from fedq_protos.names import Blob
from fedq_protos.reports import SMALL_BYTES, Claim

_REMEMBERED = 10_000


class Enclosures:
    """A guess at what a task's worker lacks. A wrong one costs bytes or a fetch, and no more."""

    def __init__(self, workers: Mapping[str, int], own_link: ChunkSizer) -> None:
        self._workers, self._own_link = workers, own_link
        self._takes: dict[str, LRUCache[str, int]] = {}
        self._copies = LRUCache[tuple[str, Blob], int](_REMEMBERED)

    def heard(self, site: str, claim: Claim) -> None:
        takes = self._takes.setdefault(site, LRUCache(_REMEMBERED))
        takes[claim.worker] = claim.takes
        while len(takes) > max(1, self._workers[site]):
            takes.popitem()

    def is_small(self, blob: Blob) -> bool:
        """Whether the coordinator's link can afford a copy for each worker."""
        copies = max(1, sum(self._workers.values()))
        return blob.size <= SMALL_BYTES and blob.size * copies <= self._own_link.window

    def choose(self, site: str, blobs: list[Blob]) -> list[Blob]:
        """Each goes once for each worker, if the site's slowest link can take it."""
        room, chosen = min(self._takes.get(site, {}).values(), default=0), []
        for blob in blobs:
            copies = self._copies.get((site, blob), 0)
            self._copies[site, blob] = copies + 1
            if copies < self._workers[site] and blob.size <= room and self.is_small(blob):
                room -= blob.size
                chosen.append(blob)
        return chosen
