"""Every way by which records, predictions, weights or metrics leave the service."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic_core import to_json

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, NotFound
from fedq_common.files import blob_of
from fedq_coordinator.monitoring.recording import record_of
from fedq_coordinator.monitoring.run_record import write_job, write_record
from fedq_coordinator.service.budgets import Budgets
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog, DataEntry, DatasetEntry, ModelEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.service.runs import RunSupervisor
from fedq_coordinator.service.transfers import Transfers
from fedq_coordinator.state import outputs
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import Record
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import Blob
from fedq_protos.privacy import Balance
from fedq_protos.service import (
    PLAN,
    PREDICTIONS,
    AskBudget,
    Export,
    Exported,
    GetStatus,
    ListAll,
    Listing,
    RunInfo,
    RunStatus,
)

Row = TypeVar("Row")

# An answer must cross the slowest link within a caller's try.
_PAGE_BYTES = 2**16


class Exports:
    """Decides who may have what. It changes nothing but the caller's transfer folder."""

    def __init__(
        self,
        catalog: Catalog,
        folders: Folders,
        transfers: Transfers,
        runs: RunSupervisor,
        budgets: Budgets,
    ) -> None:
        self._catalog, self._folders, self._budgets = catalog, folders, budgets
        self._transfers, self._runs = transfers, runs

    async def allow_records(self, caller: Caller, origins: Iterable[str], action: str) -> None:
        """Records stay their uploader's, even when divided, joined or put through a model."""
        for origin in origins:
            upload = self._catalog.get(DataEntry, origin)
            caller.must_own(upload.info, action)
            await in_thread(self._budgets.refuse, upload, f"nobody may {action} it")

    async def budget(self, _caller: Caller, call: AskBudget) -> Balance:
        dataset = self._catalog.get(DatasetEntry, call.dataset)
        balance = await in_thread(self._budgets.balance, dataset)
        return balance.model_copy(update={"open_runs": []})  # They may be other people's.

    async def list_all(self, caller: Caller, call: ListAll) -> Listing:
        catalog = self._catalog
        if call.kind == "datasets":
            datasets, more = _page([each.info for each in catalog.all(DatasetEntry)], call.skip)
            return Listing(datasets=datasets, more=more)
        if call.kind == "models":
            models, more = _page([each.info for each in catalog.all(ModelEntry)], call.skip)
            return Listing(models=models, more=more)
        own = [self._runs.current(run) for run in catalog.all(RunEntry) if caller.owns(run.info)]
        runs, more = _page(own, call.skip)
        return Listing(runs=runs, more=more)

    async def get_status(self, caller: Caller, call: GetStatus) -> RunStatus:
        run = self._own_run(caller, call.run, "see the run")
        history, more = _page(await self._history(run), call.known)
        info, live = self._runs.current(run), self._runs.live.get(call.run)
        checkpoints = await in_thread(outputs.checkpoints_in, self._folders.run(call.run))
        status = RunStatus(run=info, history=history, more=more, checkpoints=checkpoints)
        if not (dispatcher := live and live.dispatcher):
            return status
        activity = {
            "waiting": dispatcher.progress.obstacle(),
            "queued": dispatcher.progress.awaits_a_worker(),
            "pulse": dispatcher.progress.reports_heard,
            "stalls": dispatcher.progress.stalls,
        }
        return status.model_copy(update=activity)

    async def export(self, caller: Caller, call: Export) -> Exported:
        return (await self._export(caller, call)).model_copy(update={"has_any_chunks": True})

    async def _export(self, caller: Caller, call: Export) -> Exported:
        into, name = BlobFolder(self._transfers.folder(caller, call)), call.identifier
        if call.what == "dataset":
            dataset = self._catalog.get(DatasetEntry, name)
            await self.allow_records(caller, dataset.origins, "fetch")
            return Exported(blobs=self._from_library(name, [dataset.blob], into))
        if call.what == "parcel":
            model = self._catalog.get(ModelEntry, name)
            caller.must_own(model.info, "fetch")
            blobs = self._from_library(name, model.parcel.blobs(), into)
            return Exported(blobs=blobs, parcel=model.parcel)
        run, folder = self._own_run(caller, name, "fetch from the run"), self._folders.run(name)
        if call.what == "predictions":
            await self.allow_records(caller, run.origins, "fetch predictions on")
            return await _file(folder / PREDICTIONS, into, f"run {name} has no predictions")
        if run.info.kind != "train":
            raise InvalidInput(f"run {name} did not train a model")
        if call.what == "best":
            return await _file(folder / outputs.BEST, into, f"run {name} has no {outputs.NO_BEST}")
        if call.what == "plan":
            async with self._runs.reading(name) as stored:
                return Exported(blobs=await in_thread(_plan, stored, into))
        if call.round:
            path = folder / outputs.checkpoint_name(call.round)
            return await _file(path, into, f"run {name} kept no checkpoint of round {call.round}")
        history = await self._history(run) if call.what == "outputs" else None
        info = self._runs.current(run)
        async with self._runs.reading(name) as stored:
            return Exported(blobs=await in_thread(_outputs, stored, info, history, folder, into))

    def _own_run(self, caller: Caller, name: str, action: str) -> RunEntry:
        run = self._catalog.get(RunEntry, name)
        model = self._catalog.find(ModelEntry, run.info.model or "")
        # An administrator's fit must not lock a model's owner out of its weights.
        if not (model and caller.owns(model.info)):
            caller.must_own(run.info, action)
        return run

    async def _history(self, run: RunEntry) -> list[Record]:
        live = self._runs.live.get(run.info.identifier)
        if live and not live.stored:  # The file may end in a round that has no scores yet.
            async with self._runs.at_rest(run.info.identifier):
                pass
        if live and live.stored and run.info.kind == "train":
            return live.stored.history[: live.stored.evaluated]
        return await in_thread(outputs.read_history, self._folders.run(run.info.identifier))

    def _from_library(self, item: str, blobs: list[Blob], into: BlobFolder) -> dict[str, Blob]:
        for blob in blobs:
            into.link(blob, self._folders.item(item) / blob.sha256)
        return {blob.sha256: blob for blob in blobs}


