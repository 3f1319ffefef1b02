"""Model-sized files, hashed while they are written and freed while other work goes on."""

import hashlib
import os
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from fedq_common.files import write_at
from fedq_protos.names import Blob

_UNHASHED_PIECES = 16
_SMALL_BYTES = 2**20  # Hashed in less time than a thread takes to start and stop.
_LARGE_BYTES = 2**24

_closing = ThreadPoolExecutor(1, "freeing")
_hashers = ThreadPoolExecutor(4, "hashing")


@contextmanager
def _hashing(update: Callable[[bytes], None], data: bytes) -> Iterator[None]:
    """On another core, if it is worth that."""
    if len(data) > _SMALL_BYTES:
        hashed = _hashers.submit(update, data)
        yield
        hashed.result()
    else:
        yield
        update(data)


class Coverage:
    """How far from its start a file is known to have no gap."""

    def __init__(self, end: int = 0) -> None:
        self.end = end
        self._beyond: dict[int, int] = {}

    def add(self, position: int, length: int) -> None:
        self._beyond[position] = max(position + length, self._beyond.get(position, 0))
        while position <= self.end and self._beyond and (first := min(self._beyond)) <= self.end:
            self.end = max(self.end, self._beyond.pop(first))


class Assembly:
    """A file that arrives in chunks. Those that come in order need not be read back.

    What the file already holds is taken to have no gap. If it has one, its hash will tell.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digest, self._hashed = hashlib.sha256(), 0
        self._coverage = Coverage(path.stat().st_size if path.exists() else 0)
        self._writing = threading.Lock()

    @property
    def arrived(self) -> int:
        return self._coverage.end

    def write(self, position: int, data: bytes) -> None:
        with self._writing:
            if position < self._hashed:
                self._digest, self._hashed = hashlib.sha256(), 0
            # A copy, which counts only if the write succeeds.
            digest, is_next = self._digest.copy(), position == self._hashed
            with _hashing(digest.update, data if is_next else b""):
                write_at(self.path, position, data)
            self._coverage.add(position, len(data))
            if is_next:
                self._digest, self._hashed = digest, position + len(data)

    def blob(self) -> Blob:
        if self.path.stat().st_size == self._hashed:
            return Blob(sha256=self._digest.hexdigest(), size=self._hashed)
        with self.path.open("rb") as file:
            file.seek(self._hashed)
            digest = hashlib.file_digest(file, self._digest.copy)
            return Blob(sha256=digest.hexdigest(), size=file.seek(0, os.SEEK_END))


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
            if file.tell() + len(piece) <= _SMALL_BYTES:
                digest.update(piece)
            else:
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
