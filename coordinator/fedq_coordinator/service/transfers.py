"""Blobs on their way in and out, in folders that each belong to one user.

A blob gets into one only from that user's own bytes or through `exports.py`, never by its hash
alone.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, NotFound
from fedq_common.files import blob_of, read_at, sync
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.service.catalog import Catalog, DataEntry, ModelEntry, RunEntry
from fedq_coordinator.service.folders import Folders
from fedq_coordinator.state.blobs import BlobFolder
from fedq_protos.names import Blob
from fedq_protos.service import Done, EndTransfer, Files, Get, Offer, Piece, Put, Transfer

ABANDONED_SECONDS = 3600


class Transfers:
    """Owns the folders of files in transit. One that its caller has abandoned is removed."""

    def __init__(self, catalog: Catalog, folders: Folders) -> None:
        self._catalog, self._folders = catalog, folders
        self._in_use: list[Path] = []

    def folder(self, caller: Caller, call: Transfer) -> Path:
        return self._folders.transfer(caller.user, call.transfer)

    @contextmanager
    def keeping(self, caller: Caller, call: Transfer) -> Iterator[None]:
        """For a call that may wait for longer than an untouched folder lasts."""
        self._in_use.append(folder := self.folder(caller, call))
        try:
            yield
        finally:
            self._in_use.remove(folder)
            with suppress(FileNotFoundError):
                os.utime(folder)

    async def offer(self, caller: Caller, call: Offer) -> Files:
        return await in_thread(self._offer, self.folder(caller, call), caller.user, call.blobs)

    def _offer(self, folder: Path, user: str, blobs: list[Blob]) -> Files:
        here, lacking = BlobFolder(folder), {blob.sha256: blob for blob in blobs}
        for path in self._uploads_of(user):
            with suppress(FileNotFoundError):
                if (blob := lacking.get(path.name)) and blob.size == path.stat().st_size:
                    here.link(blob, path)
                    del lacking[path.name]
        needed, free = sum(blob.size for blob in lacking.values()), shutil.disk_usage(folder).free
        if needed > free:
            raise InvalidInput(f"the upload has {needed} bytes, and the service's disk {free} free")
        for blob in lacking.values():
            _partial(folder, blob).touch()
        return Files(blobs=lacking)

    def _uploads_of(self, user: str) -> Iterator[Path]:
        catalog, folders = self._catalog, self._folders
        # What is linked here can be fetched.
        uploads = [d.info for d in catalog.all(DataEntry) if not (d.parents or d.privacy_limit)]
        models = [model.info for model in catalog.all(ModelEntry)]
        # A run on a model may hold the shards of somebody else's dataset.
        jobs = [run.info for run in catalog.all(RunEntry) if not run.info.model]
        places = [folders.item(i.identifier) for i in (*uploads, *models) if i.owner == user]
        places += [folders.run_blobs(info.identifier) for info in jobs if info.owner == user]
        for place in places:
            with suppress(FileNotFoundError):
                yield from place.iterdir()

    async def put(self, caller: Caller, call: Put) -> Done:
        path = _partial(self.folder(caller, call), call.blob)
        if call.position + len(call.data) > call.blob.size:
            raise InvalidInput(f"a chunk lies outside the blob of {call.blob.size} bytes")

        def write() -> None:
            with path.open("r+b") as file:
                file.seek(call.position)
                file.write(call.data)
            os.utime(path.parent)

        try:
            await in_thread(write)
        except FileNotFoundError:
            raise NotFound("the upload has ended or expired; start it again") from None
        return Done()

    async def get(self, caller: Caller, call: Get) -> Piece:
        folder = self.folder(caller, call)

        def read() -> bytes:
            os.utime(folder)
            return read_at(folder / call.blob.sha256, call.position, call.length)

        try:
            return Piece(data=await in_thread(read))
        except FileNotFoundError:
            raise NotFound("the download has ended or expired; start it again") from None

    async def end(self, caller: Caller, call: EndTransfer) -> Done:
        await in_thread(shutil.rmtree, self.folder(caller, call), ignore_errors=True)
        return Done()

    def remove_abandoned(self) -> None:
        for folder in set(self._folders.transfers.iterdir()).difference(self._in_use):
            with suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)


def arrived(folder: Path, blob: Blob) -> Path:
    """The blob's file in a transfer's folder, once it is known to be whole."""
    path, partial = folder / blob.sha256, _partial(folder, blob)
    if not path.exists() and partial.exists():
        if blob_of(partial) != blob:
            raise InvalidInput("the upload arrived incomplete or damaged; send it again")
        sync(partial)
        partial.rename(path)
    if not path.exists() or path.stat().st_size != blob.size:
        raise NotFound(f"the blob {blob.sha256[:12]} is not one that you have uploaded")
    return path


def take(folder: Path, blobs: Iterable[Blob], into: BlobFolder) -> None:
    for blob in blobs:
        into.link(blob, arrived(folder, blob))


def _partial(folder: Path, blob: Blob) -> Path:
    return folder / f"{blob.sha256}.partial"
