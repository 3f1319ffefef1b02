"""Launching runs: new ones, and more rounds for one that has ended."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedq_common.concurrency import in_thread
from fedq_common.data.numbering import common_numbering
from fedq_common.data.table import numbering_in
from fedq_common.errors import InUse, InvalidInput, NotAllowed
from fedq_coordinator.admission.admit import admit
from fedq_coordinator.admission.changes import with_waiting
from fedq_coordinator.admission.rules import Facts, problems_of, refuse
from fedq_coordinator.rounds import early_stopping
from fedq_coordinator.service import fit_schedule, inference, plans
from fedq_coordinator.service.budgets import Bill, Budgets
from fedq_coordinator.service.callers import Caller, label
from fedq_coordinator.service.catalog import (
    Catalog,
    DatasetEntry,
    Entry,
    ModelEntry,
    ResumeSettings,
    RunEntry,
)
from fedq_coordinator.service.exports import Exports
from fedq_coordinator.service.folders import Folders, make_durable
from fedq_coordinator.service.inference import Checkpoint
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.service.scoring import history_key
from fedq_coordinator.service.sites import Sites
from fedq_coordinator.service.transfers import Transfers, arrived
from fedq_coordinator.state import privacy_cost
from fedq_coordinator.state.plan import ClientProgress, Past, Plan
from fedq_coordinator.state.store import StoredRun, new_run_id, open_store
from fedq_protos.names import Blob
from fedq_protos.service import (
    Launch,
    Resume,
    ResumeChanged,
    RunInfo,
    StartInference,
    StartTraining,
)

Files = dict[Blob, Path]
Datasets = Mapping[str, DatasetEntry]


class Launches:
    """A run exists once the catalog lists it. Before that, a crash leaves only files to remove."""

    def __init__(
        self,
        catalog: Catalog,
        folders: Folders,
        transfers: Transfers,
        runs: RunSupervisor,
        exports: Exports,
        budgets: Budgets,
        sites: Sites,
        *,
        trusted: bool,
    ) -> None:
        self._trusted = trusted
        self._catalog, self._folders, self._transfers = catalog, folders, transfers
        self._runs, self._exports, self._budgets, self._sites = runs, exports, budgets, sites

    async def train(self, caller: Caller, call: StartTraining) -> RunInfo:
        """A model's new run starts from its uploaded weights, and ends its earlier checkpoints."""
        name, catalog = new_run_id(), self._catalog
        self._ended_run_of(self._model(caller, call))
        start, files = await in_thread(self._receive, caller, call)
        plan, leg = plans.with_datasets(start.plan, self._datasets(call)), None
        plans.check_plan(plan, self._sites.private, trusted=self._trusted)
        await self._compare_classes(caller, call.datasets.values())
        if call.pace:
            fresh = dict.fromkeys(plan.clients, ClientProgress())
            course, leg = fit_schedule.next_schedule(plan, 0, fresh, call.pace)
            plan = plan.model_copy(update=dict(course))
        # The noise is the service's own choice, whatever the caller's plan says of it.
        plan = await self._admit(caller, name, plan, call, privacy_cost.calibrated)
        async with self._folders.unless_listed(name, catalog), catalog.changing:
            model, datasets = self._model(caller, call), self._datasets(call)
            earlier = self._ended_run_of(model)
            plan, bill = await in_thread(self._billed, plan, datasets)
            await in_thread(self._store, name, Checkpoint(name, plan, start.head, {}), files)
            run = _new_run(
                name,
                caller,
                call,
                datasets,
                kind="train",
                rounds=plan.job.rounds,
                leg=leg,
                metric=plan.job.train.loss.name,
                settings=call.settings,
            ).model_copy(update={"bill": bill})
            others: list[Entry] = []
            if model:
                trained = model.info.model_copy(update={"run": name})
                others.append(model.model_copy(update={"info": trained}))
            if earlier:
                others.append(earlier := earlier.model_copy(update={"discarded": True}))
            await self._launch(caller, run, others)
            if earlier:
                await self._runs.tidy(earlier)
            return run.info

    async def resume(self, caller: Caller, call: Resume) -> RunInfo:
        run = self._catalog.get(RunEntry, call.run)
        caller.must_own(run.info, "resume the run")
        _require_ended(run.info)
        if run.info.kind != "train" or (run.info.state == "finished" and not call.pace):
            raise InvalidInput(f"run {call.run} has no rounds left to train")
        async with self._runs.reading(call.run) as stored:
            done, course, leg = stored.head.round, run.course, run.info.leg
        if early_stopping.is_finished(stored) and stored.evaluated < stored.plan.job.rounds:
            raise InvalidInput(f"run {call.run} stopped early, and would at once again")
        if ":" in stored.plan.job.strategy.name:  # Its folder may have been an embedded service's.
            plans.check_plan(stored.plan, self._sites.private, trusted=self._trusted)
        self._require_same_limits(run, stored.plan)
        calibrate = None
        if call.pace:
            course, leg = fit_schedule.next_schedule(stored.plan, done, stored.clients, call.pace)
            past, unscored = await in_thread(_past, stored, course), done - stored.evaluated
            calibrate = partial(privacy_cost.calibrated, past=past, unscored=unscored)
        plan = stored.plan.model_copy(update=dict(course or {}))
        waiting = {} if call.pace else run.waiting
        waiting = waiting | call.waiting if isinstance(call, ResumeChanged) else waiting
        plan = plan.model_copy(update={"job": with_waiting(plan.job, waiting)})
        plan = await self._admit(caller, call.run, plan, run.info, calibrate)
        if plan.secure and done < stored.plan.job.rounds:
            _require_same_next_round(stored.plan, plan, done + 1)
        async with self._catalog.changing:
            if self._catalog.get(RunEntry, call.run) != run:
                raise InUse(f"another call has just resumed or replaced run {call.run}")
            self._require_same_limits(run, stored.plan)
            _, bill = await in_thread(self._billed, plan, self._datasets(run.info))
            course = course and course.model_copy(update={"privacy": plan.privacy})
            changes = {
                "state": "running",
                "error": None,
                "ended": None,
                "leg": leg,
                "rounds": course.job.rounds if course else run.info.rounds,
                "device": call.device or run.info.device,
                "settings": _with_round_keys(run.info.settings, waiting),
            }
            info = run.info.model_copy(update=changes)
            kept = {"info": info, "course": course, "waiting": waiting, "bill": bill}
            await self._launch(caller, run.model_copy(update=kept))
            return info

    async def infer(self, caller: Caller, call: StartInference) -> RunInfo:
        name, catalog = new_run_id(), self._catalog
        self._model(caller, call)
        start, files = await in_thread(self._receive, caller, call)
        own = [blob for shard in call.shards for blob in shard.blobs()]
        examples = await in_thread(self._files, caller, call, own)
        if call.kind == "test":
            trained = self._trained_on(self._model(caller, call))
            await self._compare_classes(caller, [*trained, *call.datasets.values()], examples)
        untrained = Checkpoint(name, start.plan, start.head, {})
        async with self._aimed(caller, call, untrained, files) as (aimed, _):
            pass
        await self._admit(caller, aimed.run, aimed.plan, call)
        async with self._folders.unless_listed(name, catalog), catalog.changing:
            # Again, since only now does the newest checkpoint stay where it is.
            async with self._aimed(caller, call, untrained, files) as (aimed, weights):
                datasets = self._datasets(call)
                plan, bill = await in_thread(self._billed, aimed.plan, datasets, trains=False)
                begin = aimed._replace(plan=plan)
                await in_thread(self._store, name, begin, weights | examples, commit=True)
            run = _new_run(
                name,
                caller,
                call,
                datasets,
                kind=call.kind,
                metric=call.metric or aimed.plan.job.train.loss.name,
                metric_key=history_key(aimed.plan.job.train.loss, call.metric),
            )
            await self._launch(caller, run.model_copy(update={"bill": bill}))
            return run.info

    def _trained_on(self, model: ModelEntry | None) -> list[str]:
        if not (model and model.info.run and model.info.run in self._catalog):
            return []
        datasets = self._catalog.get(RunEntry, model.info.run).info.datasets
        return [each for each in datasets.values() if each in self._catalog]

    async def _compare_classes(
        self, caller: Caller, datasets: Iterable[str], examples: Files | None = None
    ) -> None:
        """Not those of a stranger's limited data, whose classes a refusal would give away."""
        files = {
            label(each.info): self._folders.item(each.info.identifier) / each.blob.sha256
            for each in (self._catalog.get(DatasetEntry, name) for name in datasets)
            if not each.info.privacy_limit or self._uploader(each) == caller.user
        } | dict(zip(["the examples"], (examples or {}).values(), strict=False))
        await in_thread(lambda: common_numbering({n: numbering_in(f) for n, f in files.items()}))

    def _uploader(self, dataset: DatasetEntry) -> str:
        whole = dataset.info.whole or dataset.info.identifier
        return self._catalog.get(DatasetEntry, whole).info.owner

    @asynccontextmanager
    async def _aimed(
        self, caller: Caller, call: StartInference, untrained: Checkpoint, its_files: Files
    ) -> AsyncIterator[tuple[Checkpoint, Files]]:
        """The model's newest checkpoint with the call's examples, and the files of its blobs."""
        model, stored = self._model(caller, call), self._datasets(call).get("test")
        shards = plans.shards_of(stored, divided=False) if stored else call.shards
        if not shards or not all(shard.rows for shard in shards):
            raise InvalidInput(f"there are no examples to {call.kind} on")
        plans.check_sites((shard.site for shard in shards), self._sites.private)
        if stored and call.kind == "predict":
            await self._exports.allow_records(caller, stored.origins, "predict on")
        about = untrained.plan, call, shards, stored.info.privacy_delta if stored else None
        if not (model and model.info.run):
            yield await in_thread(inference.aimed_at, untrained, *about), its_files
            return
        async with self._runs.reading(model.info.run) as last:
            newest = Checkpoint(last.id, last.plan, last.head, last.clients)
            aimed = await in_thread(inference.aimed_at, newest, *about)
            yield aimed, {blob: last.blobs.path(blob) for blob in aimed.blobs()}

    async def _admit(
        self,
        caller: Caller,
        run: str,
        plan: Plan,
        asked: Launch | RunInfo,
        calibrate: Callable[[Plan], Plan] | None = None,
    ) -> Plan:
        """Without the catalog's lock, since a site may take any time to answer."""
        facts = Facts.of(plan, trains=not isinstance(asked, StartInference))
        facts = await in_thread(self._budgets.facts_about, self._datasets(asked), facts)
        ask = partial(self._sites.ask, caller)
        if isinstance(asked, RunInfo):
            return await admit(run, plan, facts, ask, calibrate, resuming=True)
        with self._transfers.keeping(caller, asked):
            return await admit(run, plan, facts, ask, calibrate)

    def _billed(self, plan: Plan, datasets: Datasets, *, trains: bool = True) -> tuple[Plan, Bill]:
        """With the catalog's lock. An upload may have got a limit during the admission."""
        facts = self._budgets.facts_about(datasets, Facts.of(plan, trains=trains))
        refuse(problems_of(facts))
        plan = plan.model_copy(update={"is_limited": bool(facts.limited)})
        return plan, self._budgets.bill(privacy_cost.cost_of(plan), datasets)

    def _require_same_limits(self, run: RunEntry, plan: Plan) -> None:
        if self._budgets.is_limited(run.origins) and not plan.is_limited:
            name = run.info.identifier
            raise NotAllowed(f"run {name} is from before its data had a privacy_limit")

    def _ended_run_of(self, model: ModelEntry | None) -> RunEntry | None:
        if earlier := self._catalog.find(RunEntry, model.info.run or "") if model else None:
            _require_ended(earlier.info)
        return earlier

    async def _launch(self, caller: Caller, run: RunEntry, others: Iterable[Entry] = ()) -> None:
        try:
            await in_thread(self._budgets.reserve, run.info.identifier, run.bill)
            await self._catalog.record(caller, run.info, put=[run, *others])
        except Exception:
            await self._runs.cancel_reservation(run.info.identifier, run.bill)
            raise
        self._runs.launch(run)

    def _model(self, caller: Caller, call: Launch) -> ModelEntry | None:
        if call.model is None:
            if call.datasets:  # Its blobs would count as the caller's own uploads.
                raise InvalidInput("a run on a stored dataset needs a stored model")
            return None
        model = self._catalog.get(ModelEntry, call.model)
        caller.must_own(model.info, "run the model")
        return model

    def _datasets(self, call: Launch | RunInfo) -> dict[str, DatasetEntry]:
        return {split: self._catalog.get(DatasetEntry, its) for split, its in call.datasets.items()}

    def _receive(self, caller: Caller, call: Launch) -> tuple[plans.Start, Files]:
        start = plans.read_start(arrived(self._transfers.folder(caller, call), call.start))
        return start, self._files(caller, call, start.plan.blobs() | start.head.blobs())

    def _files(self, caller: Caller, call: Launch, blobs: Iterable[Blob]) -> Files:
        """Each blob must be the model's or have come with the call. Its hash alone is no key."""
        uploads, files = self._transfers.folder(caller, call), {}
        for blob in blobs:
            kept = self._folders.item(call.model) / blob.sha256 if call.model else None
            files[blob] = kept if kept and kept.exists() else arrived(uploads, blob)
        return files

    def _store(self, name: str, begin: Checkpoint, files: Files, *, commit: bool = False) -> None:
        with open_store(self._folders.run(name) / "state") as store:
            for blob, path in files.items():
                store.blobs.link(blob, path)
            run = store.create_run(begin.run, begin.plan, begin.head)
            if commit:
                run.commit(begin.commit(), set())
            make_durable(store.blobs, levels=3)


