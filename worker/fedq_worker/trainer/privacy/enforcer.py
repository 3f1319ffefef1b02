"""A site's enforcement of its budgets. It takes no figure from a task that it can know itself.

For each task: check, reserve the run's cost, charge, compute, store, and send what was stored.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import structlog
from cachetools import LRUCache
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from fedq_common.code import Unavailable
from fedq_common.data.splits import DatasetSplits
from fedq_common.errors import OverBudget
from fedq_common.privacy.accounting import default_delta, require_opacus, sampling_rate
from fedq_common.privacy.ledger import DamagedLedger, Ledger, create_once
from fedq_protos.privacy import Balance, Charge, PlannedRelease
from fedq_protos.reports import Outcome
from fedq_protos.shards import AtSite
from fedq_protos.site import SiteDataset
from fedq_protos.surveys import Survey, SurveyOutcome
from fedq_protos.tasks import Evaluate, Task, Train
from fedq_worker.site.ledgers import ledger_of
from fedq_worker.site.store import STORE_FAILED, connect
from fedq_worker.trainer import survey
from fedq_worker.trainer.privacy import limits
from fedq_worker.trainer.privacy.fingerprints import Division, division_of, marks_of
from fedq_worker.trainer.privacy.redaction import Refused, keeping_errors_here
from fedq_worker.trainer.privacy.releases import StoredRelease
from fedq_worker.trainer.pytorch.device_cache import DeviceCache, TaskContext
from fedq_worker.trainer.pytorch.dp_sgd.client import require_dp_model, require_working_model
from fedq_worker.trainer_protocol import Setup

log = structlog.get_logger()

_REMEMBERED_DIVISIONS = 64


class PrivacyEnforcer:
    def __init__(self, setup: Setup, cache: DeviceCache, pulse: Callable[[], None]) -> None:
        self._setup, self._cache, self._pulse = setup, cache, pulse
        self._ledgers: dict[str, Ledger] = {}
        self._divisions: LRUCache[tuple[str, str], Division] = LRUCache(_REMEMBERED_DIVISIONS)

    @cached_property
    def _store(self) -> ObjectStore:
        assert self._setup.store
        return connect(self._setup.store)

    def answer(self, question: Survey) -> SurveyOutcome:
        name, dataset_cache = question.dataset or "", self._cache.dataset_cache
        dataset = self._setup.datasets.get(name)
        if not dataset or not (dataset.privacy_limit or question.is_private):
            return survey.answer(question, self._setup, dataset_cache)
        if dataset.privacy_limit:
            self._refuse(name, limits.reading_objection(question.reading, question.layout, dataset))
        with self._redacting():
            splits = survey.splits_for(question, dataset_cache)
            if splits.layout.classes and not (
                question.layout or dataset.classes or question.reading.classes
            ):
                raise Refused(
                    "the names of its classes could reveal a record, so they stay at the site; "
                    f"list every possible class as datasets.{name}.classes in the site's file"
                )
            budget = self._balance(name, splits) if dataset.privacy_limit else None
            answer = survey.answer(question, self._setup, dataset_cache, splits)
        return answer.model_copy(update={"budget": budget})

    def perform(self, task: Task, compute: Callable[[Task], Outcome]) -> Outcome:
        sources = [s.source for s in task.work.shards() if isinstance(s.source, AtSite)]
        is_limited = any(self._setup.datasets[each.dataset].privacy_limit for each in sources)
        if not (is_limited or (sources and (task.uses_dp or task.planned))):
            return compute(task)
        require_opacus()
        if len(task.work.shards()) > 1:
            raise Refused("a private site trains one client at a time")
        (source,), (shard,) = sources, task.work.shards()
        name, dataset = source.dataset, self._setup.datasets[source.dataset]
        with self._redacting():
            if isinstance(task.work, Train) and not task.work.clients[0].steps:
                return compute(task)  # It reads nothing.
            if is_limited:
                self._refuse(name, limits.task_objection(task, source, dataset))
            if not task.uses_dp:
                outcome = compute(task)
                if is_limited:  # The model has met records, and a later task could read it out.
                    self._cache.clear()
                return outcome
            release = StoredRelease(self._store, task, self._setup.outbox)
            if (stored := release.replay()) is not None:
                log.info("sending a stored result again")
                return stored
            require_dp_model(task, self._cache.model(task, shard).replica)
            if is_limited and isinstance(task.work, Train):
                context = TaskContext(self._cache, task, shard)
                require_working_model(
                    context.loaded_replica(None), context.feed(shard), self._pulse
                )
            self._pay(task, source, release.name)
            return release.keep(compute(task))

    def _pay(self, task: Task, source: AtSite, release: str) -> None:
        self._cache.dataset_cache.shard_data(
            task, task.work.shards()[0]
        )  # Has the rows that it is said to.
        splits = self._cache.dataset_cache.splits(task, source)
        ledger = self._ledger(source.dataset, splits)

        def priced(each: PlannedRelease) -> Charge:
            if each.part >= len(parts := splits.by_name.get(each.split, [])):
                raise Refused(f"the dataset {source.dataset} has lost its {each.split} data")
            division, part = "", each.part
            if len(parts) > 1:
                division, twins = self._division(task, source.dataset, splits)
                part = twins.get(part, part)
            return Charge(
                split=each.split,
                division=division,
                part=part,
                noise=each.noise,
                rate=sampling_rate(each.batch_size, parts[each.part].rows),
                steps=each.steps,
            )

        try:
            ledger.reserve(task.run, [priced(each) for each in task.planned])
            self._pulse()
            ledger.charge(task.run, release, [priced(each) for each in _releases(task, source)])
        except OverBudget as error:
            raise Refused(f"the dataset {source.dataset} cannot afford the run: {error}") from None
        self._pulse()

    def _division(self, task: Task, name: str, splits: DatasetSplits) -> Division:
        """Found once for each run, as its holdings are."""
        if (key := (task.run, name)) not in self._divisions:
            dataset = self._setup.datasets[name]
            self._divisions[key] = division_of(dataset, splits, task.seed, self._pulse)
        return self._divisions[key]

    def _refuse(self, name: str, reason: str | None) -> None:
        if reason:
            with self._redacting():
                dataset = self._setup.datasets[name]
                splits = self._cache.dataset_cache.open_dataset(
                    name, dataset.reading, 0, None, predicting=False
                )
                balance = self._balance(name, splits)
            raise Refused(f"the dataset {name} has a privacy_limit, so {reason}. It has {balance}")

    def _balance(self, name: str, splits: DatasetSplits) -> Balance:
        # Whoever knows a run's id could spend its reservation.
        return self._ledger(name, splits).balance().model_copy(update={"open_runs": []})

    def _ledger(self, name: str, splits: DatasetSplits) -> Ledger:
        if name not in self._ledgers:
            dataset = self._setup.datasets[name]
            if dataset.privacy_limit:
                self._claim_files(name, dataset)
            rows = sum(each.rows for each in splits.by_name.get("train") or splits.parts())
            self._ledgers[name] = ledger_of(self._store, name, dataset, default_delta(rows))
        return self._ledgers[name]

    def _claim_files(self, name: str, dataset: SiteDataset) -> None:
        """Neither a copy of the files nor a new name for the dataset brings a new budget."""
        ledger = dataset.privacy_ledger or name
        for mark in marks_of(dataset, self._pulse):
            key = f"privacy/files/{hashlib.sha256(mark.encode()).hexdigest()}"
            if (owner := create_once(self._store, key, ledger.encode()).decode()) != ledger:
                raise Refused(
                    f"the dataset {name} has the same data as {owner} and must share its budget; "
                    f'the site must set datasets.{name}.privacy_ledger = "{owner}"'
                )

    @contextmanager
    def _redacting(self) -> Iterator[None]:
        with keeping_errors_here(after_error=self._cache.clear):
            try:
                yield
            except DamagedLedger as error:
                raise Refused(str(error)) from None
            except BaseError as error:
                log.warning("the state store failed", reason=str(error))
                raise Unavailable(STORE_FAILED) from None


def _releases(task: Task, source: AtSite) -> Iterator[PlannedRelease]:
    def release(noise: float, batch_size: int | None, steps: int) -> PlannedRelease:
        return PlannedRelease(
            split=source.split, part=source.part, noise=noise, batch_size=batch_size, steps=steps
        )

    work = task.work
    if isinstance(work, Evaluate) and work.privacy:
        yield release(work.privacy.noise, None, work.privacy.releases)
    if isinstance(work, Train) and work.privacy:
        (client,) = work.clients
        yield release(work.privacy.noise, client.batch_size, client.steps)
        if work.privacy.loss_noise:
            yield release(work.privacy.loss_noise, None, 1)