def _page(rows: Sequence[Row], skip: int) -> tuple[list[Row], bool]:
    """As many as fit in a message, and whether there are more."""
    page, size = list[Row](), 0
    for row in rows[skip:]:
        if size > _PAGE_BYTES:
            return page, True
        page.append(row)
        size += len(to_json(row))
    return page, False


def _share(path: Path, into: BlobFolder) -> Blob:
    into.link(blob := blob_of(path), path)
    return blob


async def _file(path: Path, into: BlobFolder, missing: str) -> Exported:
    try:
        return Exported(blobs={path.name: await in_thread(_share, path, into)})
    except FileNotFoundError:
        raise NotFound(missing) from None


def _plan(run: StoredRun, into: BlobFolder) -> dict[str, Blob]:
    """What it takes to build the model. The shards stay here, since their hashes name data."""
    plan = run.plan.model_copy(update={"clients": {}, "held_out": {}})
    parts = [*plan.blueprint.form.blobs(), *filter(None, [plan.blueprint.tokenizer])]
    for blob in parts:
        into.link(blob, run.blobs.path(blob))
    described = into.add(partial(Path.write_bytes, data=plan.model_dump_json().encode()))
    return {PLAN: described} | {blob.sha256: blob for blob in parts}


def _outputs(
    run: StoredRun, info: RunInfo, history: list[Record] | None, out: Path, into: BlobFolder
) -> dict[str, Blob]:
    """The model of the last commit. With a history, all else that `fedq run` would leave."""
    fresh, blobs = Path(tempfile.mkdtemp(dir=into.folder)), {}
    writer = outputs.Outputs(fresh, run, drafts=fresh)
    writer.write_model()
    places = [(fresh, outputs.MODEL)]
    if history is not None:
        writer.write_history(history)
        writer.write_layout()
        write_record(fresh, record := record_of(info, run), drafts=fresh)
        if not info.model:  # No job file can name a learner's model.
            write_job(fresh, record.job, drafts=fresh)
        places = [(fresh, "**/*"), (out, "best.*"), (out, "best.*/*"), (out, "checkpoints/**/*")]
    for folder, pattern in places:
        for path in filter(Path.is_file, folder.glob(pattern)):
            with suppress(FileNotFoundError):  # The run may drop an old checkpoint meanwhile.
                blobs[path.relative_to(folder).as_posix()] = _share(path, into)
    shutil.rmtree(fresh)
    return blobs
