"""Streams and records in Redis.

Each stream has a slot of its own and the indexes share another, so the two cannot change in one
step. The stream is the truth. An escalation's ticket enters the indexes before the escalation is
written and leaves them after its release, so a crash can leave a spare ticket, which lists skip,
but never an escalation that is not listed.
"""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

import orjson

from service.store import redis_scripts as scripts
from service.store.base import Entry, Escalation, Stream, StreamState, Window, is_shared_window
from service.store.engine import (
    BATCH,
    DAY,
    ESSENTIAL,
    SCAN,
    SPACES,
    Caps,
    Counts,
    Index,
    Row,
    StreamInfo,
    holds_prompts,
    pack_escalation,
    unpack_escalation,
    unpack_standing,
)
from service.store.redis_link import Argument, RedisLink

_INFO = "who", "epoch", "escalation", "closed", "prompts", "first", "seen", "ticket"
_TICKETED = "escalated", "campaigns", "expiring"
_SPARE_TICKET_SECONDS = 600  # by when the write that a ticket announced will never come
_AMPLE = 10_000  # more new streams than all replicas see in a second


class RedisStreams:
    def __init__(self, link: RedisLink, space: str, caps: Caps) -> None:
        self._link = link
        self._caps = caps
        self._idle = caps.idle_days * DAY
        self._stream = _stream_prefix(space)
        self._index = f"persist3:{{{space}}}:"
        self._census = self._index + "seen", self._index + "credentials"
        self._ample = "", 0.0  # a credential far from its caps, and until when to trust that

    async def standing(self, stream_id: str) -> StreamState | None:
        epoch, escalation, closed = await self._link.call(
            "HMGET", self._stream + stream_id, "epoch", "escalation", "closed"
        )
        return None if epoch is None else unpack_standing(int(epoch), escalation, closed)

    async def has_room(self, credential: str) -> bool:
        if self._ample[0] == credential and time.monotonic() < self._ample[1]:
            return True
        total, own = await self._link.each(
            [("ZCARD", self._census[0]), ("HGET", self._census[1], credential)]
        )
        room: int = min(
            self._caps.max_streams - total, self._caps.max_per_credential - int(own or 0)
        )
        if room > _AMPLE:
            self._ample = credential, time.monotonic() + 1
        return room > 0

    async def append(
        self, stream: Stream, epoch: int, window: str, entry: Entry, keep: int
    ) -> Window:
        values = (
            epoch,
            window,
            entry.mark,
            entry.data,
            entry.follows or b"",
            keep,
            int(holds_prompts(window)),
            int(entry.replaces),
        )
        data, added, total, due, *standing = await self._link.run(
            scripts.APPEND, [self._stream + stream.id], *self._about(stream), *values
        )
        if due:
            await self._list(stream)
        return Window(data, bool(added), total, unpack_standing(*standing))

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None:
        ticket = f"{int(time.time())}-{secrets.token_hex(4)} {stream.id}".encode()
        return await self._escalate(stream, epoch, escalation, ticket)

    async def _escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation, ticket: bytes
    ) -> Escalation | None:
        await self._announce(escalation, ticket)
        values = "" if epoch is None else epoch, pack_escalation(escalation), ticket
        stands, holder, due, replaced = await self._link.run_replicated(
            scripts.ESCALATE, [self._stream + stream.id], *self._about(stream), *values
        )
        if holder != ticket:
            await self._withdraw([ticket])
            return unpack_escalation(stands) if stands else None
        if replaced:
            await self._withdraw([replaced])
        if due:
            await self._list(stream)
        return escalation

    async def close_conversation(self, stream: Stream, epoch: int, mark: bytes) -> None:
        key = self._stream + stream.id
        if await self._link.run(scripts.CLOSE, [key], *self._about(stream), epoch, mark):
            await self._list(stream)

    async def release(self, stream_id: str, seen: StreamState | None) -> bool:
        key = self._stream + stream_id
        epoch, escalation = await self._link.call("HMGET", key, "epoch", "escalation")
        if epoch is None:
            return False
        if seen and not unpack_standing(int(epoch), escalation, None).same_escalation(seen):
            return False
        values = time.time(), self._idle, "", epoch if seen else "", escalation or ""
        released, ticket = await self._link.run_replicated(scripts.RELEASE, [key], *values)
        if ticket:
            await self._withdraw([ticket])
        return bool(released)

    async def touch(self, times: Sequence[tuple[str, float]]) -> None:
        for stream_id, at in times:
            if who := await self._link.run(
                scripts.TOUCH, [self._stream + stream_id], at, self._idle
            ):
                await self._list(Stream(stream_id, *orjson.loads(who)))

    async def clear_windows(self, stream_id: str) -> None:
        await self._link.run(scripts.CLEAR_WINDOWS, [self._stream + stream_id], 0, 0)

    async def erase_user(self, stream_id: str) -> bool:
        keys = [_stream_prefix(space) + stream_id for space in SPACES]
        return any([await self._link.run_replicated(scripts.ERASE_USER, [key]) for key in keys])

    async def many(self, stream_ids: Sequence[str]) -> list[StreamInfo]:
        rows = await self._link.each([("HMGET", self._stream + id_, *_INFO) for id_ in stream_ids])
        return [_info(id_, row) for id_, row in zip(stream_ids, rows, strict=True) if row[0]]

    async def page(self, index: Index, offset: int, limit: int) -> list[StreamInfo]:
        command = "ZRANGE" if index == "expiring" else "ZREVRANGE"
        found: list[StreamInfo] = []
        spare: list[bytes] = []
        while (wanted := limit - len(found)) and (
            members := await self._link.call(
                command, self._index + index, offset, offset + wanted - 1
            )
        ):
            ids = [stream_id_of(member) for member in members]
            rows = await self._link.each([("HMGET", self._stream + id_, *_INFO) for id_ in ids])
            for member, stream_id, fields in zip(members, ids, rows, strict=True):
                if fields[0] and (index == "seen" or fields[-1] == member):
                    found.append(_info(stream_id, fields))
                elif index != "seen" and _age(member) > _SPARE_TICKET_SECONDS:
                    spare.append(member)
            offset += wanted
            if index == "seen":  # the rest are older still, and have expired too
                break
        await self._withdraw(spare)
        return found

    async def counts(self) -> Counts:
        names = "seen", "escalated"
        return Counts(*await self._link.each([("ZCARD", self._index + name) for name in names]))

    async def knows_credential(self, credential: str) -> bool:
        return bool(await self._link.call("HEXISTS", self._census[1], credential))

    async def credentials(self) -> dict[str, int]:
        found = await self._scan("HSCAN", self._census[1], "*")
        return {credential.decode(): int(count) for credential, count in found.items()}

    async def seen_under(self, credential: str) -> dict[str, float]:
        found = await self._scan("ZSCAN", self._census[0], f"{re.escape(credential)} *")
        return {stream_id_of(member): float(seen) for member, seen in found.items()}

    async def sweep(self) -> int:
        lag = min(scripts.REINDEX_SECONDS, self._idle / 100)
        limits = time.time() - self._idle - lag, self._caps.max_streams, BATCH
        members, idle = await self._link.run(scripts.UNINDEX, self._census, *limits)
        # Idle streams expire by themselves.
        keys = [self._stream + stream_id_of(member) for member in members[idle:]]
        for key in keys:
            await self._link.call("EVAL", scripts.DROP_UNLESS_ESCALATED, 1, key)
        return len(members)

    async def _scan(self, command: str, key: str, pattern: str) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        cursor = b"0"
        while True:
            values = command, cursor, pattern, SCAN
            cursor, flat = await self._link.run(scripts.SCAN, [key], *values)
            found.update(zip(flat[::2], flat[1::2], strict=True))
            if cursor == b"0":
                return found

    def _about(self, stream: Stream) -> tuple[Argument, ...]:
        who = orjson.dumps((stream.credential, stream.personal, stream.user))
        return time.time(), self._idle, who

    async def _list(self, stream: Stream) -> None:
        if not is_shared_window(stream.id):
            values = time.time(), stream.credential, stream.id
            await self._link.run(scripts.INDEX, self._census, *values)

    async def _announce(self, escalation: Escalation, ticket: bytes) -> None:
        campaign = escalation.at if escalation.alarm.reason == "campaign" else ""
        scores = escalation.at, campaign, escalation.expires or ""
        keys = [self._index + name for name in _TICKETED]
        await self._link.run(scripts.ANNOUNCE, keys, ticket, *scores)

    async def _withdraw(self, tickets: list[bytes]) -> None:
        if tickets:
            await self._link.each([("ZREM", self._index + name, *tickets) for name in _TICKETED])


