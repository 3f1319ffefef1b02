"""Watching `fedq run`: its coordinator, and the workers that it starts. Needs no torch."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

from fedq_coordinator.monitoring.ending import EndNotice, ending_after
from fedq_coordinator.monitoring.monitor import Monitor
from fedq_coordinator.monitoring.serving import MonitorSettings, monitored
from fedq_protos.job import Job
from fedq_protos.names import POOL
from fedq_worker.stats import HasStats

if TYPE_CHECKING:
    from prometheus_client import Metric


class Watch(NamedTuple):
    monitor: Monitor
    # Add to it those that are started.
    workers: list[HasStats]


@asynccontextmanager
async def watched(job: Job, settings: MonitorSettings) -> AsyncIterator[Watch]:
    workers: list[HasStats] = []

    def metrics_of_workers() -> Iterator["Metric"]:
        from fedq_worker.monitoring.prometheus import metrics_of

        return metrics_of(workers)

    async with monitored(settings, job.data.sites or [POOL], metrics_of_workers) as monitor:
        notice = monitor.end_notice = EndNotice(is_private=bool(job.privacy))
        try:
            yield Watch(monitor, workers)
        except BaseException as error:
            monitor.source.ending = ending_after(error)
            raise
        else:
            monitor.source.ending = ending_after(None)
        finally:
            await notice.give()
