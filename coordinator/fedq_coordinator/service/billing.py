"""What a run that has ended is charged, out of what it reserved."""

from contextlib import ExitStack

import structlog

from fedq_common.errors import FedqError, one_line
from fedq_coordinator.service.budgets import Bill, Budgets
from fedq_coordinator.service.catalog import Catalog, DatasetEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.state import outputs, privacy_cost
from fedq_coordinator.state.assignments import assign
from fedq_coordinator.state.store import StoredRun
from fedq_protos.privacy import Charge

log = structlog.get_logger()


class RunBilling:
    """Its methods block, and can be repeated after a crash."""

    def __init__(self, catalog: Catalog, folders: Folders, budgets: Budgets) -> None:
        self._catalog, self._folders, self._budgets = catalog, folders, budgets

    def settle(self, run: RunEntry, stored: StoredRun | None, *, has_seen_updates: bool) -> None:
        name = run.info.identifier
        self._budgets.settle(name, self.released(run, stored))
        # That a round failed, and how, is a function of its updates. Each attempt pays for them.
        has_failed = run.info.kind == "train" and run.info.state == "failed"
        if run.bill and has_failed and stored and has_seen_updates:
            steps = {each.client: each.steps for each in assign(stored, list(stored.clients))}
            attempt = self._bill(run, privacy_cost.cost_of_steps(stored.plan, steps))
            self._budgets.settle(f"{name} failed at {run.info.ended}", attempt)

    def released(self, run: RunEntry, stored: StoredRun | None) -> Bill:
        """All that it reserved, if that cannot be told."""
        name = run.info.identifier
        if not run.bill or run.discarded:
            return run.bill
        try:
            if run.info.kind != "train":
                is_scored = outputs.read_history(self._folders.run(name))
                return run.bill if is_scored else self._bill(run, [])
            with ExitStack() as files:
                return self._bill(
                    run, privacy_cost.cost_so_far(stored or self._folders.open_run(name, files))
                )
        except (FedqError, ValueError) as error:
            log.error("cannot tell what a run has released", reason=one_line(error))
            return run.bill

    def _bill(self, run: RunEntry, charges: list[Charge]) -> Bill:
        datasets = {s: self._catalog.get(DatasetEntry, d) for s, d in run.info.datasets.items()}
        return {upload: [] for upload in run.bill} | self._budgets.bill(charges, datasets)
