"""A folder of blobs, each in a file named by its hash."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from fedq_common.blob_files import link_or_copy, remove, write_pieces
from fedq_common.files import blob_of, sync
from fedq_common.tensors import Tensors, load_tensors, save_tensors
from fedq_protos.names import Blob

# A file system turns syncs that wait together into one flush of its journal.
_SYNCS_AT_ONCE = 32


class BlobFolder:
    """A file has its name only once it is whole, and survives a power cut only after `sync`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self._unsynced: set[str] = set()

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def load(self, blob: Blob | None) -> Tensors:
        return load_tensors(self.path(blob)) if blob else {}

    def save(self, tensors: Tensors) -> Blob:
        return self.add(lambda draft: save_tensors(tensors, draft))

    def link(self, blob: Blob, source: Path) -> None:
        """Share a durable file that holds the blob. Its space is freed with its last name."""
        with suppress(FileExistsError):
            self.path(blob).hardlink_to(source)

    def add(self, write: Callable[[Path], object]) -> Blob:
        with self._draft() as draft:
            write(draft)
            return self._keep(draft, blob_of(draft))

    def add_pieces(self, pieces: Iterable[memoryview]) -> Blob:
        with self._draft() as draft:
            return self._keep(draft, write_pieces(pieces, draft))

    def adopt(self, blob: Blob, source: Path) -> None:
        """Take in a file that is known to hold the blob, and leave it where it is too."""
        with self._draft() as draft:
            link_or_copy(source, draft)
            self._keep(draft, blob)

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        draft = self.folder / f"draft-{secrets.token_hex(8)}"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def _keep(self, draft: Path, blob: Blob) -> Blob:
        if self.path(blob).exists() and blob.sha256 not in self._unsynced:
            sync(draft)  # The last commit may name the file that this one replaces.
        else:
            self._unsynced.add(blob.sha256)
        draft.replace(self.path(blob))
        return blob

    def sync(self) -> None:
        """Call before committing anything that names a new blob."""
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            list(threads.map(sync, [self.folder, *(self.folder / n for n in self._unsynced)]))
        self._unsynced.clear()

    def keep_only(self, blobs: Set[Blob]) -> None:
        for name in set(os.listdir(self.folder)) - {blob.sha256 for blob in blobs}:  # noqa: PTH208
            remove(self.folder / name)
            self._unsynced.discard(name)
