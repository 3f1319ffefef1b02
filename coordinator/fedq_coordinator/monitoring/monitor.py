"""All that a coordinator's process knows about itself. Kept in memory, and lost at its end."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from fedq_common.monitoring.timing import Timing
from fedq_coordinator.monitoring.ending import EndNotice
from fedq_coordinator.monitoring.incidents import Incidents
from fedq_coordinator.monitoring.outlook import Outlooks
from fedq_coordinator.monitoring.roster import Roster
from fedq_coordinator.monitoring.status_source import StatusSource

if TYPE_CHECKING:
    from fedq_coordinator.monitoring.reporter import RunReporter
    from fedq_coordinator.tracking.tracker import Tracker

Phase = Literal["train", "merge", "commit", "evaluate"]
RetryCause = Literal["crash", "refusal", "lost", "redelivered"]
# Its task failed, its result did not pass the checks, or none came in time.
LeftOutCause = Literal["failed", "invalid", "late"]


class Backlog(NamedTuple):
    waiting: int = 0
    running: int = 0


class Monitor:
    def __init__(self, sites: Sequence[str] = (), tensorboard: Path | None = None) -> None:
        self.sites, self.tensorboard = list(sites), tensorboard
        self.source = StatusSource()
        self.end_notice: EndNotice | None = None  # Only `fedq run` has one.
        self.tracker: Tracker | None = None
        self.reporters: list[RunReporter] = []
        self.outlooks = Outlooks()
        self.roster, self.incidents = Roster(), Incidents()
        # What takes work to find out is found out only once somebody wants it.
        self.wants_worker_counts, self.wants_balances = asyncio.Event(), asyncio.Event()
        self.wants_worker_list = asyncio.Event()
        self.rounds = 0
        self.bytes = Counter[str]()  # by the key of the history
        self.phases = {phase: Timing() for phase in get_args(Phase)}
        # By site and cause. From zero, or Prometheus would see no increase at the first.
        self.retries = Counter(dict.fromkeys(product(sites, get_args(RetryCause)), 0))
        self.refusals = Counter(dict.fromkeys(product(sites, get_args(LeftOutCause)), 0))

    def workers(self) -> dict[str, int]:
        """By site. Unknown while the broker cannot be asked."""
        return {} if self.source.why_unready() else self.roster.counts

    def backlogs(self) -> dict[str, Backlog]:
        """Every site's open tasks: training, evaluation, prediction and surveys."""
        totals = dict.fromkeys(self.sites, Backlog())
        for reporter in self.reporters:
            for site, its in reporter.backlogs().items():
                waiting, running = totals.get(site, Backlog())
                totals[site] = Backlog(waiting + its.waiting, running + its.running)
        return totals
