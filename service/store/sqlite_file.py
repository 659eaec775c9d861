"""One SQLite file, shared by worker processes, used without holding up the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeVar

from service.errors import UnavailableError
from service.store.deadline import Deadline
from service.store.engine import FORMAT, check_format

T = TypeVar("T")
Job = Callable[[sqlite3.Connection], T]
Mode = Literal["read", "write", "durable"]  # a write survives a crash; a durable one, a power cut

WRITES_PER_CHECKPOINT = 2000
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE streams (
    space TEXT, id TEXT, credential TEXT, personal INT, user TEXT, listed INT, first REAL,
    seen REAL, prompts INT DEFAULT 0, epoch INT DEFAULT 0, closed BLOB, escalation BLOB,
    escalated REAL, campaigns REAL, expiring REAL, UNIQUE (space, id));
CREATE INDEX by_seen ON streams (space, listed, seen);
CREATE INDEX by_escalated ON streams (space, escalated) WHERE escalated NOTNULL;
CREATE INDEX by_campaigns ON streams (space, campaigns) WHERE campaigns NOTNULL;
CREATE INDEX by_expiring ON streams (space, expiring) WHERE expiring NOTNULL;
CREATE TABLE windows (
    space TEXT, id TEXT, name TEXT, seen REAL, total INT, marks BLOB, data BLOB,
    UNIQUE (space, id, name));
-- Streams for each credential, and under '' for all of them.
CREATE TABLE counts (
    space TEXT, credential TEXT, n INT, PRIMARY KEY (space, credential)) WITHOUT ROWID;
CREATE TRIGGER stream_added AFTER INSERT ON streams WHEN new.listed BEGIN
    INSERT INTO counts VALUES (new.space, new.credential, 1), (new.space, '', 1)
        ON CONFLICT DO UPDATE SET n = n + 1;
END;
CREATE TRIGGER stream_dropped AFTER DELETE ON streams BEGIN
    DELETE FROM windows WHERE space = old.space AND id = old.id;
    UPDATE counts SET n = n - old.listed
        WHERE space = old.space AND credential IN (old.credential, '');
    DELETE FROM counts WHERE space = old.space AND credential = old.credential AND n = 0;
END;
CREATE TABLE records (
    collection TEXT, key TEXT, score REAL, value BLOB, UNIQUE (collection, key));
CREATE INDEX by_score ON records (collection, score, key);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class SqliteFile:
    """A request's own reads and appends take microseconds, so they run on the event loop.

    That connection never waits for a lock. Whatever may wait, or sync, runs on a thread: one for
    requests, and one for the operator's work, so that neither queues behind the other.
    """

    def __init__(self, path: Path | None, deadline: float) -> None:
        """Without a path, the database is in memory."""
        self._path = path
        self._deadline = deadline
        self._connections: dict[str, sqlite3.Connection] = {}
        self._threads = {lane: ThreadPoolExecutor(1, "sqlite") for lane in ("request", "operator")}
        self._writes = 0
        if path is None:
            self._connections["loop"] = sqlite3.connect(
                ":memory:", isolation_level=None, check_same_thread=False
            )
            self._connections["loop"].executescript(SCHEMA)

    async def for_request(self, job: Job[T], mode: Mode) -> T:
        self._count(mode)
        if mode != "durable" and (connection := self._connections.get("loop")):
            try:
                return _transact(connection, job, mode)
            except sqlite3.Error:
                pass  # Most often locked. The thread waits for the lock, or reports the fault.
        return await self._run("request", job, mode)

    async def for_operator(self, job: Job[T], mode: Mode) -> T:
        self._count(mode)
        return await self._run("operator", job, mode)

    def checkpoint(self) -> None:
        """Empty the write-ahead log in the background. It may hold text that has been erased."""
        self._writes = 0
        if self._path:
            self._threads["operator"].submit(self._checkpoint)

    async def close(self) -> None:
        for thread in self._threads.values():
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)
        while self._connections:
            self._connections.popitem()[1].close()

    def _count(self, mode: Mode) -> None:
        if mode != "read":
            self._writes += 1
            if self._writes >= WRITES_PER_CHECKPOINT:
                self.checkpoint()

    async def _run(self, lane: str, job: Job[T], mode: Mode) -> T:
        try:
            if self._path is None:
                return _transact(self._connections["loop"], job, mode)
            async with Deadline(self._deadline):
                return await asyncio.wrap_future(
                    self._threads[lane].submit(self._on_thread, lane, job, mode)
                )
        except (sqlite3.Error, OSError) as error:
            cause = str(error) or f"locked or stalled for {self._deadline:g} s"
            raise UnavailableError("store", f"SQLite at {self._path}: {cause}.") from error

    def _on_thread(self, lane: str, job: Job[T], mode: Mode) -> T:
        connection = self._connection(lane)
        if lane == "request":
            self._connection("loop")
        connection.execute(f"PRAGMA synchronous = {'FULL' if mode == 'durable' else 'NORMAL'}")
        return _transact(connection, job, mode)

    def _checkpoint(self) -> None:
        with suppress(sqlite3.Error, OSError):  # the next one catches up
            connection = self._connection("operator")
            # The first does most of the work and blocks nobody. The second holds up writers, so
            # it does not wait long for a reader, such as a backup.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            _wait_for_locks(connection, 0.05)
            try:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            finally:
                _wait_for_locks(connection, self._deadline)

    def _connection(self, lane: str) -> sqlite3.Connection:
        if lane in self._connections:
            return self._connections[lane]
        assert self._path
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if not self._path.exists():
            _create(self._path)
        connection = sqlite3.connect(
            self._path, self._deadline, isolation_level=None, check_same_thread=False
        )
        try:
            check_format(connection.execute("PRAGMA user_version").fetchone()[0])
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            connection.execute(f"PRAGMA secure_delete = {'ON' if lane == 'operator' else 'FAST'}")
            if lane == "loop":
                _wait_for_locks(connection, 0)
        except BaseException:
            connection.close()
            raise
        self._connections[lane] = connection
        return connection


def _create(path: Path) -> None:
    """Build the file aside and link it in, since workers that start together race to make it."""
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.executescript(SCHEMA + "PRAGMA journal_mode = WAL;")
        with suppress(FileExistsError):
            path.hardlink_to(draft)


def _wait_for_locks(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")


def _transact(connection: sqlite3.Connection, job: Job[T], mode: Mode) -> T:
    if mode == "read":
        return job(connection)
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # commits, or rolls back
        return job(connection)
