"""Where the service keeps things. Each has a folder of its own, and equal blobs are hard links,
so removing a folder frees exactly the space that nothing else needs.
"""

import hashlib
import shutil
from collections.abc import AsyncIterator, Container
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from fedq_common.concurrency import in_thread
from fedq_common.errors import FedqError
from fedq_common.files import sync
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.store import StoredRun, open_store


class Folders:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._library, self._runs = root / "library", root / "runs"
        self.transfers, self.one_off = root / "transfers", root / "errands"
        for folder in (self._library, self._runs, self.transfers, self.one_off):
            folder.mkdir(exist_ok=True)

    def item(self, identifier: str) -> Path:
        """The blobs of a tensor, dataset or model."""
        return self._library / identifier

    def ledger_entries(self, upload: str) -> Path:
        return self.item(upload) / "privacy" / "ledger"

    def run(self, identifier: str) -> Path:
        """Laid out like the --out of `fedq run`."""
        return self._runs / identifier

    def open_run(self, run: str, files: ExitStack) -> StoredRun:
        stored = files.enter_context(open_store(self.run(run) / "state")).find_run()
        if stored is None:
            raise FedqError(f"the state of run {run} is missing; restore it from a backup")
        return stored

    def run_blobs(self, identifier: str) -> Path:
        return self.run(identifier) / "state" / "blobs"

    def transfer(self, user: str, name: str) -> Path:
        return self.transfers / f"{hashlib.sha256(user.encode()).hexdigest()[:32]}-{name}"

    def remove(self, identifier: str) -> None:
        for folder in (self.item(identifier), self.run(identifier)):
            shutil.rmtree(folder, ignore_errors=True)

    def keep_only(self, listed: Container[str]) -> None:
        """Finish what a crash interrupted."""
        for folder in (*self._library.iterdir(), *self._runs.iterdir(), *self.one_off.iterdir()):
            if folder.name not in listed:
                shutil.rmtree(folder)

    @asynccontextmanager
    async def unless_listed(self, identifier: str, listed: Container[str]) -> AsyncIterator[None]:
        """Remove the thing's folder again, if the block ends without having listed it."""
        try:
            yield
        finally:
            if identifier not in listed:
                await in_thread(self.remove, identifier)


def make_durable(blobs: BlobFolder, levels: int = 1) -> None:
    """All that is in a new folder, and its name in this many of the folders above."""
    blobs.sync()
    for folder in blobs.folder.parents[:levels]:
        sync(folder)
