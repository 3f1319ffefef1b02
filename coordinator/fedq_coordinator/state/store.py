"""A run's durable state: the truth, from which everything else can be made again."""

import json
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedq_common.errors import InvalidInput, one_line
from fedq_common.files import blob_of
from fedq_coordinator.state.blobs import BlobFolder
from fedq_coordinator.state.database import Database, open_database
from fedq_coordinator.state.plan import ClientProgress, Commit, Head, Plan, Record
from fedq_coordinator.state.refcounts import count_down
from fedq_protos.names import POOL, Blob
from fedq_protos.reports import Environment

DATABASE = "fedq.sqlite"

_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, plan TEXT NOT NULL, head TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rounds (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    scores TEXT,  -- NULL until the round has been evaluated
    PRIMARY KEY (run, number)
);
CREATE TABLE IF NOT EXISTS clients (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    id TEXT NOT NULL,
    progress TEXT NOT NULL,
    PRIMARY KEY (run, id)
);
CREATE TABLE IF NOT EXISTS environments (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    description TEXT NOT NULL,
    PRIMARY KEY (run, description)
);
CREATE TABLE IF NOT EXISTS seals (
    run TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
    name TEXT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (run, name)
);
"""


def new_run_id() -> str:
    return secrets.token_hex(6)


@contextmanager
def open_store(folder: Path) -> Iterator["Store"]:
    with open_database(folder, DATABASE, _SCHEMA) as database:
        yield Store(folder, database)


class Store:
    def __init__(self, folder: Path, database: Database) -> None:
        self.folder = folder
        self.blobs = BlobFolder(folder / "blobs")
        self._database = database

    def find_run(self) -> "StoredRun | None":
        try:
            row = self._database.connection.execute("SELECT id FROM runs").fetchone()
            return StoredRun(self, self._database, row[0]) if row else None
        except (ValueError, sqlite3.OperationalError) as error:  # From before it had checksums.
            raise self._database.damaged(one_line(error)) from error

    def create_run(self, run: str, plan: Plan, head: Head) -> "StoredRun":
        """Replaces any run that the folder holds."""
        self.blobs.sync()
        with self._database.transaction() as connection:
            connection.execute("DELETE FROM runs")
            self._database.put("runs", [(run, plan.model_dump_json(), head.model_dump_json())])
        return StoredRun(self, self._database, run)


class StoredRun:
    """Mirrors the database in memory. Each method that changes it is one transaction."""

    def __init__(self, store: Store, database: Database, run: str) -> None:
        self.id, self.folder, self.blobs = run, store.folder, store.blobs
        self._database = database
        ((plan, head),) = self._select("plan, head FROM runs WHERE id = ?")
        self.plan, self.head = Plan.model_validate_json(plan), Head.model_validate_json(head)
        self._plan_json = plan
        self.clients = dict.fromkeys(self.plan.clients, ClientProgress()) | {
            client: ClientProgress.model_validate_json(progress)
            for client, progress in self._select("id, progress FROM clients WHERE run = ?")
        }
        rounds = self._select("record, scores FROM rounds WHERE run = ? ORDER BY number")
        self.history: list[Record] = [json.loads(r) | json.loads(s or "{}") for r, s in rounds]
        self._last_record = rounds[-1][0] if rounds else None
        self.evaluated = sum(scores is not None for _, scores in rounds)
        self.environments = {
            Environment.model_validate_json(description).as_recorded()
            for (description,) in self._select("description FROM environments WHERE run = ?")
        }
        self._seals = dict(self._select("name, content FROM seals WHERE run = ?"))
        self._index_blobs()

    def seal_of(self, name: str) -> str | None:
        return self._seals.get(name)

    def seal(self, name: str, content: str) -> None:
        """What secure aggregation must never decide twice."""
        with self._database.transaction():
            self._database.put("seals", [(self.id, name, content)])
        self._seals[name] = content

    @property
    def is_untrained(self) -> bool:
        """Sites may have opened the sum of a round that was never committed."""
        return not (self.head.round or self.seal_of("train"))

    def _select(self, query: str) -> list[Any]:
        return self._database.connection.execute(f"SELECT {query}", (self.id,)).fetchall()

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
        plan_json = plan.model_dump_json()
        self.blobs.sync()
        with self._database.transaction():
            self._database.put("runs", [(self.id, plan_json, head.model_dump_json())])
            self._write_clients(clients)
        self.plan, self._plan_json, self.head = plan, plan_json, head
        self.clients = dict.fromkeys(plan.clients, ClientProgress()) | self.clients | clients
        self._index_blobs()

    def _write_clients(self, clients: dict[str, ClientProgress]) -> None:
        self._database.put(
            "clients",
            [(self.id, name, each.model_dump_json()) for name, each in clients.items()],
        )

    def commit(self, commit: Commit, environments: set[str]) -> None:
        """The round's one commit point. Its blobs must already be in the folder."""
        database, record = self._database, json.dumps(commit.record)
        self.blobs.sync()
        with database.transaction():
            database.put("rounds", [(self.id, commit.head.round, record, None)])
            self._write_clients(commit.clients)
            database.put(
                "environments", [(self.id, each) for each in environments - self.environments]
            )
            database.put("runs", [(self.id, self._plan_json, commit.head.model_dump_json())])
        self.head, self._last_record = commit.head, record
        count_down(self._state_users, self._pool_states(commit.clients))
        self.clients |= commit.clients
        self._state_users.update(self._pool_states(commit.clients))
        self.history.append(commit.record)
        self.environments |= environments

    def add_scores(self, scores: Record) -> None:
        """Complete the last committed round."""
        row = self.id, self.head.round, self._last_record, json.dumps(scores)
        with self._database.transaction():
            self._database.put("rounds", [row])
        self.history[-1] = self.history[-1] | scores
        self.evaluated = self.head.round
