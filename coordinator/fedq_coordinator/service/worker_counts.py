"""Keeping track of the sites' workers while no run does."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from fedq_common.concurrency import within
from fedq_common.errors import Unreachable
from fedq_common.transport.interface import CoordinatorLink, LinkLost, Transport
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.service.sites import Sites

_COUNT_SECONDS = 1
_MOST_COUNTS_A_SECOND = 20
# One worker may take another's place without a change in their number.
_RELIST_SECONDS = 60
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
    """Listing holds workers up, so it is only for sites without work, and only for a viewer."""
    roster = monitor.roster
    called: dict[str, tuple[int, float]] = {}  # by site: how many there were, and when

    def is_due(site: str) -> bool:
        workers, at = called.get(site, (0, 0))
        return roster.counts[site] != workers or monotonic() - at > _RELIST_SECONDS

    while True:
        await monitor.wants_worker_list.wait()
        monitor.wants_worker_list.clear()
        idle = [site for site, backlog in monitor.backlogs().items() if not any(backlog)]
        if due := [site for site in idle if roster.counts.get(site) and is_due(site)]:
            with suppress(Unreachable):
                for site in await sites.workers_at(due):
                    for worker in site.workers:
                        roster.hear(site.name, worker.identifier, worker.environment)
                    roster.count(site.name, site.connected)
                    called[site.name] = site.connected, monotonic()
