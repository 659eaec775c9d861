"""Streams and records in SQLite."""

import time
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

from service.store.base import (
    MARK_SIZE,
    Entry,
    Escalation,
    Stream,
    StreamState,
    Window,
    is_shared_window,
    supersedes,
)
from service.store.engine import (
    BATCH,
    DAY,
    ESSENTIAL,
    MOST_CLOSED,
    SCAN,
    SPACES,
    Caps,
    Counts,
    Index,
    Row,
    StreamInfo,
    holds_prompts,
    pack_escalation,
    split_marks,
    unpack_standing,
)
from service.store.sqlite_file import Mode, SqliteFile

_DELETED_AT_ONCE = 25  # each is overwritten in the log first, which must fit in the reserve
_ONE = "WHERE space = ? AND id = ?"
_INFO = (
    "SELECT id, credential, personal, user, epoch, escalation, closed, prompts, first, seen "
    "FROM streams"
)


class SqliteStreams:
    def __init__(self, file: SqliteFile, space: str, caps: Caps) -> None:
        self._file = file
        self._space = space
        self._caps = caps
        self._idle = caps.idle_days * DAY

    async def standing(self, stream_id: str) -> StreamState | None:
        return await self._file.for_request(lambda db: self._standing(db, stream_id), "read")

    async def has_room(self, credential: str) -> bool:
        def job(db: Connection) -> bool:
            return (
                self._count(db, "") < self._caps.max_streams
                and self._count(db, credential) < self._caps.max_per_credential
            )

        return await self._file.for_request(job, "read")

    async def append(
        self, stream: Stream, epoch: int, window: str, entry: Entry, keep: int
    ) -> Window:
        def job(db: Connection) -> Window:
            now, key = time.time(), (self._space, stream.id)
            standing = self._ensure(db, stream, now)
            found = db.execute(
                f"SELECT total, marks, data FROM windows {_ONE} AND name = ? AND seen > ?",
                (*key, window, now - self._idle),
            ).fetchone()
            total, joined, data = found or (0, b"", b"")
            marks = split_marks(joined)
            if standing.epoch != epoch or (entry.mark in marks and not entry.replaces):
                return Window(data, False, total, standing)
            if entry.mark in marks:
                at, size = marks.index(entry.mark), len(entry.data)
                del marks[at]
                data = data[: at * size] + data[(at + 1) * size :]
            if not found:
                self._drop_old_windows(db, stream.id, window, now)
            added = entry.follows not in marks
            if entry.follows and not added:
                marks[marks.index(entry.follows)] = entry.mark
            else:
                total += 1
                marks = [*marks, entry.mark][-keep:]
                data = (data + entry.data)[-keep * len(entry.data) :]
            db.execute(
                "INSERT INTO windows VALUES (?, ?, ?, ?4, ?5, ?6, ?7) "
                "ON CONFLICT DO UPDATE SET seen = ?4, total = ?5, marks = ?6, data = ?7",
                (*key, window, now, total, b"".join(marks), data),
            )
            db.execute(
                f"UPDATE streams SET seen = ?, prompts = prompts + ? {_ONE}",
                (now, added and holds_prompts(window), *key),
            )
            return Window(data, added, total, standing)

        return await self._file.for_request(job, "write")

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None:
        def job(db: Connection) -> Escalation | None:
            standing = self._ensure(db, stream, time.time())
            stands = standing.escalation and not standing.escalation.yields_to(escalation.action)
            if stands or epoch not in (None, standing.epoch):
                return standing.escalation
            campaign = escalation.at if escalation.alarm.reason == "campaign" else None
            values = pack_escalation(escalation), escalation.at, campaign, escalation.expires
            db.execute(
                "UPDATE streams SET escalation = ?, escalated = ?, campaigns = ?, expiring = ? "
                + _ONE,
                (*values, self._space, stream.id),
            )
            return escalation

        return await self._file.for_request(job, "durable")

    async def close_conversation(self, stream: Stream, epoch: int, mark: bytes) -> None:
        def job(db: Connection) -> None:
            now, key = time.time(), (self._space, stream.id)
            standing = self._ensure(db, stream, now)
            if standing.epoch == epoch and mark not in standing.closed:
                (closed,) = db.execute(f"SELECT closed FROM streams {_ONE}", key).fetchone()
                closed = ((closed or b"") + mark)[-MOST_CLOSED * MARK_SIZE :]
                db.execute(f"UPDATE streams SET closed = ?, seen = ? {_ONE}", (closed, now, *key))

        await self._file.for_request(job, "write")

    async def release(self, stream_id: str, seen: StreamState | None) -> bool:
        def job(db: Connection) -> bool:
            key, standing = (self._space, stream_id), self._standing(db, stream_id)
            if standing is None or (seen and not standing.same_escalation(seen)):
                return False
            db.execute(
                "UPDATE streams SET epoch = epoch + 1, closed = NULL, escalation = NULL, "
                f"escalated = NULL, campaigns = NULL, expiring = NULL {_ONE}",
                key,
            )
            db.execute(f"DELETE FROM windows {_ONE}", key)
            return True

        return await self._file.for_request(job, "durable")

    async def touch(self, times: Sequence[tuple[str, float]]) -> None:
        query = f"UPDATE streams SET seen = max(seen, ?) {_ONE}"
        values = [(at, self._space, stream_id) for stream_id, at in times]
        await self._file.for_operator(lambda db: db.executemany(query, values).rowcount, "write")

    async def clear_windows(self, stream_id: str) -> None:
        await self._file.for_request(
            lambda db: db.execute(f"DELETE FROM windows {_ONE}", (self._space, stream_id)).rowcount,
            "freeing",
        )

    async def erase_user(self, stream_id: str) -> bool:
        query = f"UPDATE streams SET user = NULL {_ONE} AND user NOTNULL"
        keys = [(space, stream_id) for space in SPACES]
        return await self._file.for_operator(
            lambda db: db.executemany(query, keys).rowcount > 0, "durable"
        )

    async def many(self, stream_ids: Sequence[str]) -> list[StreamInfo]:
        query = f"{_INFO} WHERE space = ? AND id IN ({', '.join('?' * len(stream_ids))})"
        return [_info(row) for row in await _select(self._file, query, self._space, *stream_ids)]

    async def page(self, index: Index, offset: int, limit: int) -> list[StreamInfo]:
        among = "listed = 1" if index == "seen" else f"{index} NOTNULL"
        order = index if index == "expiring" else f"{index} DESC"
        query = f"{_INFO} WHERE space = ? AND {among} ORDER BY {order} LIMIT ? OFFSET ?"
        return [_info(row) for row in await _select(self._file, query, self._space, limit, offset)]

    async def counts(self) -> Counts:
        def job(db: Connection) -> Counts:
            query = "SELECT count(*) FROM streams WHERE space = ? AND escalated NOTNULL"
            return Counts(self._count(db, ""), db.execute(query, (self._space,)).fetchone()[0])

        return await self._file.for_operator(job, "read")

    async def knows_credential(self, credential: str) -> bool:
        count = await self._file.for_operator(lambda db: self._count(db, credential), "read")
        return bool(credential and count)

    async def credentials(self) -> dict[str, int]:
        query = "SELECT credential, n FROM counts WHERE space = ? AND credential > ? ORDER BY 1"
        found: dict[str, int] = {}
        last = ""
        while rows := await _select(self._file, f"{query} LIMIT {SCAN}", self._space, last):
            found.update(rows)
            last = rows[-1][0]
        return found

    async def seen_under(self, credential: str) -> dict[str, float]:
        step = "SELECT max(n) FROM (SELECT rowid n FROM streams WHERE rowid > ? ORDER BY 1 LIMIT ?)"
        query = (
            "SELECT id, seen FROM streams NOT INDEXED "
            "WHERE rowid > ? AND rowid <= ? AND space = ? AND credential = ? AND listed"
        )
        found: dict[str, float] = {}
        start = 0
        while end := (await _select(self._file, step, start, SCAN))[0][0]:
            found.update(await _select(self._file, query, start, end, self._space, credential))
            start = end
        return found

    async def recover(self) -> None:
        """A file loses nothing while a process has it open."""

    async def sweep(self) -> int:
        def job(db: Connection) -> int:
            drop = (
                "DELETE FROM streams WHERE rowid IN (SELECT rowid FROM streams WHERE space = ? "
                "AND listed = ? AND seen < ? AND escalation ISNULL ORDER BY seen LIMIT ?)"
            )
            now = time.time()
            dropped = sum(
                db.execute(drop, (self._space, listed, now - self._idle, BATCH)).rowcount
                for listed in (0, 1)
            )
            excess = min(max(self._count(db, "") - self._caps.max_streams, 0), BATCH)
            return dropped + db.execute(drop, (self._space, 1, now, excess)).rowcount

        dropped = await self._file.for_operator(job, "freeing")
        if not dropped:
            self._file.checkpoint()
        return dropped

    def _standing(self, db: Connection, stream_id: str) -> StreamState | None:
        row = db.execute(
            f"SELECT epoch, escalation, closed FROM streams {_ONE}", (self._space, stream_id)
        ).fetchone()
        return unpack_standing(*row) if row else None

    def _ensure(self, db: Connection, stream: Stream, now: float) -> StreamState:
        if standing := self._standing(db, stream.id):
            return standing
        who = stream.id, stream.credential, stream.personal, stream.user
        db.execute(
            "INSERT INTO streams (space, id, credential, personal, user, listed, first, seen) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (self._space, *who, not is_shared_window(stream.id), now, now),
        )
        return StreamState()

    def _drop_old_windows(self, db: Connection, stream_id: str, new: str, now: float) -> None:
        key = self._space, stream_id
        for name, seen in db.execute(f"SELECT name, seen FROM windows {_ONE}", key).fetchall():
            if seen <= now - self._idle or supersedes(new, name):
                db.execute(f"DELETE FROM windows {_ONE} AND name = ?", (*key, name))

    def _count(self, db: Connection, credential: str) -> int:
        row = db.execute(
            "SELECT n FROM counts WHERE space = ? AND credential = ?", (self._space, credential)
        ).fetchone()
        return int(row[0]) if row else 0


