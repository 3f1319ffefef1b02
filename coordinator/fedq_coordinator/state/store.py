"""A run's durable state: the truth, from which everything else can be made again."""

import json
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedq_common.errors import InvalidInput
from fedq_common.files import blob_of
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.plan import ClientProgress, Commit, Head, Plan, Record
from fedq_coordinator.state.refcounts import count_down
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import Environment

FORMAT_VERSION = 1
DATABASE = "fedq.sqlite"

_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (id TEXT PRIMARY KEY, plan TEXT NOT NULL, head TEXT NOT NULL);
CREATE TABLE rounds (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    scores TEXT,  -- NULL until the round has been evaluated
    PRIMARY KEY (run, number)
);
CREATE TABLE clients (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    id TEXT NOT NULL,
    progress TEXT NOT NULL,
    PRIMARY KEY (run, id)
);
CREATE TABLE environments (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    description TEXT NOT NULL,
    PRIMARY KEY (run, description)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def new_run_id() -> str:
    return secrets.token_hex(6)


@contextmanager
def open_store(folder: Path) -> Iterator["Store"]:
    with open_database(folder, DATABASE, FORMAT_VERSION, _SCHEMA) as database:
        yield Store(folder, database)


@contextmanager
def open_database(
    folder: Path, name: str, newest: int, schema: str
) -> Iterator[sqlite3.Connection]:
    """Open or create a state folder, and keep every other coordinator out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", timeout=0, thread_local=False).acquire()
    except Timeout:
        raise InvalidInput(f"another coordinator is using {folder}") from None
    with held, closing(sqlite3.connect(folder / name, check_same_thread=False)) as database:
        # To SQLite that is a new database, and what it does not list would be removed as rubbish.
        if not (folder / name).stat().st_size and _holds_files(folder):
            raise InvalidInput(f"{folder / name} is empty or was lost; restore it from a backup")
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError as error:
            raise InvalidInput(f"{folder / name} is damaged: {error}") from error
        if version > newest:
            raise InvalidInput(
                f"{folder} has format {version}, and this fedq reads up to {newest}; upgrade fedq"
            )
        # Exclusive locking spares WAL its shared memory, which network disks do not offer.
        for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = FULL"):
            database.execute(f"PRAGMA {setting}")
        database.execute("PRAGMA wal_autocheckpoint = 100")
        database.execute("PRAGMA foreign_keys = ON")
        if version == 0:
            database.executescript(schema)
        yield database


def _holds_files(folder: Path) -> bool:
    inner = (each for each in folder.iterdir() if each.is_dir() and each.name != "lost+found")
    return any(path.is_file() for each in inner for path in each.rglob("*"))


class Store:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder = folder
        self.blobs = BlobFolder(folder / "blobs")
        self._database = database

    def find_run(self) -> "StoredRun | None":
        row = self._database.execute("SELECT id FROM runs").fetchone()
        return StoredRun(self, self._database, row[0]) if row else None

    def create_run(self, run: str, plan: Plan, head: Head) -> "StoredRun":
        """Replaces any run that the folder holds."""
        self.blobs.sync()
        with self._database:
            self._database.execute("DELETE FROM runs")
            self._database.execute(
                "INSERT INTO runs VALUES (?, ?, ?)",
                (run, plan.model_dump_json(), head.model_dump_json()),
            )
        return StoredRun(self, self._database, run)


class StoredRun:
    """Mirrors the database in memory. Each method that changes it is one transaction."""

    def __init__(self, store: Store, database: sqlite3.Connection, run: str) -> None:
        self.id, self.folder, self.blobs = run, store.folder, store.blobs
        self._database = database
        ((plan, head),) = self._select("plan, head FROM runs WHERE id = ?")
        self.plan, self.head = Plan.model_validate_json(plan), Head.model_validate_json(head)
        self.clients = dict.fromkeys(self.plan.clients, ClientProgress()) | {
            client: ClientProgress.model_validate_json(progress)
            for client, progress in self._select("id, progress FROM clients WHERE run = ?")
        }
        rounds = self._select("record, scores FROM rounds WHERE run = ? ORDER BY number")
        self.history: list[Record] = [json.loads(r) | json.loads(s or "{}") for r, s in rounds]
        self.evaluated = sum(scores is not None for _, scores in rounds)
        self.environments = {
            Environment.model_validate_json(description).as_recorded()
            for (description,) in self._select("description FROM environments WHERE run = ?")
        }
        self._index_blobs()

    def _select(self, query: str) -> list[tuple[str, ...]]:
        return self._database.execute(f"SELECT {query}", (self.id,)).fetchall()

    def blobs_in_use(self) -> set[Blob]:
        return self.head.blobs().union(self._plan_blobs, self._state_users)

    def _index_blobs(self) -> None:
        """Once, so that no round has to visit the clients that it did not sample."""
        self._plan_blobs = self.plan.blobs()
        self._state_users = Counter(self._pool_states(self.clients))

    def _pool_states(self, clients: Iterable[str]) -> Iterator[Blob]:
        for client in clients:
            if (state := self.clients[client].state) and self.plan.clients[client].site == POOL:
                yield state

    def verify(self) -> None:
        for blob in self.blobs_in_use():
            path = self.blobs.path(blob)
            if not path.is_file() or blob_of(path) != blob:
                raise InvalidInput(f"{path} is missing or damaged; restore it from a backup")

    def amend(
        self, plan: Plan, clients: dict[str, ClientProgress], head: Head | None = None
    ) -> None:
        """Change how the run goes on from its last commit. New blobs must be in the folder."""
        head = head or self.head
        self.blobs.sync()
        with self._database:
            self._database.execute(
                "UPDATE runs SET plan = ?, head = ? WHERE id = ?",
                (plan.model_dump_json(), head.model_dump_json(), self.id),
            )
            self._write_clients(clients)
        self.plan, self.head = plan, head
        self.clients |= clients
        self._index_blobs()

    def _write_clients(self, clients: dict[str, ClientProgress]) -> None:
        self._database.executemany(
            "INSERT OR REPLACE INTO clients VALUES (?, ?, ?)",
            [(self.id, name, each.model_dump_json()) for name, each in clients.items()],
        )

    def commit(self, commit: Commit, environments: set[str]) -> None:
        """The round's one commit point. Its blobs must already be in the folder."""
        self.blobs.sync()
        with self._database:
            self._database.execute(
                "INSERT INTO rounds VALUES (?, ?, ?, NULL)",
                (self.id, commit.head.round, json.dumps(commit.record)),
            )
            self._write_clients(commit.clients)
            self._database.executemany(
                "INSERT OR IGNORE INTO environments VALUES (?, ?)",
                [(self.id, description) for description in environments],
            )
            self._database.execute(
                "UPDATE runs SET head = ? WHERE id = ?", (commit.head.model_dump_json(), self.id)
            )
        self.head = commit.head
        count_down(self._state_users, self._pool_states(commit.clients))
        self.clients |= commit.clients
        self._state_users.update(self._pool_states(commit.clients))
        self.history.append(commit.record)
        self.environments |= environments

    def add_scores(self, scores: Record) -> None:
        """Complete the last committed round."""
        with self._database:
            self._database.execute(
                "UPDATE rounds SET scores = ? WHERE run = ? AND number = ?",
                (json.dumps(scores), self.id, self.head.round),
            )
        self.history[-1] = self.history[-1] | scores
        self.evaluated = self.head.round
