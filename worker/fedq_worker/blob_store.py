"""One task's way around the broker. After any failure it is shut, and the broker takes over."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from fedq_common.blob_store.interface import SMALLEST_STORED_BYTES, Shelf
from fedq_common.concurrency import in_thread
from fedq_common.files import blob_of
from fedq_protos.names import Blob

log = structlog.get_logger()


class Shortcut:
    def __init__(self, shelf: Shelf | None) -> None:
        self._shelf = shelf

    def suits(self, blob: Blob) -> bool:
        return self._shelf is not None and blob.size > SMALLEST_STORED_BYTES

    async def get(self, name: str, blob: Blob, path: Path) -> bool:
        async def get(shelf: Shelf) -> None:
            await shelf.get(name, blob.size, path)
            if await in_thread(blob_of, path) != blob:
                raise OSError(f"{name} does not match its hash")

        return await self._attempt(get)

    async def put(self, name: str, blob: Blob, path: Path) -> bool:
        return self.suits(blob) and await self._attempt(lambda shelf: shelf.put(name, path))

    async def _attempt(self, action: Callable[[Shelf], Awaitable[None]]) -> bool:
        if (shelf := self._shelf) is None:
            return False
        try:
            if not await shelf.is_open():
                raise OSError("it is not the store that the coordinator uses")
            await action(shelf)
        except OSError as error:
            log.warning("the blob store failed; using the broker for this task", reason=str(error))
            self._shelf = None
            return False
        return True
