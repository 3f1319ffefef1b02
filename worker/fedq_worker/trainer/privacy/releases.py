"""The one result that a charge pays for. A retry, here or on another worker, replays it."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import obstore
from obstore.store import ObjectStore

from fedq_common.concurrency import race
from fedq_common.files import blob_of
from fedq_common.object_store import create_once, get_file, put_file, read
from fedq_protos.canonical import canonical_json
from fedq_protos.reports import Outcome, Result, Upload
from fedq_protos.tasks import Task
from fedq_protos.wire import BadMessage, decode, encode
from fedq_worker.trainer.privacy.redaction import Refused

# These say how a task travels, is watched and is followed. All else may change its result.
_NOT_INPUTS = {"id", "inbox", "needs", "stall_timeout", "patch", "planned", "is_secret"}
_PULSE_SECONDS = 1


class StoredRelease:
    def __init__(
        self, store: ObjectStore, task: Task, outbox: Path, pulse: Callable[[], None]
    ) -> None:
        self.name = hashlib.sha256(canonical_json(task, without=_NOT_INPUTS).encode()).hexdigest()
        self._store, self._run, self._outbox, self._pulse = store, task.run, outbox, pulse
        # Apart from the run's files: were it deleted with them, one charge could pay twice.
        self._key = f"privacy/releases/{task.run}/{self.name}"

    def replay(self) -> Outcome | None:
        """The stored outcome, with its uploads in the outbox."""
        try:
            stored = read(self._store, self._key)
        except FileNotFoundError:
            return None
        return self._restored(stored)

    def keep(self, outcome: Outcome) -> Outcome:
        """Returns the outcome to send, which is another worker's if that one was stored first."""
        result = Result(task="release", worker="site", outcome=outcome)
        for upload in result.uploads():
            self._move(put_file(self._store, self._key_of(upload), self._outbox / upload.id))
        first = create_once(self._store, self._key, ours := encode(result, checksum=True))
        return outcome if first == ours else self._restored(first)

    def _restored(self, stored: bytes) -> Outcome:
        self._outbox.mkdir(exist_ok=True)
        with suppress(BadMessage, FileNotFoundError):
            result = decode(stored, Result)
            if all(map(self._is_fetched, result.uploads())):
                return result.outcome
        raise Refused(
            "the result of this task was released before, and its stored copy is missing "
            "or damaged; it will not be computed again"
        )

    def _is_fetched(self, upload: Upload) -> bool:
        key, path = self._key_of(upload), self._outbox / upload.id
        if obstore.head(self._store, key)["size"] != upload.blob.size:
            return False
        self._move(get_file(self._store, key, upload.blob.size, path))
        return blob_of(path) == upload.blob

    def _move(self, transfer: Coroutine[Any, Any, None]) -> None:
        """However slow, it is no hung step. The store has timeouts of its own."""

        async def keep_pulsing() -> None:
            while True:
                await asyncio.sleep(_PULSE_SECONDS)
                self._pulse()

        asyncio.run(race(transfer, keep_pulsing()))

    def _key_of(self, upload: Upload) -> str:
        return f"runs/{self._run}/releases/{upload.blob.sha256}"
