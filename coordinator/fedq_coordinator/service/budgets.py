"""Each upload's privacy ledger. Whatever was made from an upload spends from its budget.

The service holds the data and is trusted with it, so what a run releases is what it commits.
Whatever reads a ledger blocks.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedq_common.errors import NotAllowed, OverBudget
from fedq_common.privacy.accounting import default_delta
from fedq_common.privacy.ledger import Ledger
from fedq_coordinator.plan import Plan
from fedq_coordinator.service.callers import label
from fedq_coordinator.service.catalog import Catalog, KeptData, KeptDataset, KeptRun
from fedq_coordinator.service.folders import Folders
from fedq_protos.privacy import Balance, Charge
from fedq_protos.service import TensorInfo

# By upload.
Bill = dict[str, list[Charge]]


class Budgets:
    def __init__(self, catalog: Catalog, folders: Folders) -> None:
        self._catalog, self._folders = catalog, folders

    def is_limited(self, origins: Iterable[str]) -> bool:
        return any(upload.privacy_limit for upload in self._uploads(origins))

    def is_in_use(self, upload: KeptData) -> bool:
        return any(upload.info.identifier in run.origins for run in self._catalog.all(KeptRun))

    def balance(self, data: KeptData) -> Balance:
        """Of the upload behind it that has least left."""
        balances = [self._ledger(upload).balance() for upload in self._uploads(data.origins)]
        return min(balances, key=lambda each: (each.left is None, each.left, -each.committed))

    def refuse(self, data: KeptData, reason: str | None) -> None:
        """Raises NotAllowed if there is a reason, and the data has a limit."""
        if reason and self.is_limited(data.origins):
            raise NotAllowed(
                f"{label(data.info)} has a privacy_limit, so {reason}. It has {self.balance(data)}"
            )

    def admit(self, plan: Plan, datasets: Mapping[str, KeptDataset]) -> None:
        """Refuse a run that would release from limited data what no ledger could count."""
        for split, dataset in datasets.items():
            self.refuse(dataset, _objection(plan, split))

    def bill(self, charges: list[Charge], datasets: Mapping[str, KeptDataset]) -> Bill:
        """A charge for whole clients says nothing of one record, and is left out."""
        bill = defaultdict[str, list[Charge]](list)
        for charge in (each for each in charges if each.split in datasets):
            for origin in datasets[charge.split].origins:
                bill[origin].append(charge)
        return dict(bill)

    def reserve(self, run: str, bill: Bill) -> None:
        """From every ledger or from none."""
        done: list[Ledger] = []
        for upload in self._uploads(bill):
            try:
                (ledger := self._ledger(upload)).reserve(run, bill[upload.info.identifier])
            except OverBudget as error:
                for ledger in done:
                    ledger.refund(run)
                raise OverBudget(f"{label(upload.info)} cannot afford the run: {error}") from None
            done.append(ledger)

    def settle(self, run: KeptRun, released: list[Charge] | None) -> None:
        """Charge what an ended run released, or all if that is unknown, and free the rest."""
        found = {s: self._catalog.find(KeptDataset, d) for s, d in run.info.datasets.items()}
        datasets = {split: dataset for split, dataset in found.items() if dataset}
        bill = run.bill if released is None else self.bill(released, datasets)
        for upload in self._uploads(run.bill):
            self._ledger(upload).refund(run.info.identifier, bill.get(upload.info.identifier, []))

    def free_orphans(self) -> None:
        """A crash may have come between a reservation and the start of its run."""
        for upload in self._catalog.all(KeptData):
            if self._folder(upload).exists():
                for name in (ledger := self._ledger(upload)).balance().open_runs:
                    run = self._catalog.find(KeptRun, name)
                    if not run or run.info.state != "running":
                        ledger.refund(name)

    def _uploads(self, origins: Iterable[str]) -> list[KeptData]:
        return [self._catalog.get(KeptData, origin) for origin in origins]

    def _folder(self, upload: KeptData) -> Path:
        return self._folders.item(upload.info.identifier) / "privacy"

    def _ledger(self, upload: KeptData) -> Ledger:
        info = upload.info
        rows = info.shape[0] if isinstance(info, TensorInfo) else sum(info.profile.rows["train"])
        delta = upload.privacy_delta or default_delta(rows)
        return Ledger.in_folder(self._folder(upload), limit=upload.privacy_limit, delta=delta)


def _objection(plan: Plan, split: str) -> str | None:
    if plan.blueprint.form.kind == "code":
        return "a model that is shipped as code could do anything with the records"
    if split != "train":
        is_noised = plan.privacy and plan.privacy.scores
        return None if is_noised else "its scores must be noised; give metric_eps"
    if plan.job.protects != "record":
        return "training must be private record by record; give eps"
    return None
