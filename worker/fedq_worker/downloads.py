"""The blobs that a worker keeps on disk, so that it need not fetch them again."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path

from fedq_common.concurrency import in_thread
from fedq_protos.tasks import Blob, Task, Train

Role = tuple[str, ...]


def _roles(task: Task) -> dict[Role, Blob]:
    """The task's blobs by what they are for. A new one in a role outdates the one before."""
    roles: dict[Role, Blob] = {(task.run, "weights"): task.weights}
    if isinstance(task.work, Train):
        roles |= {(task.run, "state", c.client): c.state for c in task.work.clients if c.state}
    changing = set(roles.values())
    return roles | {(blob.sha256,): blob for blob in task.blobs() if blob not in changing}


class Downloads:
    """Holds the current task's blobs, and the most recently used others that fit the limit."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        folder.mkdir()
        self._folder = folder
        self._limit = limit_bytes
        self._held: OrderedDict[Role, Blob] = OrderedDict()
        self._on_disk: set[Blob] = set()

    async def gather(self, task: Task, fetch: Callable[[Blob, Path], Awaitable[None]]) -> None:
        """Bring every blob of the task into the folder, under its hash."""
        needed = _roles(task)
        for role, blob in needed.items():
            self._held[role] = blob
            self._held.move_to_end(role)
        await self._evict(keep_last=len(needed))
        for blob in needed.values():
            if blob not in self._on_disk:
                partial = self._folder / "partial"
                await fetch(blob, partial)
                partial.rename(self._folder / blob.sha256)
                self._on_disk.add(blob)

    async def _evict(self, keep_last: int) -> None:
        size = sum(blob.size for blob in self._held.values())
        while size > self._limit and len(self._held) > keep_last:
            size -= self._held.popitem(last=False)[1].size
        for blob in self._on_disk - set(self._held.values()):
            self._on_disk.remove(blob)
            await in_thread((self._folder / blob.sha256).unlink, missing_ok=True)
