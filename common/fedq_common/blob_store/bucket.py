"""A namespace in an object store, such as S3."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from fedq_common.blob_store.interface import MARKER, require_size
from fedq_common.object_store import get_file, open_url, put_file, size_of


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from error


def connect(url: str) -> ObjectStore:
    """It gives up soon, since the broker can carry whatever the store does not."""
    with _reaching():
        return open_url(url, {}, request_seconds=120, retries=2)


class BucketNamespace:
    def __init__(self, store: ObjectStore, inbox: str) -> None:
        self._store, self._prefix = store, f"{inbox}/"

    async def open(self) -> None:
        with _reaching():
            await obstore.put_async(self._store, self._prefix + MARKER, b"")

    async def is_open(self) -> bool:
        with _reaching(), suppress(FileNotFoundError):
            await obstore.head_async(self._store, self._prefix + MARKER)
            return True
        return False

    async def put(self, name: str, file: Path) -> None:
        with _reaching():
            await put_file(self._store, self._prefix + name, file)

    async def get(self, name: str, size: int, file: Path) -> None:
        with _reaching():
            require_size(name, await size_of(self._store, self._prefix + name), size)
            await get_file(self._store, self._prefix + name, size, file)

    async def names(self) -> list[str]:
        with _reaching():
            listed = await obstore.list(self._store, self._prefix).collect_async()
        return [each["path"].removeprefix(self._prefix) for each in listed]

    async def delete(self, name: str) -> None:
        with _reaching(), suppress(FileNotFoundError):
            await obstore.delete_async(self._store, self._prefix + name)

    async def close(self) -> None:
        for name in await self.names():
            await self.delete(name)
