"""The service's durable list of what it keeps. A folder that it does not list is rubbish."""

import asyncio
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError

from fedq_common.concurrency import in_thread
from fedq_common.errors import InvalidInput, NotFound, one_line
from fedq_coordinator.service.callers import Caller
from fedq_coordinator.state.database import Database, open_database
from fedq_coordinator.state.plan import Calibration
from fedq_protos.job import Job
from fedq_protos.names import Blob
from fedq_protos.privacy import Charge
from fedq_protos.service import DatasetInfo, ModelInfo, ModelPackage, RunInfo, TensorInfo
from fedq_protos.wire import Message, added, encode

DATABASE = "service.sqlite"

_RECEIPT_SECONDS = 7 * 24 * 3600
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (id TEXT PRIMARY KEY, entry TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS receipts (
    user TEXT NOT NULL,
    call TEXT NOT NULL,
    answer BLOB NOT NULL,
    written REAL NOT NULL,
    PRIMARY KEY (user, call)
);
CREATE INDEX IF NOT EXISTS receipts_by_age ON receipts (written);
"""


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)
    noun: ClassVar[str]


class DataEntry(_Entry):
    noun = "dataset or tensor"
    info: TensorInfo | DatasetInfo
    blob: Blob
    # What it was made from. An upload has no parents, and is its own origin.
    parents: list[str] = Field(default_factory=list)
    origins: list[str]
    # Only an upload has these, and a ledger.
    privacy_limit: float | None = None
    privacy_delta: float | None = None


class TensorEntry(DataEntry):
    noun = "tensor"
    kind: Literal["tensor"] = "tensor"
    info: TensorInfo


class DatasetEntry(DataEntry):
    noun = "dataset"
    kind: Literal["dataset"] = "dataset"
    info: DatasetInfo
    # One for each client. Undivided, that is `blob` itself.
    shards: list[Blob]
    division: str | None = None


class ModelEntry(_Entry):
    noun = "model"
    kind: Literal["model"] = "model"
    info: ModelInfo
    parcel: ModelPackage


class ResumeSettings(BaseModel):
    """Applied to the run's own store as it starts, so one transaction here decides a resume."""

    job: Job
    epoch_limit: int | None
    privacy: Calibration | None = None


class RunEntry(_Entry):
    noun = "run"
    kind: Literal["run"] = "run"
    info: RunInfo
    course: ResumeSettings | None = None
    # The keys of [round] that resumes have changed since then.
    waiting: dict[str, JsonValue] = added({})
    # The uploads that its datasets came from.
    origins: list[str] = Field(default_factory=list)
    # By upload, the most that it can cost.
    bill: dict[str, list[Charge]] = Field(default_factory=dict)
    # A later fit started over, so only the history is left.
    discarded: bool = False


Entry = TensorEntry | DatasetEntry | ModelEntry | RunEntry
Kind = TypeVar("Kind", bound=DataEntry | ModelEntry | RunEntry)
Answer = TypeVar("Answer", bound=Message)

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def _stored(entry: Entry) -> str:
    """One entry that cannot be read back would keep the service from starting."""
    try:
        _ENTRY.validate_json(text := entry.model_dump_json())
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InvalidInput(f"the {entry.noun} cannot be stored: {reason:.200}") from None
    return text


@contextmanager
def open_catalog(folder: Path) -> Iterator["Catalog"]:
    is_new = not (folder / DATABASE).exists()
    # At start the service removes whatever its catalog does not list.
    if is_new and folder.is_dir() and {p.name for p in folder.iterdir()} - {"lock", "lost+found"}:
        raise InvalidInput(f"{folder} is not empty, and is not a service's state folder")
    with open_database(folder, DATABASE, _SCHEMA) as database:
        yield Catalog(database)


class Catalog:
    """Mirrors the database in memory. Hold `changing` from the checks until `record` returns."""

    def __init__(self, database: Database) -> None:
        self.changing = asyncio.Lock()
        self._database = database
        try:
            rows = database.connection.execute("SELECT id, entry FROM entries")
            self._entries = {name: _ENTRY.validate_json(entry) for name, entry in rows}
        except (ValueError, sqlite3.OperationalError) as error:  # From before it had checksums.
            raise database.damaged(one_line(error)) from error

    def __contains__(self, identifier: object) -> bool:
        return identifier in self._entries

    def find(self, kind: type[Kind], identifier: str) -> Kind | None:
        entry = self._entries.get(identifier)
        return entry if isinstance(entry, kind) else None

    def get(self, kind: type[Kind], identifier: str) -> Kind:
        if entry := self.find(kind, identifier):
            return entry
        raise NotFound(f"there is no {kind.noun} {identifier}; it may have been deleted")

    def all(self, kind: type[Kind]) -> list[Kind]:
        """The oldest first."""
        found = (entry for entry in self._entries.values() if isinstance(entry, kind))
        return sorted(found, key=lambda entry: entry.info.created)

    async def receipt(self, caller: Caller) -> bytes | None:
        """The answer to this call, if it has already taken effect."""
        query = "SELECT answer FROM receipts WHERE user = ? AND call = ?"
        async with self.changing:
            row = self._database.connection.execute(query, (caller.user, caller.call)).fetchone()
        return row[0] if row else None

    async def record(
        self,
        caller: Caller | None,
        answer: Answer,
        put: Sequence[Entry] = (),
        drop: Sequence[str] = (),
    ) -> Answer:
        """One transaction for a change and the receipt of the call that made it."""

        def write() -> None:
            rows = [(entry.info.identifier, _stored(entry)) for entry in put]
            with self._database.transaction() as database:
                self._database.put("entries", rows)
                database.executemany("DELETE FROM entries WHERE id = ?", [(each,) for each in drop])
                now = time.time()
                database.execute("DELETE FROM receipts WHERE written < ?", [now - _RECEIPT_SECONDS])
                if caller:
                    receipt = caller.user, caller.call, encode(answer), now
                    self._database.put("receipts", [receipt])
            # A new dict, as the event loop may be going through the old one.
            kept = {name: entry for name, entry in self._entries.items() if name not in drop}
            self._entries = kept | {entry.info.identifier: entry for entry in put}

        assert self.changing.locked()
        await in_thread(write)
        return answer
