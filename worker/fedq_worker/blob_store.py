"""One task's use of the blob store. After any failure it ends, and the broker takes over."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from fedq_common.blob_files import remove
from fedq_common.blob_store.interface import SMALLEST_STORED_BYTES, BlobNamespace, BlobStore
from fedq_common.concurrency import in_thread
from fedq_common.files import blob_of
from fedq_protos.names import Blob
from fedq_protos.reports import ClaimReply

log = structlog.get_logger()


class BlobStoreAccess:
    def __init__(self, store: BlobStore | None = None, inbox: str = "") -> None:
        self._store, self._inbox = store, inbox
        self._namespace: BlobNamespace | None = None

    def open(self, reply: ClaimReply) -> None:
        """Only the first call counts."""
        store, self._store = self._store, None
        if store and reply.has_shelf:
            self._namespace = store(self._inbox)

    def suits(self, blob: Blob) -> bool:
        return self._namespace is not None and blob.size > SMALLEST_STORED_BYTES

    async def get(self, name: str, blob: Blob, path: Path) -> bool:
        async def get(namespace: BlobNamespace) -> None:
            await namespace.get(name, blob.size, path)
            if await in_thread(blob_of, path) != blob:
                raise OSError(f"{name} does not match its hash")

        is_here = False
        try:
            is_here = await self._attempt(get)
        finally:
            if not is_here:  # It may have gaps, or be a link to the store's own file.
                remove(path)
        return is_here

    async def put(self, name: str, blob: Blob, path: Path) -> bool:
        return self.suits(blob) and await self._attempt(lambda namespace: namespace.put(name, path))

    async def _attempt(self, action: Callable[[BlobNamespace], Awaitable[None]]) -> bool:
        if (namespace := self._namespace) is None:
            return False
        try:
            if not await namespace.is_open():
                raise OSError("it is not the store that the coordinator uses")
            await action(namespace)
        except OSError as error:
            log.warning("the blob store failed; using the broker for this task", reason=str(error))
            self._namespace = None
            return False
        return True
