"""The rules that hold for streams on either engine."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence

from service.store.base import (
    CAMPAIGN,
    EVERYONE,
    Escalation,
    Stream,
    StreamState,
    is_shared_window,
    shared_window,
)
from service.store.engine import (
    BATCH,
    FORMAT,
    Caps,
    Counts,
    Database,
    Records,
    Row,
    StreamInfo,
    Streams,
    check_format,
)

_NEW = StreamState()


class Store:
    """A `StreamStore`, with the operator's side. Nothing is opened until the first call."""

    def __init__(
        self,
        spaces: Sequence[Streams],
        records: Records,
        caps: Caps,
        database: Database,
        report_loss: Callable[[str], None],
    ) -> None:
        """`spaces` are the streams of this server's mode, and then those of the other mode."""
        self._streams = streams = spaces[0]
        self._secrets: dict[str, Row] = {}  # the score is when it was made
        self.records = records
        self.report_loss = report_loss
        self.probe = database.probe
        self.room = database.room
        self.risks = database.risks
        self.scrub = database.scrub
        self.close = database.close
        self.append = streams.append
        self.close_conversation = streams.close_conversation
        self.erase_user = streams.erase_user
        self.knows_credential = streams.knows_credential
        self.credentials = streams.credentials
        # This store, and then the same one as a server in the other mode sees it.
        others = (Store([each], records, caps, database, report_loss) for each in spaces[1:])
        self.modes: list[Store] = [self, *others]

    async def secret(self, name: str = "hash key") -> bytes:
        """Made on first use. A store that has lost its data gets the same one back.

        A replica that started on the empty store may have made another. The older one wins.
        """
        while True:
            known = self._secrets.get(name)
            (found,) = await self.records.get("secrets", [name])
            if found:
                check_format(found[0])
                if known and known.value == found:
                    return found[1:]
                made = (await self.records.scores("secrets")).get(name, 0)
                if not known or made <= known.score:
                    self._secrets[name] = Row(name, made, found)
                    return found[1:]
            offer = known or Row(name, time.time(), bytes([FORMAT]) + secrets.token_bytes(32))
            if await self.records.swap("secrets", found, offer) and known:
                self.report_loss(f"the {name}")

    async def recover(self) -> None:
        """Put back the secrets and escalations that were lost. For about once a second."""
        for name in list(self._secrets):
            await self.secret(name)
        for mode in self.modes:
            await mode._streams.recover()

    async def standing(self, stream: Stream) -> tuple[Stream, StreamState]:
        standing = await self._streams.standing(stream.id)
        if standing is None:
            if stream.id == stream.credential or await self._streams.has_room(stream.credential):
                return stream, _NEW
            own = Stream(stream.credential, stream.credential, personal=False)
            return await self.standing(own)
        if standing.escalation and _expired(standing.escalation):
            await self._release(stream, standing)
            return await self.standing(stream)
        return stream, standing

    async def escalate(
        self, stream: Stream, epoch: int | None, escalation: Escalation
    ) -> Escalation | None:
        if epoch is None:  # the caller has not seen the standing, which may have expired
            await self._expire()
        return await self._streams.escalate(stream, epoch, escalation)

    async def campaigns(self) -> Sequence[tuple[Stream, Escalation]]:
        return [
            (info.stream, escalation)
            for info in await self._streams.page("campaigns", 0, BATCH)
            if (escalation := info.standing.escalation) and not _expired(escalation)
        ]

    async def stream(self, stream_id: str) -> StreamInfo | None:
        return (await self.many([stream_id])).get(stream_id)

    async def many(self, stream_ids: Sequence[str]) -> dict[str, StreamInfo]:
        """Those that exist, by id, in the order given."""
        wanted = [key for key in dict.fromkeys(stream_ids) if not is_shared_window(key)]
        found: dict[str, StreamInfo] = {}
        for start in range(0, len(wanted), BATCH):
            for info in await self._streams.many(wanted[start : start + BATCH]):
                found[info.stream.id] = info
        escalations = (info.standing.escalation for info in found.values())
        if any(map(_expired, filter(None, escalations))) and await self._expire():
            return await self.many(wanted)
        return {key: found[key] for key in wanted if key in found}

    async def of_credential(self, credential: str) -> list[str]:
        """The ids of its streams, the one seen last first. Reads through all streams."""
        seen = await self._streams.seen_under(credential)
        return sorted(seen, key=seen.__getitem__, reverse=True)

    async def touch(self, times: Mapping[str, float]) -> None:
        """Note when these streams last sent a request that left nothing in a window."""
        pairs = list(times.items())
        for start in range(0, len(pairs), BATCH):
            await self._streams.touch(pairs[start : start + BATCH])

    async def streams(self, escalated: bool, offset: int = 0, limit: int = 100) -> list[StreamInfo]:
        """The latest escalations, or the streams seen last."""
        await self._expire()
        return await self._streams.page("escalated" if escalated else "seen", offset, limit)

    async def counts(self) -> Counts:
        await self._expire()
        return await self._streams.counts()

    async def release(self, stream_id: str, seen: StreamState | None = None) -> StreamInfo | None:
        """Clear the escalation, windows and closed conversations, and return what there was.

        Given what the operator has `seen`, it releases nothing newer, and returns None instead.
        """
        info = await self.stream(stream_id)
        return info if info and await self._release(info.stream, seen) else None

    async def sweep(self) -> None:
        """Housekeeping, for about once a minute."""
        await self._expire()
        while await self._streams.sweep():
            pass

    async def _release(self, stream: Stream, seen: StreamState | None) -> bool:
        if stream.id.startswith(CAMPAIGN):
            # Both hold its prompts, and either would raise the alarm again at once.
            for scope in {stream.credential, EVERYONE}:
                await self._streams.clear_windows(shared_window(scope).id)
        return await self._streams.release(stream.id, seen)

    async def _expire(self) -> bool:
        """An expiry is a release: with its window intact, the stream would alarm again.

        Returns whether any was due.
        """
        limit = 1  # as a rule, nothing is due
        while due := [
            info
            for info in await self._streams.page("expiring", 0, limit)
            if info.standing.escalation and _expired(info.standing.escalation)
        ]:
            for info in due:
                await self._release(info.stream, info.standing)
            limit = BATCH
        return limit == BATCH


def _expired(escalation: Escalation) -> bool:
    return escalation.expires is not None and escalation.expires <= time.time()
