"""What the templates are given: copies, taken on the event loop, that a thread can render."""

from typing import NamedTuple

from fedq_coordinator.monitoring.monitor import Backlog, Monitor
from fedq_coordinator.monitoring.reporter import AtWork
from fedq_coordinator.monitoring.roster import KnownWorker
from fedq_protos.service import RunInfo


class Holdup(NamedTuple):
    obstacle: str | None
    # The longest first. None if that is a secret.
    at_work: list[AtWork] | None
    waiting: int


class SiteView(NamedTuple):
    name: str
    backlog: Backlog
    connected: int | None  # None while the broker cannot be asked
    # Each with its state.
    workers: list[tuple[KnownWorker, str]]

    @property
    def is_stuck(self) -> bool:
        return self.connected == 0 and any(self.backlog)

    @property
    def unheard(self) -> int:
        return max(0, (self.connected or 0) - sum(state != "lost" for _, state in self.workers))


def holdup_of(monitor: Monitor, run: RunInfo) -> Holdup | None:
    for reporter in monitor.reporters:
        if reporter.run == run.identifier:
            waiting = sum(backlog.waiting for backlog in reporter.backlogs().values())
            return Holdup(reporter.obstacle(), reporter.at_work(), waiting)
    return Holdup(None, [], 0) if run.state == "running" else None


def site_views(monitor: Monitor) -> list[SiteView]:
    """Those that need attention first."""
    busy, redacted = set[tuple[str, str]](), set[str]()
    for reporter in monitor.reporters:
        if (at_work := reporter.at_work()) is None:
            redacted.update(reporter.backlogs())
        busy.update((each.site, each.worker) for each in at_work or [])

    def state(site: str, worker: KnownWorker) -> str:
        if not worker.is_present:
            return "lost" if worker.lost_at else "unconfirmed"
        if (site, worker.identifier) in busy:
            return "busy"
        return "connected" if site in redacted else "idle"

    def workers(site: str) -> list[tuple[KnownWorker, str]]:
        known = monitor.roster.workers(site) if site in counts else []
        return [(worker, state(site, worker)) for worker in known]

    counts = monitor.workers()
    views = [
        SiteView(site, backlog, counts.get(site), workers(site))
        for site, backlog in monitor.backlogs().items()
    ]
    return sorted(views, key=lambda site: (not site.is_stuck, not site.connected))
