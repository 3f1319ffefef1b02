"""What the templates are given: copies, taken on the event loop, that a thread can render."""

from typing import NamedTuple

from fedq_coordinator.monitoring.monitor import Backlog, Monitor
from fedq_coordinator.monitoring.reporter import AtWork
from fedq_protos.reports import Environment


class Holdup(NamedTuple):
    obstacle: str | None
    # The longest first. None if that is a secret.
    at_work: list[AtWork] | None
    waiting: int


class WorkerView(NamedTuple):
    identifier: str
    environment: Environment
    state: str


class SiteView(NamedTuple):
    name: str
    backlog: Backlog
    connected: int | None  # None while the broker cannot be asked
    workers: list[WorkerView]

    @property
    def is_stuck(self) -> bool:
        return self.connected == 0 and any(self.backlog)


def holdup_of(monitor: Monitor, run: str) -> Holdup | None:
    for reporter in monitor.reporters:
        if reporter.run == run:
            waiting = sum(backlog.waiting for backlog in reporter.backlogs().values())
            return Holdup(reporter.obstacle(), reporter.at_work(), waiting)
    return None


def site_views(monitor: Monitor) -> list[SiteView]:
    """Those that need attention first."""
    busy, redacted = set[tuple[str, str]](), set[str]()
    for reporter in monitor.reporters:
        if (at_work := reporter.at_work()) is None:
            redacted.update(reporter.backlogs())
        busy.update((each.site, each.worker) for each in at_work or [])

    def state(site: str, worker: str) -> str:
        return "busy" if (site, worker) in busy else "connected" if site in redacted else "idle"

    def workers(site: str) -> list[WorkerView]:
        heard = (
            [(w.identifier, w.environment) for w in monitor.roster.workers(site) if w.is_present]
            if site in counts
            else []
        )
        return [WorkerView(worker, its, state(site, worker)) for worker, its in heard]

    counts = monitor.workers()
    views = [
        SiteView(site, backlog, counts.get(site), workers(site))
        for site, backlog in monitor.backlogs().items()
    ]
    return sorted(views, key=lambda site: (not site.is_stuck, not site.connected))