def _new_run(
    name: str, caller: Caller, call: Launch, datasets: Datasets, **fields: Any
) -> RunEntry:
    info = RunInfo(
        identifier=name,
        owner=caller.user,
        created=time.time(),
        name=call.name,
        model=call.model,
        datasets={split: dataset.info.identifier for split, dataset in datasets.items()},
        device=call.device,
        **fields,
    )
    origins = {origin for dataset in datasets.values() for origin in dataset.origins}
    return RunEntry(info=info, origins=sorted(origins))


def _past(run: StoredRun, course: ResumeSettings) -> Past:
    if run.plan.job.protects != course.job.protects:
        was = f"private for each {run.plan.job.protects}" if run.plan.privacy else "not private"
        raise InvalidInput(f"the model's training so far was {was}, and a resumed fit must be too")
    clients = run.clients | fit_schedule.carried_over(run.plan, course.job, run.clients)
    return privacy_cost.past_of(run, {client: its.steps for client, its in clients.items()})


def _with_round_keys(settings: dict[str, Any], keys: Mapping[str, object]) -> dict[str, Any]:
    if not (settings and keys):
        return settings
    return settings | {"round": {**settings.get("round", {}), **keys}}


def _require_same_next_round(was: Plan, now: Plan, number: int) -> None:
    def inputs(plan: Plan) -> object:  # A user's own step is told how long the run is.
        return plan.job.train, plan.privacy, plan.job.train.step and plan.job.rounds

    if inputs(was) != inputs(now):
        raise InvalidInput(
            f"round {number} has begun under masks, and a site computes each round only once; "
            "resume with the same lr, batch size and noise, or finish the run with `fedq resume`"
        )


def _require_ended(run: RunInfo) -> None:
    if run.state == "running":
        raise InUse(f"the run of {label(run)} is still going on; wait for it or stop it")
