"""The one result that a charge pays for. A retry, here or on another worker, replays it."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from obstore.store import ObjectStore

from fedq_common.object_store import create_once, fetch_blob, put_file, read, wait_for_transfer
from fedq_protos.canonical import canonical_json
from fedq_protos.reports import Outcome, Result, Upload
from fedq_protos.tasks import Task
from fedq_protos.wire import BadMessage, decode, encode
from fedq_worker.trainer.privacy.redaction import Refused

# These say how a task travels, is watched and is followed. All else may change its result.
NOT_INPUTS = {"id", "inbox", "needs", "stall_timeout", "patch", "planned", "is_secret"}


class StoredRelease:
    def __init__(
        self, store: ObjectStore, task: Task, outbox: Path, pulse: Callable[[], None]
    ) -> None:
        self.name = hashlib.sha256(canonical_json(task, without=NOT_INPUTS).encode()).hexdigest()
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
            putting = put_file(self._store, self._key_of(upload), self._outbox / upload.id)
            wait_for_transfer(putting, self._pulse)
        first = create_once(self._store, self._key, ours := encode(result, checksum=True))
        return outcome if first == ours else self._restored(first)

    def _restored(self, stored: bytes) -> Outcome:
        self._outbox.mkdir(exist_ok=True)
        with suppress(BadMessage):
            result = decode(stored, Result)
            if all(map(self._is_fetched, result.uploads())):
                return result.outcome
        raise Refused(
            "the result of this task was released before, and its stored copy is missing "
            "or damaged; it will not be computed again"
        )

    def _is_fetched(self, upload: Upload) -> bool:
        path = self._outbox / upload.id
        return fetch_blob(self._store, self._key_of(upload), upload.blob, path, self._pulse)

    def _key_of(self, upload: Upload) -> str:
        return f"runs/{self._run}/releases/{upload.blob.sha256}"
