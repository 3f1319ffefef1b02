"""A state folder's SQLite database, in which each row carries a checksum.

SQLite notices damage to its own structure, but not a flipped bit in a value.
"""

import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedq_common.errors import InvalidInput

# Version 1 had no checksums.
FORMAT_VERSION = 2

Row = tuple[str | int | float | bytes | None, ...]


class Database:
    """Rows are written whole, and without their checksums."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._path, self.connection = path, connection
        self._upserts: dict[str, str] = {}
        self._writing = threading.Lock()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._writing, self.connection:
            yield self.connection

    def damaged(self, how: object) -> InvalidInput:
        return InvalidInput(f"{self._path} is damaged: {how}; restore it from a backup")

    def put(self, table: str, rows: Iterable[Row]) -> None:
        """Add each, or change the one that has its key."""
        if table not in self._upserts:
            columns = {str(n): key for _, n, *_, key in self._all(f"PRAGMA table_info({table})")}
            changes = ", ".join(f"{name} = excluded.{name}" for name in columns)
            # SQLite before 3.35 must be told which conflict is meant.
            key = ", ".join(name for name, is_key in columns.items() if is_key)
            self._upserts[table] = (
                f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))}) "
                f"ON CONFLICT({key}) DO UPDATE SET {changes}"
            )
        self.connection.executemany(
            self._upserts[table], [(*each, _checksum(each)) for each in rows]
        )

    def _all(self, query: str) -> list[Row]:
        return self.connection.execute(query).fetchall()

    def _tables(self) -> list[str]:
        return [str(n) for (n,) in self._all("SELECT name FROM sqlite_master WHERE type = 'table'")]

    def check(self) -> int:
        """Returns its format version, which is 0 if it is new."""
        # First, which spares WAL its shared memory. Network disks do not offer that.
        self._all("PRAGMA locking_mode = EXCLUSIVE")
        ((version,),) = self._all("PRAGMA user_version")
        assert isinstance(version, int)
        if version > FORMAT_VERSION:
            raise InvalidInput(
                f"{self._path.parent} has format {version}, and this fedq reads up to "
                f"{FORMAT_VERSION}; upgrade fedq"
            )
        if (verdict := self._all("PRAGMA integrity_check(1)")[0][0]) != "ok":
            raise self.damaged(verdict)
        if version < 1 and self._tables():
            raise self.damaged("it has lost its version")
        for table in self._tables() if version > 1 else ():
            for *row, checksum in self.connection.execute(f"SELECT * FROM {table}"):
                if checksum != _checksum(tuple(row)):
                    raise self.damaged(f"a row of its table {table} does not match its checksum")
        return version

    def bring_up_to_date(self, version: int, schema: str) -> None:
        for setting in ("journal_mode = WAL", "synchronous = FULL", "wal_autocheckpoint = 100"):
            self._all(f"PRAGMA {setting}")
        self._all("PRAGMA foreign_keys = ON")
        if version == FORMAT_VERSION:
            return
        with self.connection:
            self.connection.executescript(f"BEGIN; {schema}")
            for table in self._tables():
                rows = self._all(f"SELECT * FROM {table}")
                self._all(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
                self.put(table, rows)
            self._all(f"PRAGMA user_version = {FORMAT_VERSION}")


def _checksum(row: Row) -> int:
    checksum = 0
    for value in row:
        content = value if isinstance(value, bytes) else str(value).encode()
        checksum = zlib.crc32(content, zlib.crc32(b"%d:" % len(content), checksum))
    return checksum


@contextmanager
def open_database(folder: Path, name: str, schema: str) -> Iterator[Database]:
    """Open or create a state folder, and keep every other coordinator out of it.

    The schema is run on an older database too, and leaves out the checksums.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", timeout=0, thread_local=False).acquire()
    except Timeout:
        raise InvalidInput(f"another coordinator is using {folder}") from None
    with held, closing(sqlite3.connect(folder / name, check_same_thread=False)) as connection:
        # To SQLite that is a new database, and what it does not list would be removed as rubbish.
        if not (folder / name).stat().st_size and _holds_files(folder):
            raise InvalidInput(f"{folder / name} is empty or was lost; restore it from a backup")
        database, connection.text_factory = Database(folder / name, connection), bytes.decode
        try:
            database.bring_up_to_date(database.check(), schema)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if isinstance(error, sqlite3.OperationalError) and not _is_about_content(error):
                raise
            raise database.damaged(error) from error
        yield database


def _is_about_content(error: sqlite3.OperationalError) -> bool:
    """And not about the disk or a lock."""
    return error.sqlite_errorcode == sqlite3.SQLITE_ERROR


def _holds_files(folder: Path) -> bool:
    inner = (each for each in folder.iterdir() if each.is_dir() and each.name != "lost+found")
    return any(path.is_file() for each in inner for path in each.rglob("*"))
