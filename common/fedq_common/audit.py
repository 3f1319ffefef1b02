"""A site's audit log: numbered entries, each signed and holding the hash of the one before.

An entry is written before what it describes is sent, so it means "may have left".
"""

import base64
import hashlib
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import obstore
from obstore.store import ObjectStore
from pydantic import BaseModel, Field

from fedq_common.errors import FedqError
from fedq_common.object_store import create_once, read
from fedq_common.signing import SigningKey, is_signed
from fedq_protos.names import Blob

_DOMAIN = b"fedq-audit-1"
_FOLDER = "audit"


class BrokenLog(FedqError):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"entry {number} of the audit log {problem}")


class LedgerState(BaseModel):
    name: str
    length: int
    epsilon: float
    delta: float | None


class Event(BaseModel):
    """A claim stands for its task's heartbeats, fetches and hand-back too."""

    worker: str
    kind: Literal["claim", "result"]
    task: str
    # None of a task that could not be read.
    run: str | None = None
    round: int | None = None
    work: str | None = None
    message: Blob
    uploads: dict[str, Blob] = Field(default_factory=dict)
    failure: str | None = None
    weights: str | None = None
    purpose: str | None = None
    cohort: list[str] | None = None
    ledger: LedgerState | None = None


class Entry(Event):
    n: int
    # The SHA-256 of the file before.
    previous: str | None
    time: str
    public_key: str


class Head(NamedTuple):
    n: int
    sha256: str | None

    def __str__(self) -> str:
        return f"{self.n}:{self.sha256}"


def _key(number: int) -> str:
    return f"{_FOLDER}/{number:09}"


def _after(head: Head, file: bytes) -> Head:
    return Head(head.n + 1, hashlib.sha256(file).hexdigest())


class AuditLog:
    """Workers append without a lock: the store lets only one of them create each number."""

    def __init__(self, store: ObjectStore, key: SigningKey) -> None:
        self._store, self._key = store, key
        self._head: Head | None = None
        self._appending = threading.Lock()

    def append(self, event: Event) -> None:
        """Durably."""
        with self._appending:
            head = self._head or self._find_end(0)
            while True:
                ours = self._signed(event, head)
                if (there := create_once(self._store, _key(head.n + 1), ours)) == ours:
                    self._head = _after(head, there)
                    return
                head = self._find_end(head.n + 1)

    def _signed(self, event: Event, head: Head) -> bytes:
        entry = Entry(
            **dict(event),
            n=head.n + 1,
            previous=head.sha256,
            time=datetime.now(UTC).isoformat(),
            public_key=self._key.public,
        )
        line = entry.model_dump_json(exclude_defaults=True).encode()
        return b"%s\n%s\n" % (line, base64.b64encode(self._key.sign(_DOMAIN + line)))

    def _find_end(self, known: int) -> Head:
        """By doubling and then halving, since a listing grows with the log."""
        step = 1
        while self._exists(known + step):
            known, step = known + step, 2 * step
        while step := step // 2:
            known += step * self._exists(known + step)
        return (
            _after(Head(known - 1, None), read(self._store, _key(known)))
            if known
            else Head(0, None)
        )

    def _exists(self, number: int) -> bool:
        with suppress(FileNotFoundError):
            obstore.head(self._store, _key(number))
            return True
        return False


def _files(store: ObjectStore) -> Iterator[tuple[int, bytes]]:
    names = (each["path"].rpartition("/")[2] for each in obstore.list(store, _FOLDER).collect())
    # By number, since a listing may miss an entry that was made while it ran.
    for number in range(1, 1 + max(map(int, filter(str.isdecimal, names)), default=0)):
        try:
            yield number, read(store, _key(number))
        except FileNotFoundError:
            raise BrokenLog(number, "is missing") from None


def _parsed(number: int, file: bytes) -> tuple[Entry, bytes, bytes]:
    try:
        line, signature, rest = file.split(b"\n")
        if rest or base64.b64encode(raw := base64.b64decode(signature)) != signature:
            raise ValueError
        return Entry.model_validate_json(line), line, raw
    except ValueError:
        raise BrokenLog(number, "is garbled") from None


def entries(store: ObjectStore) -> Iterator[Entry]:
    """As they are, unverified."""
    return (_parsed(*each)[0] for each in _files(store))


def verify(store: ObjectStore, keys: Collection[str], known: Head | None = None) -> Head:
    """Raises BrokenLog for the first bad entry. A cut tail shows only against a `known` head."""
    head = Head(0, None)
    for number, file in _files(store):
        entry, line, signature = _parsed(number, file)
        if entry.public_key not in keys:
            raise BrokenLog(number, f"names the key {entry.public_key:.60}, which was not given")
        if not is_signed(_DOMAIN + line, signature, entry.public_key):
            raise BrokenLog(number, "does not match its signature")
        if (entry.n, entry.previous) != (number, head.sha256):
            raise BrokenLog(number, "does not follow the one before it")
        head = _after(head, file)
        if known and known.n == head.n and known != head:
            raise BrokenLog(number, "is not the head that was given, so the log has been rewritten")
    if known and known.n > head.n:
        raise BrokenLog(head.n + 1, f"is missing, though the log once reached {known.n}")
    return head
