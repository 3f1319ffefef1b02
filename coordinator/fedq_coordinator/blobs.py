"""A folder of blobs, each in a file named by its hash."""

import secrets
import shutil
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

from fedq_common.files import blob_of, sync
from fedq_common.tensors import Tensors, load_tensors, save_tensors
from fedq_protos.names import Blob


class BlobFolder:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def load(self, blob: Blob | None) -> Tensors:
        return load_tensors(self.path(blob)) if blob else {}

    def save(self, tensors: Tensors) -> Blob:
        return self.add(lambda draft: save_tensors(tensors, draft))

    def copy_in(self, source: Path) -> Blob:
        return self.add(lambda draft: shutil.copyfile(source, draft))

    def link(self, blob: Blob, source: Path) -> None:
        """Share a file that already holds the blob. Its space is freed with its last name."""
        with suppress(FileExistsError):
            self.path(blob).hardlink_to(source)

    def add(self, write: Callable[[Path], object]) -> Blob:
        draft = self.folder / f"draft-{secrets.token_hex(8)}"
        try:
            write(draft)
            sync(draft)
            blob = blob_of(draft)
            draft.replace(self.path(blob))
        finally:
            draft.unlink(missing_ok=True)
        return blob

    def sync(self) -> None:
        """Call before committing anything that names a new blob."""
        sync(self.folder)

    def keep_only(self, blobs: Set[Blob]) -> None:
        wanted = {blob.sha256 for blob in blobs}
        for path in self.folder.iterdir():
            if path.name not in wanted:
                path.unlink()
