"""Keeping track of the sites' workers while no run does."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from fedq_common.concurrency import within
from fedq_common.errors import Unreachable
from fedq_common.transport.interface import CoordinatorLink, LinkLost, Transport
from fedq_coordinator.monitoring.monitor import Backlog, Monitor
from fedq_coordinator.monitoring.roster import Roster
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.sites import Sites
from fedq_protos.service import ListWorkers, SiteInfo, WorkerInfo, WorkerList

_COUNT_SECONDS = 1
_MOST_COUNTS_A_SECOND = 20
# One worker may take another's place without a change in their number.
_RELIST_SECONDS = 60
# One that is busy for another coordinator never answers, and must not hold the rest up for ever.
_UNSETTLED_SECONDS = 15
_LEAVE_SECONDS = 2


async def count_workers(monitor: Monitor, transport: Transport, inbox: str) -> NoReturn:
    """The service's own link tells of an outage, so this one just tries again."""
    await monitor.wants_worker_counts.wait()
    pause = max(_COUNT_SECONDS / len(monitor.sites), 1 / _MOST_COUNTS_A_SECOND)
    while True:
        with suppress(LinkLost):
            link = await transport.coordinator_link(inbox, monitor.sites)
            try:
                while True:
                    for site in monitor.sites:
                        monitor.roster.count(site, (await link.queue_stats(site)).workers)
                        await asyncio.sleep(pause)
            finally:
                await _leave(link)
        await asyncio.sleep(_COUNT_SECONDS)


async def _leave(link: CoordinatorLink) -> None:
    try:
        with suppress(LinkLost, TimeoutError):
            await within(_LEAVE_SECONDS, link.delete_inbox())
    finally:
        await link.close()


async def name_idle_workers(monitor: Monitor, sites: Sites) -> NoReturn:
    """Listing holds idle workers up, so it is only for a viewer, and only where no task waits."""
    roster = monitor.roster
    called: dict[str, tuple[int, float]] = {}  # by site: how many there were, and when

    def is_due(site: str, backlog: Backlog) -> bool:
        workers, at = called.get(site, (0, 0))
        if backlog.waiting or not roster.counts.get(site):
            return False
        if roster.is_settled(site):
            return not backlog.running and monotonic() - at > _RELIST_SECONDS
        return roster.counts[site] != workers or monotonic() - at > _UNSETTLED_SECONDS

    while True:
        await monitor.wants_worker_list.wait()
        monitor.wants_worker_list.clear()
        if due := [site for site, backlog in monitor.backlogs().items() if is_due(site, backlog)]:
            with suppress(Unreachable):
                for site in await sites.workers_at(due):
                    roster.listed(site)
                    called[site.name] = site.connected, monotonic()


async def list_workers(
    roster: Roster, sites: Sites, caller: Caller, call: ListWorkers
) -> WorkerList:
    """With those that were lately lost."""

    def with_lost(site: SiteInfo) -> SiteInfo:
        roster.listed(site)
        lost = [
            WorkerInfo(identifier=each.identifier, environment=each.environment, busy=False)
            for each in roster.workers(site.name)
            if each.lost_at
        ]
        return site.model_copy(update={"lost": lost})

    return WorkerList(sites=[*map(with_lost, (await sites.list_workers(caller, call)).sites)])
