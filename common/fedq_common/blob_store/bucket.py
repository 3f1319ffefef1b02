"""A namespace in an object store, such as S3."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from fedq_common.blob_files import remove
from fedq_common.blob_store.interface import MARKER, require_size
from fedq_common.concurrency import in_thread, task_group
from fedq_common.files import write_at

# In ranges, since one request is slow and has a time limit for its whole body.
_RANGE_BYTES = 8 * 2**20
_RANGES_AT_ONCE = 8


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise OSError(str(error).partition("\n")[0]) from error


def connect(url: str) -> ObjectStore:
    """It gives up soon, since the broker can carry whatever the store does not."""
    with _reaching():
        return from_url(
            url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
        )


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
            await obstore.put_async(self._store, self._prefix + name, file)

    async def get(self, name: str, size: int, file: Path) -> None:
        key, starts = self._prefix + name, iter(range(0, size, _RANGE_BYTES))

        async def keep_getting() -> None:
            for start in starts:
                end = min(start + _RANGE_BYTES, size)
                data = await obstore.get_range_async(self._store, key, start=start, end=end)
                await in_thread(write_at, file, start, memoryview(data))

        with _reaching():
            require_size(name, (await obstore.head_async(self._store, key))["size"], size)
            await in_thread(remove, file)
            async with task_group() as group:
                for _ in range(_RANGES_AT_ONCE):
                    group.create_task(keep_getting())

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
