"""Deleting the blobs of a run that neither its last commit nor an open task names."""

import asyncio
from collections.abc import Callable

from fedq_common.blob_files import remove
from fedq_common.concurrency import in_thread
from fedq_coordinator.state.store import StoredRun
from fedq_protos.names import Blob


class BlobCollector:
    def __init__(
        self, run: StoredRun, open_blobs: Callable[[], set[Blob]], at_rest: asyncio.Lock
    ) -> None:
        self._run, self._open_blobs, self._at_rest = run, open_blobs, at_rest
        self._kept: set[Blob] = set()

    async def sweep(self) -> None:
        """Lists the folder, and so also finds what a crash has left there."""
        async with self._at_rest:
            self._kept = self._run.blobs_in_use() | self._open_blobs()
            await in_thread(self._run.blobs.keep_only, self._kept)

    async def free_outdated(self) -> None:
        """Those that the last commit has outdated, and those of tasks that have closed."""
        async with self._at_rest:
            before, self._kept = self._kept, self._run.blobs_in_use() | self._open_blobs()
            await in_thread(self._delete, before - self._kept)

    def _delete(self, blobs: set[Blob]) -> None:
        for blob in blobs:
            remove(self._run.blobs.path(blob))