class RedisRecords:
    def __init__(self, link: RedisLink) -> None:
        self._link = link

    async def get(self, collection: str, keys: Sequence[str]) -> list[bytes | None]:
        return list(await self._link.call("HMGET", _keys(collection)[2], *keys)) if keys else []

    async def put(self, collection: str, rows: Sequence[Row]) -> None:
        values = (value for row in rows for value in row)
        await self._link.run(scripts.PUT, _keys(collection), int(collection in ESSENTIAL), *values)

    async def swap(self, collection: str, old: bytes | None, row: Row) -> bool:
        values = int(collection in ESSENTIAL), old or b"", *row
        return bool(await self._link.run(scripts.SWAP, _keys(collection), *values))

    async def delete(self, collection: str, keys: Sequence[str]) -> None:
        await self._link.run(scripts.DELETE, _keys(collection), *keys)

    async def page(self, collection: str, offset: int, limit: int) -> list[bytes]:
        last = offset + limit - 1
        return list(await self._link.run(scripts.PAGE, _keys(collection), offset, last))

    async def keys(self, collection: str, prefix: str, limit: int) -> list[str]:
        span = f"[{prefix}".encode(), f"({prefix}".encode() + b"\xff"
        found = await self._link.call("ZRANGEBYLEX", _keys(collection)[1], *span, "LIMIT", 0, limit)
        return [key.decode() for key in found]

    async def scores(self, collection: str) -> dict[str, float]:
        found = await self._link.call("ZRANGE", _keys(collection)[0], 0, -1, "WITHSCORES")
        pairs = zip(found[::2], found[1::2], strict=True)
        return {key.decode(): float(score) for key, score in pairs}

    async def count(self, collection: str) -> int:
        return int(await self._link.call("ZCARD", _keys(collection)[0]))

    async def size(self, collection: str) -> int:
        return int(await self._link.run(scripts.SIZE, _keys(collection)))

    async def surplus(self, collection: str, below: float, keep: int) -> list[str]:
        found = await self._link.run(scripts.SURPLUS, _keys(collection), below, keep, BATCH)
        return [key.decode() for key in found]


def _stream_prefix(space: str) -> str:
    return f"persist3:{space}:stream:"


def _keys(collection: str) -> list[str]:
    return [f"persist3:records:{{{collection}}}:{part}" for part in ("order", "keys", "values")]


def stream_id_of(member: bytes) -> str:
    return member.partition(b" ")[2].decode()


def _age(ticket: bytes) -> float:
    return time.time() - int(ticket.partition(b"-")[0])


def _info(stream_id: str, fields: list[Any]) -> StreamInfo:
    who, epoch, escalation, closed, prompts, first, seen, _ = fields
    standing = unpack_standing(int(epoch), escalation, closed)
    stream = Stream(stream_id, *orjson.loads(who))
    return StreamInfo(stream, standing, int(prompts or 0), float(first), float(seen))
