"""A coordinator's namespace in the blob store. Whenever the store fails, the broker takes over."""

import asyncio
import math
import secrets
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import structlog

from fedq_common.blob_store.interface import MARKER, BlobNamespace
from fedq_common.concurrency import in_thread
from fedq_coordinator.dispatch.spool import Spool
from fedq_protos.reports import Result

log = structlog.get_logger()

_SWEEP_SECONDS = 30
_REST_SECONDS = 60


class BlobStoreClient:
    """Owns the run's files in the blob store. None is an only copy, and a sweep removes strays."""

    def __init__(self, namespace: BlobNamespace) -> None:
        self._namespace = namespace
        self._failed_at = -math.inf
        self._own_names: set[str] = set()

    @property
    def is_usable(self) -> bool:
        return time.monotonic() - self._failed_at > _REST_SECONDS

    @contextmanager
    def _resting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.warning("the blob store failed; using the broker for now", reason=str(error))
            self._failed_at = time.monotonic()

    async def open(self) -> None:
        """For each new link. What was put for the one before is left to the sweep."""
        self._own_names.clear()
        with self._resting_on_failure():
            await self._namespace.open()

    async def put(self, file: Path) -> str | None:
        """The file's name in the store, if it got there."""
        # A new name each time, so that an earlier copy can be deleted at leisure.
        self._own_names.add(name := secrets.token_hex(16))
        with self._resting_on_failure():
            await self._namespace.put(name, file)
            return name
        self._own_names.discard(name)
        return None

    async def delete(self, name: str) -> None:
        self._own_names.discard(name)
        with self._resting_on_failure():
            await self._namespace.delete(name)

    async def collect(self, result: Result, spool: Spool) -> bool:
        """Move the result's stored uploads to the spool, and say whether it is whole there."""
        shelved = [upload for upload in result.uploads() if upload.id in result.shelved]
        is_whole = await in_thread(spool.is_whole, result)  # As it may be after a restart.
        with self._resting_on_failure():
            if not is_whole:
                for upload in shelved:
                    name, path = result.upload_name(upload.id), spool.path(result, upload.id)
                    await self._namespace.get(name, upload.blob.size, path)
                if not (is_whole := await in_thread(spool.is_whole, result)):
                    raise OSError(f"the uploads of {result.task} do not match their hashes")
            for upload in shelved:
                await self._namespace.delete(result.upload_name(upload.id))
        return is_whole

    async def keep_tidy(self, open_tasks: Container[str]) -> NoReturn:
        """Remove what crashes and late workers have left."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with self._resting_on_failure():
                await self._namespace.open()
                for name in await self._namespace.names():
                    owner = name.partition(".")[0]
                    if owner != MARKER and owner not in self._own_names and owner not in open_tasks:
                        await self._namespace.delete(name)

    async def close(self) -> None:
        try:
            await self._namespace.close()
        except OSError as error:
            log.warning("files were left in the blob store", reason=str(error))
