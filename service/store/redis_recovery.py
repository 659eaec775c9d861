"""Puts back the escalations that Redis has lost: by a restart, a failover or an eviction.

A release raises the stream's epoch. So an escalation that is gone, while the epoch has not risen,
was lost.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import orjson

from service.errors import UnavailableError
from service.store.base import Escalation, Stream, StreamState
from service.store.engine import BATCH, Caps, unpack_escalation
from service.store.redis import RedisStreams, stream_id_of
from service.store.redis_link import RedisLink

REMEMBERED = 10_000  # the newest escalations
_CHECKED_IN_TURN = 20  # at each call, since a stream can be lost while its ticket stays


class _Known(NamedTuple):
    stream: Stream
    epoch: int
    escalation: bytes
    ticket: bytes

    def is_lost(self, epoch: int, stands: bytes | None) -> bool:
        if epoch > self.epoch or stands == self.escalation:
            return False
        action = unpack_escalation(self.escalation).action
        return not stands or unpack_escalation(stands).yields_to(action)


class RecoveringStreams(RedisStreams):
    def __init__(
        self, link: RedisLink, space: str, caps: Caps, report_loss: Callable[[str], None]
    ) -> None:
        super().__init__(link, space, caps)
        self._report_loss = report_loss
        self._known: dict[str, _Known] = {}
        self._summary: object = None  # of the index, when it last agreed with `_known`
        self._to_check: list[str] = []

    async def standing(self, stream_id: str) -> StreamState | None:
        standing = await super().standing(stream_id)
        if stream_id in self._known and not (standing and standing.escalation):
            await self._reconcile([stream_id])
            return await super().standing(stream_id)
        return standing

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None:
        stands = await super().escalate(stream, epoch, escalation)
        if len(self._known) < 2 * REMEMBERED:
            with suppress(UnavailableError):  # it is stored, and `recover` will learn of it
                await self._reconcile([stream.id])
        return stands

    async def release(self, stream_id: str, seen: StreamState | None) -> bool:
        released = await super().release(stream_id, seen)
        with suppress(UnavailableError):
            await self._reconcile([stream_id])
        return released

    async def recover(self) -> None:
        index = self._index + "escalated"
        summary = await self._link.each([("ZCARD", index), ("ZREVRANGE", index, 0, 0)])
        if summary != self._summary:
            agreed = await self._follow_index(index)
            self._summary = summary if agreed else None
        self._to_check = self._to_check or list(self._known)
        await self._reconcile(self._to_check[-_CHECKED_IN_TURN:])
        del self._to_check[-_CHECKED_IN_TURN:]

    async def _follow_index(self, index: str) -> bool:
        """Whether the index and `_known` agreed. A ticket can precede its escalation."""
        tickets = {known.ticket for known in self._known.values()}
        listed = set(await self._link.call("ZREVRANGE", index, 0, REMEMBERED - 1))
        await self._reconcile(list({stream_id_of(ticket) for ticket in listed ^ tickets}))
        unlisted = [
            k for k in self._known.values() if k.ticket in tickets and k.ticket not in listed
        ]
        for known in unlisted:
            if len(listed) == REMEMBERED:  # it is merely old
                self._known.pop(known.stream.id, None)
            else:
                await self._announce(unpack_escalation(known.escalation), known.ticket)
        return listed == tickets

    async def _reconcile(self, stream_ids: Sequence[str]) -> None:
        """Learn what stands, forget what was released, and put back the rest."""
        restored = 0
        for start in range(0, len(stream_ids), BATCH):
            ids = stream_ids[start : start + BATCH]
            before = [self._known.get(id_) for id_ in ids]  # or a new one would seem to be lost
            fields = "who", "epoch", "escalation", "ticket"
            rows = await self._link.each([("HMGET", self._stream + id_, *fields) for id_ in ids])
            for id_, known, (who, epoch, escalation, ticket) in zip(ids, before, rows, strict=True):
                if known and known.is_lost(int(epoch or 0), escalation):
                    lost = unpack_escalation(known.escalation)
                    await self._escalate(known.stream, known.epoch, lost, known.ticket)
                    restored += 1
                elif escalation:
                    # Without the end user's id, which may be erased meanwhile.
                    stream = replace(Stream(id_, *orjson.loads(who)), user=None)
                    self._known[id_] = _Known(stream, int(epoch), escalation, ticket)
                elif known and self._known.get(id_) is known:
                    del self._known[id_]
        if restored:
            self._report_loss(f"{restored} escalation{'s' * (restored > 1)}")
