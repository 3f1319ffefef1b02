"""Turning on the ways of watching a coordinator that its options ask for."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedq_common.monitoring.address import Address
from fedq_coordinator.monitoring.event_file import prepare_tensorboard
from fedq_coordinator.monitoring.monitor import Monitor

if TYPE_CHECKING:
    from fedq_coordinator.monitoring.prometheus import WorkerMetrics


@dataclass(frozen=True)
class MonitorSettings:
    metrics: Address | None = None
    status_page: Address | None = None
    tensorboard: Path | None = None


@asynccontextmanager
async def monitored(
    settings: MonitorSettings, sites: Sequence[str], of_workers: "WorkerMetrics" = list
) -> AsyncIterator[Monitor]:
    """Each way imports its libraries only if it is asked for."""
    if settings.tensorboard:
        prepare_tensorboard(settings.tensorboard)
    monitor = Monitor(sites, settings.tensorboard)
    async with AsyncExitStack() as servers:
        if settings.metrics:
            from fedq_common.monitoring.server import listening
            from fedq_coordinator.monitoring.prometheus import metrics_app

            app = metrics_app(monitor, of_workers)
            await servers.enter_async_context(listening(app, settings.metrics, "metrics"))
            monitor.wants_worker_counts.set()
            monitor.wants_balances.set()
        if address := settings.status_page:
            from fedq_common.monitoring.server import listening
            from fedq_coordinator.status.app import status_app

            app = status_app(monitor, address.host)
            await servers.enter_async_context(listening(app, address, "the status page"))
        yield monitor
