"""A site's ledgers, and what a release costs on the data that the site really has."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

import structlog
from cachetools import LRUCache
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from fedq_common.audit import LedgerState
from fedq_common.code import Unavailable
from fedq_common.data.splits import DatasetSplits
from fedq_common.errors import OverBudget
from fedq_common.object_store import create_once
from fedq_common.privacy.accounting import default_delta, sampling_rate
from fedq_common.privacy.ledger import DamagedLedger, Ledger
from fedq_protos.privacy import Balance, Charge, PlannedRelease
from fedq_protos.shards import AtSite
from fedq_protos.site import SiteDataset
from fedq_protos.surveys import Survey
from fedq_protos.tasks import Task
from fedq_worker.site.ledgers import ledger_of
from fedq_worker.site.store import NO_CONDITIONAL_WRITES, STORE_FAILED, can_keep_a_ledger, connect
from fedq_worker.trainer.datasets import DatasetCache
from fedq_worker.trainer.privacy.fingerprints import Division, division_of, marks_of
from fedq_worker.trainer.privacy.redaction import Refused, keeping_errors_here
from fedq_worker.trainer_protocol import Setup

log = structlog.get_logger()

_REMEMBERED_DIVISIONS = 64


class SiteBudget:
    """The ledgers are in the site's store, so a crash loses nothing. Only prices are cached."""

    def __init__(
        self,
        setup: Setup,
        datasets: DatasetCache,
        pulse: Callable[[], None],
        after_error: Callable[[], None],
    ) -> None:
        self._setup, self._datasets = setup, datasets
        self.pulse, self._after_error = pulse, after_error
        self._ledgers: dict[str, Ledger] = {}
        self._divisions: LRUCache[tuple[str, str], Division] = LRUCache(_REMEMBERED_DIVISIONS)

    @cached_property
    def store(self) -> ObjectStore:
        assert self._setup.store
        return connect(self._setup.store)

    def pay(self, task: Task, source: AtSite, release: str) -> None:
        """Reserve the whole run's cost, and charge what this task makes."""
        self._datasets.shard_data(task, task.work.shards()[0])  # Has the rows that it is said to.
        name, splits = source.dataset, self._datasets.splits(task, source)
        ledger, made = self._ledger(name, splits), task.work.releases(source.split, source.part)
        try:
            ledger.reserve(task.run, self._priced(task, name, splits, task.planned))
            self.pulse()
            ledger.charge(task.run, release, self._priced(task, name, splits, made))
        except OverBudget as error:
            raise Refused(f"the dataset {name} cannot afford the run: {error}") from None
        self.pulse()

    def why_unaffordable(self, survey: Survey, name: str, splits: DatasetSplits) -> str | None:
        charges = self._priced(survey, name, splits, survey.planned)
        self._divisions.pop((survey.run, name), None)  # Its tasks will open the files anew.
        try:
            self._ledger(name, splits).require_room(survey.run, charges)
        except OverBudget as error:
            return str(error)
        return None

    def _priced(
        self,
        task: Task | Survey,
        name: str,
        splits: DatasetSplits,
        releases: Iterable[PlannedRelease],
    ) -> list[Charge]:
        def priced(each: PlannedRelease) -> Charge:
            if each.part >= len(parts := splits.by_name.get(each.split, [])):
                raise Refused(f"the dataset {name} has lost its {each.split} data")
            division, twins = self._division(task, name, splits) if len(parts) > 1 else ("", {})
            return Charge(
                split=each.split,
                division=division,
                part=twins.get(each.part, each.part),
                noise=each.noise,
                rate=sampling_rate(each.batch_size, parts[each.part].rows),
                steps=each.steps,
            )

        return [*map(priced, releases)]

    def _division(self, task: Task | Survey, name: str, splits: DatasetSplits) -> Division:
        """Found once for each run, as its splits are."""
        if (key := (task.run, name)) not in self._divisions:
            dataset = self._setup.datasets[name]
            self._divisions[key] = division_of(dataset, splits, task.seed, self.pulse)
        return self._divisions[key]

    def refuse(self, name: str, reason: str | None) -> None:
        if not reason:
            return
        refusal = f"the dataset {name} has a privacy_limit, so {reason}"
        # Its files may be unreadable without keys that it leaves to a job.
        with suppress(Refused), self.redacting():
            own = self._setup.datasets[name].reading
            splits = self._datasets.open_dataset(name, own, 0, None, predicting=False)
            refusal += f". It has {self.balance(name, splits)}"
        raise Refused(refusal)

    def balance(self, name: str, splits: DatasetSplits) -> Balance:
        # Whoever knows a run's id could spend its reservation.
        return self._ledger(name, splits).balance().model_copy(update={"open_runs": []})

    def state_of(self, name: str) -> LedgerState | None:
        """None if it cannot be read."""
        dataset = self._setup.datasets.get(name)
        with suppress(DamagedLedger, BaseError, OSError):
            if dataset:
                ledger = self._ledgers.get(name) or ledger_of(self.store, name, dataset, None)
                balance = ledger.balance()
                return LedgerState(
                    name=dataset.privacy_ledger or name,
                    length=ledger.count_entries(),
                    epsilon=balance.spent,
                    delta=balance.delta,
                )
        return None

    def _ledger(self, name: str, splits: DatasetSplits) -> Ledger:
        if name not in self._ledgers:
            dataset = self._setup.datasets[name]
            if dataset.privacy_limit:
                if not can_keep_a_ledger(self.store):
                    raise Refused(NO_CONDITIONAL_WRITES)
                self._claim_files(name, dataset)
            rows = sum(each.rows for each in splits.by_name.get("train") or splits.parts())
            self._ledgers[name] = ledger_of(self.store, name, dataset, default_delta(rows))
        return self._ledgers[name]

    def _claim_files(self, name: str, dataset: SiteDataset) -> None:
        """Neither a copy of the files nor a new name for the dataset brings a new budget."""
        ledger = dataset.privacy_ledger or name
        for mark in marks_of(dataset, self.pulse):
            key = f"privacy/files/{hashlib.sha256(mark.encode()).hexdigest()}"
            if (owner := create_once(self.store, key, ledger.encode()).decode()) != ledger:
                raise Refused(
                    f"the dataset {name} has the same data as {owner} and must share its budget; "
                    f'the site must set datasets.{name}.privacy_ledger = "{owner}"'
                )

    @contextmanager
    def redacting(self) -> Iterator[None]:
        with keeping_errors_here(after_error=self._after_error):
            try:
                yield
            except DamagedLedger as error:
                raise Refused(str(error)) from None
            except BaseError as error:
                log.warning("the state store failed", reason=str(error))
                raise Unavailable(STORE_FAILED) from None
