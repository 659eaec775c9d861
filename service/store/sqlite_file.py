"""One SQLite file, shared by worker processes, used without holding up the event loop."""

import asyncio
import resource
import shutil
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from service.errors import UnavailableError
from service.store.deadline import Deadline
from service.store.engine import FORMAT, FREE_ROOM, Room, check_format
from service.store.sqlite_reserve import Reserve

type Job[T] = Callable[[sqlite3.Connection], T]
# A write survives a crash, and a durable one a power cut. The last two may spend the reserve.
Mode = Literal["read", "write", "durable", "freeing"]

WRITES_PER_CHECKPOINT = 2000
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE  # the second, past a file size limit
_PROBE = "INSERT OR REPLACE INTO records VALUES ('probe', 'latest', ?, '')"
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

    async def for_request[T](self, job: Job[T], mode: Mode) -> T:
        self._count(mode)
        if mode != "durable" and (connection := self._connections.get("loop")):
            try:
                return _transact(connection, job, mode)
            except sqlite3.Error:
                pass  # Most often locked. The thread waits for the lock, or reports the fault.
        return await self._run("request", job, mode)

    async def for_operator[T](self, job: Job[T], mode: Mode) -> T:
        self._count(mode)
        return await self._run("operator", job, mode)

    async def probe(self) -> None:
        await self.for_operator(lambda db: db.execute(_PROBE, (time.time(),)).rowcount, "write")
        if self._path:
            with suppress(OSError):
                await asyncio.to_thread(Reserve(self._path.parent).refill)

    async def room(self) -> Room | None:
        def job(db: sqlite3.Connection) -> Room:
            size, pages, unused = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_size", "page_count", "freelist_count")
            )
            growth = self._growth(size * pages)
            return Room(growth and growth + size * unused, size * (pages - unused))

        return await self.for_operator(job, "read") if self._path else None

    async def risks(self) -> list[str]:
        return []

    def checkpoint(self) -> None:
        """Empty the write-ahead log in the background. It may hold text that has been erased."""
        self._writes = 0
        if self._path:
            self._threads["operator"].submit(self._checkpoint)

    def scrub(self) -> None:
        self.checkpoint()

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

    async def _run[T](self, lane: str, job: Job[T], mode: Mode) -> T:
        try:
            if self._path is None:
                return _transact(self._connections["loop"], job, mode)
            async with Deadline(self._deadline):
                return await asyncio.wrap_future(
                    self._threads[lane].submit(self._on_thread, lane, job, mode)
                )
        except (sqlite3.Error, OSError) as error:
            cause = str(error) or f"locked or stalled for {self._deadline:g} s"
            remedy = f" Check the room on its disk. {FREE_ROOM}" if _code(error) in _NO_ROOM else ""
            raise UnavailableError("store", f"SQLite at {self._path}: {cause}.{remedy}") from error

    def _on_thread[T](self, lane: str, job: Job[T], mode: Mode) -> T:
        connection = self._connection(lane)
        if lane == "request":
            self._connection("loop")
        connection.execute(f"PRAGMA synchronous = {'FULL' if mode == 'durable' else 'NORMAL'}")
        if lane == "operator" and mode != "read" and self._log_is_large():
            self._checkpoint()
        try:
            return _transact(connection, job, mode)
        except sqlite3.Error as error:
            if _code(error) not in _NO_ROOM:
                raise
        return self._without_room(lane, job, mode)

    def _without_room[T](self, lane: str, job: Job[T], mode: Mode) -> T:
        """Try again with the room that the log took, and then with the reserve's."""
        assert self._path
        while True:
            self._checkpoint(lane)
            try:
                return _transact(self._connection(lane), job, mode)
            except sqlite3.Error as error:
                entitled = _code(error) == sqlite3.SQLITE_FULL and mode in ("durable", "freeing")
                if not (entitled and Reserve(self._path.parent).spend()):
                    raise

    def _growth(self, size: int) -> int:
        """By how many bytes a file of this size can grow."""
        assert self._path
        free = shutil.disk_usage(self._path).free
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        return free if limit == resource.RLIM_INFINITY else min(free, max(limit - size, 0))

    def _log_is_large(self) -> bool:
        """Emptying the log can take as much room again, so that must come well before the end."""
        size = Path(f"{self._path}-wal").stat().st_size
        return size > self._growth(size) // 4

    def _checkpoint(self, lane: str = "operator") -> None:
        with suppress(sqlite3.Error, OSError):  # the next one catches up
            connection = self._connection(lane)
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
            self._path, timeout=self._deadline, isolation_level=None, check_same_thread=False
        )
        try:
            check_format(connection.execute("PRAGMA user_version").fetchone()[0])
            connection.execute("PRAGMA journal_mode = WAL")  # a restored dump has another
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


def _code(error: Exception) -> int | None:
    return getattr(error, "sqlite_errorcode", None)


def _wait_for_locks(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {int(seconds * 1000)}")


def _transact[T](connection: sqlite3.Connection, job: Job[T], mode: Mode) -> T:
    if mode == "read":
        return job(connection)
    connection.execute("BEGIN IMMEDIATE")
    with connection:  # commits, or rolls back
        return job(connection)
