"""The blobs that a worker keeps on disk, so that it need not fetch them again."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path

from fedq_common.concurrency import in_thread
from fedq_common.files import blob_of
from fedq_protos.reports import Trained
from fedq_protos.tasks import Blob, Patch, Task, Train
from fedq_worker.orders import Setup

Role = tuple[str, ...]
Fetcher = Callable[[Blob, Path], Awaitable[None]]


def _roles(task: Task) -> dict[Role, Blob]:
    """The blobs that a task reads, by what they are for. A new one outdates the one before."""
    changing: dict[Role, Blob | None] = {
        (task.run, "weights"): task.weights,
        (task.run, "shared"): task.work.shared if isinstance(task.work, Train) else None,
        **{(task.run, "state", client): blob for client, blob in task.work.states().items()},
    }
    lasting = [task.recipe.frozen, task.recipe.personal, *task.work.shards()]
    roles = changing | {(blob.sha256,): blob for blob in lasting if blob}
    return {role: blob for role, blob in roles.items() if blob}


class Downloads:
    """Holds the current task's blobs, and the most recently used others that fit the limit."""

    def __init__(self, setup: Setup, rebuild: Callable[[Patch], Awaitable[bool]]) -> None:
        setup.blobs.mkdir()
        self._setup, self._rebuild = setup, rebuild
        self._held: OrderedDict[Role, Blob] = OrderedDict()
        self._on_disk: set[Blob] = set()

    async def gather(self, task: Task, fetch: Fetcher) -> None:
        """Bring every blob that the task reads into the folder, under its hash."""
        patch = task.patch
        if patch and patch.base in self._on_disk and task.weights not in self._on_disk:
            await self._download(patch.blob, fetch)
            rebuilt = self._setup.incoming
            if await self._rebuild(patch) and await in_thread(blob_of, rebuilt) == task.weights:
                self._take(rebuilt, task.weights)
        needed = _roles(task)
        await self._hold(needed)
        for blob in needed.values():
            await self._download(blob, fetch)

    async def keep_states(self, task: Task, trained: Trained) -> None:
        """If the result counts, the client's next task names the state that was just uploaded."""
        states = {each.client: each.state for each in trained.clients if each.state}
        for upload in states.values():
            self._take(self._setup.outbox / upload.id, upload.blob)
        newer = {(task.run, "state", client): upload.blob for client, upload in states.items()}
        await self._hold(_roles(task) | newer)

    async def _download(self, blob: Blob, fetch: Fetcher) -> None:
        if blob not in self._on_disk:
            await fetch(blob, self._setup.incoming)
            self._take(self._setup.incoming, blob)

    def _take(self, file: Path, blob: Blob) -> None:
        file.replace(self._setup.blobs / blob.sha256)
        self._on_disk.add(blob)

    async def _hold(self, roles: dict[Role, Blob]) -> None:
        for role, blob in roles.items():
            self._held[role] = blob
            self._held.move_to_end(role)
        size = sum(blob.size for blob in self._held.values())
        while size > self._setup.cache_bytes and len(self._held) > len(roles):
            size -= self._held.popitem(last=False)[1].size
        for blob in self._on_disk - set(self._held.values()):
            self._on_disk.remove(blob)
            await in_thread((self._setup.blobs / blob.sha256).unlink, missing_ok=True)
