"""Adding tensors, datasets and models: from uploads, or from what is already there."""

import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, NotAllowed, NotFound
from fedq_common.tensors import dtype_name
from fedq_coordinator.service import tables
from fedq_coordinator.service.budgets import Budgets
from fedq_coordinator.service.callers import Caller, label
from fedq_coordinator.service.catalog import (
    Catalog,
    DataEntry,
    DatasetEntry,
    Entry,
    ModelEntry,
    TensorEntry,
)
from fedq_coordinator.service.folders import Folders, make_durable
from fedq_coordinator.service.privacy_limits import terms_of, with_limits, write_limit
from fedq_coordinator.service.transfers import Transfers, take
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos import service as calls
from fedq_protos.canonical import canonical_json
from fedq_protos.names import Blob
from fedq_protos.service import DatasetInfo, Info, ModelInfo, TensorInfo

Item = TypeVar("Item", TensorEntry, DatasetEntry, ModelEntry)
# The fields that every Info has.
Basics = dict[str, Any]


class Uploads:
    """Writes a thing's files, and then lists it. A crash in between leaves only files to remove."""

    def __init__(
        self, catalog: Catalog, folders: Folders, transfers: Transfers, budgets: Budgets
    ) -> None:
        self._catalog, self._folders, self._transfers = catalog, folders, transfers
        self._budgets = budgets

    async def keep_tensor(self, caller: Caller, call: calls.KeepTensor) -> Info:
        def make(blobs: BlobFolder, basics: Basics) -> TensorEntry:
            take(self._transfers.folder(caller, call), [call.blob], blobs)
            return _tensor(call.blob, blobs, basics, [])

        return await self._add(caller, make)

    async def keep_dataset(self, caller: Caller, call: calls.KeepDataset) -> Info:
        tests = self._undivided(call.tests)

        def make(blobs: BlobFolder, basics: Basics) -> DatasetEntry:
            take(self._transfers.folder(caller, call), [call.blob], blobs)
            return _dataset(call.blob, blobs, basics | {"tests": tests}, [])

        return await self._add(caller, make, call.name, call.description, limit=call)

    async def keep_model(self, caller: Caller, call: calls.KeepModel) -> Info:
        def make(blobs: BlobFolder, basics: Basics) -> ModelEntry:
            take(self._transfers.folder(caller, call), call.parcel.blobs(), blobs)
            size = sum(blob.size for blob in call.parcel.weights)
            return ModelEntry(info=ModelInfo(**basics, size=size), parcel=call.parcel)

        return await self._add(caller, make, call.name, call.description)

    async def add_to_model(self, caller: Caller, call: calls.AddToModel) -> calls.Done:
        async with self._catalog.changing:
            caller.must_own(self._catalog.get(ModelEntry, call.model).info, "train")
            blobs = BlobFolder(self._folders.item(call.model))
            await in_thread(take, self._transfers.folder(caller, call), call.blobs, blobs)
            await in_thread(blobs.sync)
            return await self._catalog.record(caller, calls.Done())

    async def convert(self, caller: Caller, call: calls.Convert) -> Info:
        parent, place = self._tensor(caller, call.tensor)

        def make(blobs: BlobFolder, basics: Basics) -> TensorEntry:
            return _tensor(tables.convert(place, call.dtype, blobs), blobs, basics, [parent])

        return await self._add(caller, make)

    async def join(self, caller: Caller, call: calls.Join) -> Info:
        found = [self._tensor(caller, each) for each in (*call.inputs, call.labels)]
        *inputs, labels = (place for _, place in found)
        tests = self._undivided(call.tests)

        def make(blobs: BlobFolder, basics: Basics) -> DatasetEntry:
            blob, parents = tables.join(inputs, labels, blobs), [parent for parent, _ in found]
            return _dataset(blob, blobs, basics | {"tests": tests}, parents)

        return await self._add(caller, make, call.name, call.description, limit=call)

    async def federate(self, caller: Caller, call: calls.Federate) -> Info:
        """The same division gives the same dataset, so that a later process can resume on it."""
        given = self._catalog.get(DatasetEntry, call.dataset).info
        whole = self._catalog.get(DatasetEntry, given.whole or given.identifier)
        if call.partition.name != "iid":
            why = "it can only be divided iid: the clients' sizes would count its labels"
            await in_thread(self._budgets.refuse, whole, why)
        division = canonical_json(call, without={"id", "dataset"})
        for earlier in self._catalog.all(DatasetEntry):
            its = earlier.info.owner, earlier.info.whole, earlier.division
            if its == (caller.user, whole.info.identifier, division):
                return earlier.info

        def make(blobs: BlobFolder, basics: Basics) -> DatasetEntry:
            blobs.link(whole.blob, self._file(whole))
            shards, rows = tables.divide(blobs.path(whole.blob), call, blobs)
            profile = whole.info.profile.model_copy(update={"rows": {"train": rows}})
            return DatasetEntry(
                info=DatasetInfo(**basics, profile=profile, whole=whole.info.identifier),
                blob=whole.blob,
                shards=shards,
                division=division,
                **_lineage(basics, [whole]),
            )

        return await self._add(caller, make, whole.info.name, whole.info.description)

    async def find_test_set(self, caller: Caller, call: calls.FindTestSet) -> calls.Listing:
        """A stranger's link does not count, or anybody could choose what others are scored on."""
        given = self._catalog.get(DatasetEntry, call.dataset).info
        whole = self._catalog.get(DatasetEntry, given.whole or given.identifier).info
        linked = [
            each.info
            for each in self._catalog.all(DatasetEntry)
            if each.info.tests == whole.identifier and each.info.owner in (whole.owner, caller.user)
        ]
        return calls.Listing(datasets=linked[-1:])

    def _undivided(self, dataset: str | None) -> str | None:
        return dataset and (self._catalog.get(DatasetEntry, dataset).info.whole or dataset)

    def _file(self, data: DataEntry) -> Path:
        return self._folders.item(data.info.identifier) / data.blob.sha256

    def _tensor(self, caller: Caller, name: calls.TensorName) -> tuple[DataEntry, tables.Place]:
        """A dataset's columns are there for all to build on, like the dataset itself."""
        data = self._catalog.get(DataEntry, name.item)
        if isinstance(data, TensorEntry):
            caller.must_own(data.info, "use the tensor")
        # Whether a column fits a type, or passes for labels, tells something about its values.
        for origin in (each for each in data.origins if self._budgets.is_limited([each])):
            caller.must_own(self._catalog.get(DataEntry, origin).info, "use the columns of")
        columns = data.info.profile.columns if isinstance(data, DatasetEntry) else [calls.TENSOR]
        if name.column not in columns:
            raise NotFound(f"{label(data.info)} has no column {name.column!r}")
        return data, (self._file(data), name.column)

    async def _add(
        self,
        caller: Caller,
        make: Callable[[BlobFolder, Basics], Item],
        name: str = "",
        description: str = "",
        limit: calls.Limit | None = None,
    ) -> Info:
        identifier, catalog = str(uuid.uuid4()), self._catalog
        basics = Info(
            identifier=identifier,
            owner=caller.user,
            created=time.time(),
            name=name,
            description=description,
        )
        async with self._folders.unless_listed(identifier, catalog):
            blobs = BlobFolder(self._folders.item(identifier))
            item = await in_thread(make, blobs, basics.model_dump())
            await in_thread(make_durable, blobs)
            async with catalog.changing:
                if isinstance(item, DataEntry) and not all(p in catalog for p in item.parents):
                    raise InvalidInput("what it was being made from has just been deleted")
                put: list[Entry] = [item]
                if isinstance(item, DatasetEntry):
                    put = await self._limited(caller, item, limit or calls.Limit())
                return await catalog.record(caller, put[0].info, put=put)

    async def _limited(self, caller: Caller, new: DatasetEntry, limit: calls.Limit) -> list[Entry]:
        """The dataset, then what it changes. A limit is the uploads', so nothing escapes it."""
        before = {each.info.identifier: each for each in (new, *self._catalog.all(DataEntry))}
        asked, limits = terms_of(limit), {}
        for origin in new.origins:
            upload = before[origin]
            if any(getattr(upload, key) != value for key, value in asked.items()):
                caller.must_own(upload.info, "set a privacy limit on")
                if upload.privacy_limit or self._budgets.is_in_use(upload):
                    raise NotAllowed(
                        f"{label(upload.info)} already has a privacy limit, or has been used; "
                        "a limit is set once, before any run"
                    )
                limits[origin] = limit
        after = with_limits(before.values(), limits)
        for origin in (each for each in limits if after[each].privacy_limit):
            await in_thread(write_limit, self._folders.ledger_entries(origin), after[origin])
        own = after.pop(new.info.identifier)
        return [own, *(each for name, each in after.items() if each != before[name])]  # type: ignore[list-item]


def _lineage(basics: Basics, parents: list[DataEntry]) -> dict[str, Any]:
    origins = {origin for parent in parents for origin in parent.origins}
    return {
        "parents": sorted({parent.info.identifier for parent in parents}),
        "origins": sorted(origins) or [basics["identifier"]],
    }


def _tensor(blob: Blob, blobs: BlobFolder, basics: Basics, parents: list[DataEntry]) -> TensorEntry:
    spec = tables.tensor_spec(blobs.path(blob))
    info = TensorInfo(**basics, dtype=dtype_name(spec.dtype), shape=list(spec.shape))
    return TensorEntry(info=info, blob=blob, **_lineage(basics, parents))


def _dataset(
    blob: Blob, blobs: BlobFolder, basics: Basics, parents: list[DataEntry]
) -> DatasetEntry:
    info = DatasetInfo(**basics, profile=tables.profile_of(blobs.path(blob)))
    return DatasetEntry(info=info, blob=blob, shards=[blob], **_lineage(basics, parents))
