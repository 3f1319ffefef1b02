"""One set of endpoints for all the workers of a command."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from prometheus_client import Metric

from fedq_common.concurrency import task_group
from fedq_common.monitoring.address import Address
from fedq_common.monitoring.endpoints import endpoints
from fedq_common.monitoring.families import privacy_budgets
from fedq_common.monitoring.server import listening
from fedq_protos.site import Site
from fedq_worker.monitoring.balances import Balances
from fedq_worker.monitoring.prometheus import metrics_of
from fedq_worker.stats import HasStats

_STARTING = "starting up"


@asynccontextmanager
async def serving_metrics(
    address: Address, site: Site, workers: Sequence[HasStats]
) -> AsyncIterator[None]:
    balances = Balances(site)

    async def collect() -> list[Metric]:
        budgets = {(site.name, name, name): its for name, its in balances.latest.items()}
        return [*metrics_of(workers), *privacy_budgets(budgets)]

    def why_unready() -> str | None:
        reasons = [its.why_unready if (its := each.stats()) else _STARTING for each in workers]
        if len(reasons) < 2:
            return reasons[0] if reasons else _STARTING
        return "\n".join(f"slot {slot}: {why}" for slot, why in enumerate(reasons) if why) or None

    async with (
        listening(endpoints(collect, why_unready), address, "metrics"),
        task_group() as group,
    ):
        keeping = group.create_task(balances.keep_current())
        yield
        keeping.cancel()
