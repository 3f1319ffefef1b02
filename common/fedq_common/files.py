"""Files that are whole or absent, and folders that do not outlive their owner for long."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from fedq_protos.names import Blob


def blob_of(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def read_at(path: Path, position: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(position)
        return file.read(size)


def write_at(path: Path, position: int, data: bytes | memoryview) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(position)
        file.write(data)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, drafts: Path | None = None) -> Iterator[Path]:
    """Yield a draft to write, in `drafts` or beside `path`, that then takes the place of `path`."""
    draft = (drafts or path.parent) / f".{path.name}.draft"
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder(prefix: str) -> Iterator[Path]:
    """A temporary folder. If its owner is killed, the next caller with this prefix removes it."""
    for lock_file in Path(tempfile.gettempdir()).glob(f"{prefix}*/owner.lock"):
        # A held lock raises Timeout, an OSError, as does another user's folder.
        with suppress(OSError), FileLock(lock_file, timeout=0):
            shutil.rmtree(lock_file.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, "new.lock")),
    ):
        # Renamed once held, so that no other caller can find it free.
        Path(name, "new.lock").rename(Path(name, "owner.lock"))
        yield Path(name)
