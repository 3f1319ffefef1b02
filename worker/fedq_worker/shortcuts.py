"""The ways to a task's blobs that need no download."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from fedq_common.blob_files import link_or_copy, remove
from fedq_common.concurrency import in_thread_if_large
from fedq_common.files import blob_of
from fedq_protos.names import Blob
from fedq_protos.tasks import Enclosure, Request, Task


class Shortcuts:
    def __init__(
        self, task: Request, enclosure: Enclosure, find_shard: Callable[[Blob], Path] | None
    ) -> None:
        self._task, self._enclosed, self._find_shard = task, enclosure.enclosed, find_shard

    @cached_property
    def _shards(self) -> set[Blob]:
        return set(self._task.data_blobs() if isinstance(self._task, Task) else ())

    async def bring(self, blob: Blob, path: Path) -> bool:
        """Whether the file now holds the blob."""
        content = self._enclosed.get(blob.sha256)
        if content is not None and hashlib.sha256(content).hexdigest() == blob.sha256:
            path.write_bytes(content)
            return True
        if self._find_shard and blob in self._shards:
            return await in_thread_if_large(blob.size, _link, self._find_shard(blob), path, blob)
        return False


def _link(source: Path, path: Path, blob: Blob) -> bool:
    with suppress(OSError):
        link_or_copy(source, path)
        if blob_of(path) == blob:
            return True
    remove(path)  # Or a download would write into the coordinator's file.
    return False
