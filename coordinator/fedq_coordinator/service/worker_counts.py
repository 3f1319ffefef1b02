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

_CENSUS_SECONDS = 1
_MOST_CENSUSES_A_SECOND = 20
# One worker may take another's place without a change in their number.
_ROLL_CALL_SECONDS = 60
_LEAVE_SECONDS = 2


async def count_workers(monitor: Monitor, transport: Transport, inbox: str) -> NoReturn:
    """The service's own link tells of an outage, so this one just tries again."""
    await monitor.wants_census.wait()
    pause = max(_CENSUS_SECONDS / len(monitor.sites), 1 / _MOST_CENSUSES_A_SECOND)
    while True:
        with suppress(LinkLost):
            link = await transport.coordinator_link(inbox, monitor.sites)
            try:
                while True:
                    for site in monitor.sites:
                        monitor.roster.count(site, (await link.census(site)).workers)
                        await asyncio.sleep(pause)
            finally:
                await _leave(link)
        await asyncio.sleep(_CENSUS_SECONDS)


async def _leave(link: CoordinatorLink) -> None:
    try:
        with suppress(LinkLost, TimeoutError):
            await within(_LEAVE_SECONDS, link.delete_inbox())
    finally:
        await link.close()


async def name_idle_workers(monitor: Monitor, sites: Sites) -> NoReturn:
    """A roll call holds workers up, so it is only for sites without work, and only for a viewer."""
    roster = monitor.roster
    called: dict[str, tuple[int, float]] = {}  # by site: how many there were, and when

    def is_due(site: str) -> bool:
        workers, at = called.get(site, (0, 0))
        return roster.counts[site] != workers or monotonic() - at > _ROLL_CALL_SECONDS

    while True:
        await monitor.wants_roll_call.wait()
        monitor.wants_roll_call.clear()
        idle = [site for site, backlog in monitor.backlogs().items() if not any(backlog)]
        if due := [site for site in idle if roster.counts.get(site) and is_due(site)]:
            with suppress(Unreachable):
                for site in await sites.roll_of(due):
                    for worker in site.workers:
                        roster.hear(site.name, worker.identifier, worker.environment)
                    roster.count(site.name, site.connected)
                    called[site.name] = site.connected, monotonic()
