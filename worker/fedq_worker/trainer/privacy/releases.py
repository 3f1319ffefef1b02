"""The one result that a charge pays for. A retry, here or on another worker, replays it."""

import hashlib
from pathlib import Path

import obstore
from obstore.store import ObjectStore

from fedq_common.files import blob_of
from fedq_common.privacy.ledger import create_once, make_durable, read
from fedq_protos.canonical import canonical_json
from fedq_protos.reports import Outcome, Result, Upload
from fedq_protos.tasks import Task
from fedq_protos.wire import decode, encode
from fedq_worker.trainer.privacy.redaction import Refused

# These say how a task travels, is watched and is followed. All else may change its result.
_NOT_INPUTS = {"id", "inbox", "needs", "stall_timeout", "patch", "planned", "is_secret"}


class StoredRelease:
    def __init__(self, store: ObjectStore, task: Task, outbox: Path) -> None:
        self.name = hashlib.sha256(canonical_json(task, without=_NOT_INPUTS).encode()).hexdigest()
        self._store, self._run, self._outbox = store, task.run, outbox
        # Apart from the run's files: were it deleted with them, one charge could pay twice.
        self._key = f"privacy/releases/{task.run}/{self.name}"

    def replay(self) -> Outcome | None:
        """The stored outcome, with its uploads in the outbox."""
        try:
            result = decode(read(self._store, self._key), Result)
        except FileNotFoundError:
            return None
        return self._restored(result)

    def keep(self, outcome: Outcome) -> Outcome:
        """Returns the outcome to send, which is another worker's if that one was stored first."""
        ours = Result(task="release", worker="site", outcome=outcome)
        for upload in ours.uploads():
            obstore.put(self._store, self._key_of(upload), self._outbox / upload.id)
            make_durable(self._store, self._key_of(upload))
        first = decode(create_once(self._store, self._key, encode(ours)), Result)
        return outcome if first == ours else self._restored(first)

    def _restored(self, result: Result) -> Outcome:
        self._outbox.mkdir(exist_ok=True)
        for upload in result.uploads():
            if not self._fetch(upload):
                raise Refused(
                    "the result of this task was released before, and its stored copy is missing "
                    "or damaged; it will not be computed again"
                )
        return result.outcome

    def _fetch(self, upload: Upload) -> bool:
        try:
            pieces = obstore.get(self._store, self._key_of(upload))
        except FileNotFoundError:
            return False
        with (path := self._outbox / upload.id).open("wb") as file:
            file.writelines(pieces)
        return blob_of(path) == upload.blob

    def _key_of(self, upload: Upload) -> str:
        return f"runs/{self._run}/releases/{upload.blob.sha256}"
