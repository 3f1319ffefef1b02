"""Each upload's privacy ledger. Whatever was made from an upload spends from its budget.

The service holds the data and is trusted with it, so what a run releases is what it commits.
Whatever reads a ledger blocks.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import structlog

from fedq_common.errors import NotAllowed, OverBudget
from fedq_common.privacy.accounting import default_delta
from fedq_common.privacy.ledger import DamagedLedger, Ledger
from fedq_coordinator.admission.rules import Facts, LimitedData
from fedq_coordinator.service.callers import label
from fedq_coordinator.service.catalog import Catalog, DataEntry, DatasetEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_protos.privacy import Balance, Charge
from fedq_protos.service import TensorInfo

log = structlog.get_logger()

# By upload.
Bill = dict[str, list[Charge]]


class Budgets:
    """The uploads' ledgers. A reservation that a crash leaves open is settled at the next start."""

    def __init__(self, catalog: Catalog, folders: Folders) -> None:
        self._catalog, self._folders = catalog, folders
        # By upload, how often its ledger may have been written to.
        self.changes = Counter[str]()

    def is_limited(self, origins: Iterable[str]) -> bool:
        return any(upload.privacy_limit for upload in self._uploads(origins))

    def is_in_use(self, upload: DataEntry) -> bool:
        return any(upload.info.identifier in run.origins for run in self._catalog.all(RunEntry))

    def balance(self, data: DataEntry) -> Balance:
        """Of the upload behind it that has least left."""
        balances = [self._ledger(upload).balance() for upload in self._uploads(data.origins)]
        return min(balances, key=lambda each: (each.left is None, each.left, -each.committed))

    def own_balance(self, upload: DataEntry) -> Balance | None:
        """None if it has no limit, and no private run has used it."""
        has_ledger = upload.privacy_limit or any(self._folder(upload).glob("*"))
        return self._ledger(upload).balance() if has_ledger else None

    def refuse(self, data: DataEntry, reason: str | None) -> None:
        """Raises NotAllowed if there is a reason, and the data has a limit."""
        if reason and self.is_limited(data.origins):
            raise NotAllowed(
                f"{label(data.info)} has a privacy_limit, so {reason}. It has {self.balance(data)}"
            )

    def facts_about(self, datasets: Mapping[str, DatasetEntry], facts: Facts) -> Facts:
        """With what admission must know of these uploads, which are by split."""
        trained = set(datasets["train"].origins if "train" in datasets else ())
        return replace(
            facts,
            limited=[
                LimitedData(label(its.info), self.balance(its), split == "train", split != "train")
                for split, its in datasets.items()
                if self.is_limited(its.origins)
            ],
            overlapping=[
                s for s, its in datasets.items() if s != "train" and trained & {*its.origins}
            ],
        )

    def bill(self, charges: list[Charge], datasets: Mapping[str, DatasetEntry]) -> Bill:
        """A charge for whole clients says nothing of one record, and is left out."""
        bill = defaultdict[str, list[Charge]](list)
        for charge in (each for each in charges if each.split in datasets):
            for origin in datasets[charge.split].origins:
                bill[origin].append(charge)
        return dict(bill)

    def reserve(self, run: str, bill: Bill) -> None:
        """If this raises, some ledgers may hold their part until the run is settled."""
        for upload in self._uploads(bill):
            try:
                self._ledger(upload).reserve(run, bill[upload.info.identifier])
            except OverBudget as error:
                raise OverBudget(f"{label(upload.info)} cannot afford the run: {error}") from None
            self.changes[upload.info.identifier] += 1

    def settle(self, run: str, released: Bill) -> None:
        """Charge what an ended run has released in all, and free the rest of its reservation."""
        for origin, charges in released.items():
            if upload := self._catalog.find(DataEntry, origin):
                with _unless_damaged(upload):
                    self._ledger(upload).refund(run, charges)
                self.changes[origin] += 1

    def open_runs(self) -> dict[str, list[str]]:
        """By run, the uploads of which it holds a reservation."""
        held = defaultdict[str, list[str]](list)
        for upload in self._catalog.all(DataEntry):
            if self._folder(upload).exists():
                with _unless_damaged(upload):
                    for run in self._ledger(upload).balance().open_runs:
                        held[run].append(upload.info.identifier)
        return held

    def _uploads(self, origins: Iterable[str]) -> list[DataEntry]:
        return [self._catalog.get(DataEntry, origin) for origin in origins]

    def _folder(self, upload: DataEntry) -> Path:
        return self._folders.item(upload.info.identifier) / "privacy"

    def _ledger(self, upload: DataEntry) -> Ledger:
        info = upload.info
        rows = info.shape[0] if isinstance(info, TensorInfo) else sum(info.profile.rows["train"])
        delta = upload.privacy_delta or default_delta(rows)
        return Ledger.in_folder(self._folder(upload), limit=upload.privacy_limit, delta=delta)


@contextmanager
def _unless_damaged(upload: DataEntry) -> Iterator[None]:
    """Such a ledger admits no run, so nothing is lost by leaving it until it is restored."""
    try:
        yield
    except DamagedLedger as error:
        log.error("cannot use a ledger", upload=label(upload.info), reason=str(error))
