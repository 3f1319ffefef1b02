"""Model-sized files, hashed while they are written and freed while other work goes on."""

import hashlib
import os
import shutil
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fedq_common.files import write_at
from fedq_protos.names import Blob

_UNHASHED_PIECES = 16
_LARGE_BYTES = 2**24

_closing = ThreadPoolExecutor(1, "freeing")


class Assembly:
    """A file that arrives in chunks. Those that come in order need not be read back."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digest, self._hashed = hashlib.sha256(), 0

    def write(self, position: int, data: bytes) -> None:
        write_at(self.path, position, data)
        if position < self._hashed:
            self._digest, self._hashed = hashlib.sha256(), 0
        if position == self._hashed:
            self._digest.update(data)
            self._hashed += len(data)

    def blob(self) -> Blob:
        with self.path.open("rb") as file:
            file.seek(self._hashed)
            digest = hashlib.file_digest(file, self._digest.copy)
            return Blob(sha256=digest.hexdigest(), size=file.seek(0, os.SEEK_END))


def write_whole(data: bytes, path: Path) -> Blob:
    return Blob(size=path.write_bytes(data), sha256=hashlib.sha256(data).hexdigest())


def write_pieces(pieces: Iterable[memoryview], path: Path) -> Blob:
    """Making the pieces, hashing them and flushing them to disk all go on at once."""
    digest, unflushed = hashlib.sha256(), 0
    hashes, flushes = deque[Future[None]](), list[Future[None]]()
    with (
        path.open("wb") as file,
        ThreadPoolExecutor(1, "hashing") as hashing,
        ThreadPoolExecutor(1, "flushing") as flushing,
    ):
        for piece in pieces:
            hashes.append(hashing.submit(digest.update, piece))
            if (unflushed := unflushed + file.write(piece)) > _LARGE_BYTES:
                flushes.append(flushing.submit(os.fsync, file.fileno()))
                unflushed = 0
            if len(hashes) > _UNHASHED_PIECES:
                hashes.popleft().result()
        for pending in (*hashes, *flushes):
            pending.result()
        return Blob(sha256=digest.hexdigest(), size=file.tell())


def link_or_copy(source: Path, target: Path) -> None:
    """A second name costs nothing, but needs one file system and often one owner."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def empty(folder: Path) -> None:
    for path in folder.glob("*"):
        remove(path)


def remove(path: Path) -> None:
    """The name goes at once. Freeing a large file's space takes a while, and nobody waits."""
    with suppress(FileNotFoundError):
        if path.stat().st_size < _LARGE_BYTES:
            return path.unlink()
        descriptor = os.open(path, os.O_RDONLY)
        try:
            path.unlink()
        finally:
            _closing.submit(os.close, descriptor)
    return None