class SqliteRecords:
    _PUT = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)"

    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    async def get(self, collection: str, keys: Sequence[str]) -> list[bytes | None]:
        return await self._file.for_operator(
            lambda db: [_value(db, collection, key) for key in keys], "read"
        )

    async def put(self, collection: str, rows: Sequence[Row]) -> None:
        values = [(collection, *row) for row in rows]
        await self._file.for_operator(
            lambda db: db.executemany(self._PUT, values).rowcount, _mode(collection)
        )

    async def swap(self, collection: str, old: bytes | None, row: Row) -> bool:
        def job(db: Connection) -> bool:
            if unchanged := _value(db, collection, row.key) == old:
                db.execute(self._PUT, (collection, *row))
            return unchanged

        return await self._file.for_operator(job, _mode(collection))

    async def delete(self, collection: str, keys: Sequence[str]) -> None:
        query = "DELETE FROM records WHERE collection = ? AND key = ?"

        def job(some: Sequence[str], db: Connection) -> None:
            db.executemany(query, [(collection, key) for key in some])

        for start in range(0, len(keys), _DELETED_AT_ONCE):
            some = keys[start : start + _DELETED_AT_ONCE]
            await self._file.for_operator(partial(job, some), "freeing")

    async def page(self, collection: str, offset: int, limit: int) -> list[bytes]:
        return await self._column(
            "value", "ORDER BY score DESC, key DESC LIMIT ? OFFSET ?", collection, limit, offset
        )

    async def keys(self, collection: str, prefix: str, limit: int) -> list[str]:
        rest = "AND key >= ? AND key < ? ORDER BY key LIMIT ?"
        return await self._column("key", rest, collection, prefix, prefix + "\U0010ffff", limit)

    async def scores(self, collection: str) -> dict[str, float]:
        query = "SELECT key, score FROM records WHERE collection = ? ORDER BY score, key"
        return dict(await _select(self._file, query, collection))

    async def count(self, collection: str) -> int:
        return int((await self._column("count(*)", "", collection))[0])

    async def size(self, collection: str) -> int:
        (size,) = await self._column("total(length(value) + 3 * length(key))", "", collection)
        return int(size)

    async def surplus(self, collection: str, below: float, keep: int) -> list[str]:
        excess = await self.count(collection) - keep
        query = "SELECT key, score FROM records WHERE collection = ? ORDER BY score, key LIMIT ?"
        lowest = await _select(self._file, query, collection, BATCH)
        return [key for rank, (key, score) in enumerate(lowest) if rank < excess or score < below]

    async def _column(self, column: str, rest: str, *values: object) -> list[Any]:
        query = f"SELECT {column} FROM records WHERE collection = ? {rest}"
        return [row[0] for row in await _select(self._file, query, *values)]


def _mode(collection: str) -> Mode:
    return "durable" if collection in ESSENTIAL else "write"


async def _select(file: SqliteFile, query: str, *values: object) -> list[Any]:
    return await file.for_operator(lambda db: db.execute(query, values).fetchall(), "read")


def _value(db: Connection, collection: str, key: str) -> bytes | None:
    query = "SELECT value FROM records WHERE collection = ? AND key = ?"
    row = db.execute(query, (collection, key)).fetchone()
    return row[0] if row else None


def _info(row: Any) -> StreamInfo:
    stream = Stream(row[0], row[1], bool(row[2]), row[3])
    return StreamInfo(stream, unpack_standing(*row[4:7]), *row[7:])
