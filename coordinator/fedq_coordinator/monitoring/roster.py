"""Which workers serve each site. The broker only counts them; a claim tells who one is.

So when the count falls, every worker is in doubt until it is heard again. Once those that were
heard make up the count, the others are lost.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, replace

import structlog

from fedq_protos.reports import Environment
from fedq_protos.service import SiteInfo

log = structlog.get_logger()

# For so long, what is heard from a worker may have been sent before it died.
_LATE_WORD_SECONDS = 1
# That, and the time to a busy worker's next heartbeat.
_DOUBT_SECONDS = 3
_LOST_KEPT = 20
_LOST_KEPT_SECONDS = 3600


@dataclass
class KnownWorker:
    identifier: str
    environment: Environment
    # On the monotonic clock.
    doubted_at: float | None = None
    # On the wall clock.
    lost_at: float | None = None

    @property
    def is_present(self) -> bool:
        return self.doubted_at is None and self.lost_at is None


class Roster:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._known: defaultdict[str, dict[str, KnownWorker]] = defaultdict(dict)

    def hear(self, site: str, worker: str, environment: Environment) -> None:
        known = self._known[site].get(worker)
        doubted_at = known.doubted_at if known else None
        if doubted_at is None or time.monotonic() > doubted_at + _LATE_WORD_SECONDS:
            self._confirm(site, worker, environment)

    def _confirm(self, site: str, worker: str, environment: Environment) -> None:
        if (known := self._known[site].get(worker)) and known.lost_at:
            log.info("worker is back", site=site, **environment.log_fields(worker))
        self._known[site][worker] = KnownWorker(worker, environment)

    def count(self, site: str, workers: int) -> None:
        before, self.counts[site] = self.counts.get(site, 0), workers
        present = [each for each in self._known[site].values() if each.is_present]
        if workers < max(before, len(present)):  # One may also have taken another's place.
            for known in present:
                known.doubted_at = time.monotonic()
        self._lose_the_doubted(site, time.monotonic() - _DOUBT_SECONDS)

    def listed(self, site: SiteInfo) -> None:
        """Its idle workers have just answered, so no late word has to be waited out."""
        # The busy ones were not asked, and one of them may be the one that has just gone.
        has_shrunk = site.connected < self.counts.get(site.name, 0)
        answered = {w.identifier: w for w in site.workers if not (w.busy and has_shrunk)}
        for worker in answered.values():
            self._confirm(site.name, worker.identifier, worker.environment)
        self.counts[site.name], now = site.connected, time.monotonic()
        for known in self._not_lost(site.name):
            if known.identifier not in answered:
                known.doubted_at = known.doubted_at or now
        self._lose_the_doubted(site.name, now)

    def lose(self, site: str, worker: str) -> None:
        if (known := self._known[site].get(worker)) and not known.lost_at:
            known.doubted_at, known.lost_at = known.doubted_at or time.monotonic(), time.time()
            log.warning("worker lost", site=site, **known.environment.log_fields(worker))
            lost = [each for each in self._known[site].values() if each.lost_at]
            for oldest in sorted(lost, key=lambda each: -(each.lost_at or 0))[_LOST_KEPT:]:
                del self._known[site][oldest.identifier]

    def _lose_the_doubted(self, site: str, since: float) -> None:
        candidates = self._not_lost(site)
        if sum(each.is_present for each in candidates) >= self.counts[site]:
            for known in candidates:
                if known.doubted_at is not None and known.doubted_at <= since:
                    self.lose(site, known.identifier)

    def _not_lost(self, site: str) -> list[KnownWorker]:
        return [each for each in self._known[site].values() if not each.lost_at]

    def is_missed(self, site: str, worker: str) -> bool:
        """Whether it is lost or in doubt."""
        return (known := self._known[site].get(worker)) is not None and not known.is_present

    def is_settled(self, site: str) -> bool:
        """Whether exactly those that the broker counts are known."""
        known = self._not_lost(site)
        return len(known) == self.counts.get(site, 0) and all(each.is_present for each in known)

    def workers(self, site: str) -> list[KnownWorker]:
        """Copies, by name, with those that were lately lost at the end."""
        known, since = self._known[site].values(), time.time() - _LOST_KEPT_SECONDS
        return sorted(
            (replace(each) for each in known if not each.lost_at or each.lost_at > since),
            key=lambda each: (each.lost_at or 0, each.environment.label(each.identifier)),
        )
