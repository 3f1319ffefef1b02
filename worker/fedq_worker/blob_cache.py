"""The blobs that a worker keeps on disk, so that it need not fetch them again."""

from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from fedq_common.blob_files import remove
from fedq_common.concurrency import for_each, in_thread, in_thread_if_large
from fedq_common.files import blob_of
from fedq_protos.names import Blob
from fedq_protos.reports import ReceiptOutcome, TrainOutcome
from fedq_protos.tasks import Patch, Request, Task
from fedq_worker.trainer_protocol import Setup

Role = tuple[str, ...]
Fetcher = Callable[[Blob, Path], Awaitable[None]]

# A group has a shard for each client, and each fetch is a round trip. Large blobs come in turn:
# sharing a slow link, each of them could seem to have stalled.
_SMALL_BYTES = 2**16
_FETCHES_AT_ONCE = 16


def _roles(task: Request) -> dict[Role, Blob]:
    """The blobs that a task reads, by what they are for. A new one outdates the one before."""
    if not isinstance(task, Task):
        return dict(zip([(task.run, "weights")], task.blobs(), strict=False))
    changing: dict[Role, Blob | None] = {
        (task.run, "weights"): task.weights,
        **{(task.run, role): blob for role, blob in task.work.blobs().items()},
        **{(task.run, "state", client): blob for client, blob in task.work.states().items()},
    }
    lasting = [*task.blueprint.blobs(), *task.data_blobs()]
    roles = changing | {(blob.sha256,): blob for blob in lasting}
    return {role: blob for role, blob in roles.items() if blob}


class BlobCache:
    """Holds the current task's blobs, and the most recently used others that fit the limit."""

    def __init__(self, setup: Setup, rebuild: Callable[[Patch], Awaitable[bool]]) -> None:
        setup.blobs.mkdir()
        self._setup, self._rebuild = setup, rebuild
        self._held: OrderedDict[Role, Blob] = OrderedDict()
        self._roles_of = Counter[Blob]()
        self._bytes_held = 0
        # The next task goes on with those of these downloads that it needs too.
        self._unfinished: set[Blob] = set()

    async def gather(self, task: Request, fetch: Fetcher) -> None:
        """Bring every blob that the task reads into the folder, under its hash."""
        for unwanted in self._unfinished.difference(task.blobs() if self._unfinished else ()):
            self._abandon(unwanted)
        if (
            isinstance(task, Task)
            and (patch := task.patch)
            and self._has(patch.base)
            and not self._has(task.weights)
        ):
            await self._hold({(task.run, "patch"): patch.blob}, evict=False)
            await self._download(patch.blob, fetch)
            rebuilt = self._setup.incoming
            if await self._rebuild(patch) and await in_thread(blob_of, rebuilt) == task.weights:
                self._take(rebuilt, task.weights)
        needed = _roles(task)
        await self._hold(needed)
        missing = [blob for blob in dict.fromkeys(needed.values()) if not self._has(blob)]
        small = [blob for blob in missing if blob.size <= _SMALL_BYTES]
        await for_each(small, partial(self._download, fetch=fetch), at_once=_FETCHES_AT_ONCE)
        for blob in (blob for blob in missing if blob.size > _SMALL_BYTES):
            await self._download(blob, fetch)

    async def keep_states(self, task: Task, trained: TrainOutcome | ReceiptOutcome) -> None:
        """If the result counts, the client's next task names the state that was just uploaded."""
        states = {each.client: each.state for each in trained.clients if each.state}
        if not states:
            return
        for upload in states.values():
            self._take(self._setup.outbox / upload.id, upload.blob)
        newer = {(task.run, "state", client): upload.blob for client, upload in states.items()}
        await self._hold(_roles(task) | newer)

    async def _download(self, blob: Blob, fetch: Fetcher) -> None:
        if self._has(blob):
            return
        self._unfinished.add(blob)
        try:
            await fetch(blob, self._draft(blob))
            self._take(self._draft(blob), blob)
        except OSError:  # It may be what fills the disk.
            self._abandon(blob)
            raise
        self._unfinished.remove(blob)

    def _draft(self, blob: Blob) -> Path:
        return self._setup.incoming.with_suffix(f".{blob.sha256}")

    def _abandon(self, blob: Blob) -> None:
        self._unfinished.remove(blob)
        remove(self._draft(blob))

    def _has(self, blob: Blob) -> bool:
        return self._setup.path(blob).exists()  # Temporary folders get cleaned.

    def _take(self, file: Path, blob: Blob) -> None:
        file.replace(self._setup.path(blob))

    async def _hold(self, roles: dict[Role, Blob], *, evict: bool = True) -> None:
        evicted = [self._evict(role) for role in roles if role in self._held]
        self._held.update(roles)
        self._roles_of.update(roles.values())
        self._bytes_held += sum(blob.size for blob in roles.values())
        while evict and self._bytes_held > self._setup.cache_bytes and len(self._held) > len(roles):
            evicted.append(self._evict(next(iter(self._held))))
        if unused := {blob for blob in evicted if not self._roles_of[blob]}:
            for blob in unused:
                del self._roles_of[blob]
            await in_thread_if_large(sum(blob.size for blob in unused), self._delete, unused)

    def _delete(self, blobs: set[Blob]) -> None:
        for blob in blobs:
            remove(self._setup.path(blob))

    def _evict(self, role: Role) -> Blob:
        blob = self._held.pop(role)
        self._roles_of[blob] -= 1
        self._bytes_held -= blob.size
        return blob
