"""The rules that hold for streams on either engine."""

import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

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
        streams: Streams,
        records: Records,
        caps: Caps,
        close: Callable[[], Awaitable[None]],
    ) -> None:
        self._streams = streams
        self._caps = caps
        self._secrets: dict[str, bytes] = {}
        self.records = records
        self.close = close
        self.append = streams.append
        self.close_conversation = streams.close_conversation
        self.erase_user = streams.erase_user
        self.knows_credential = streams.knows_credential

    async def secret(self, name: str = "hash key") -> bytes:
        """Made on first use. A store that has lost its data gets the same one back."""
        while True:
            (found,) = await self.records.get("secrets", [name])
            if found:
                check_format(found[0])
                self._secrets[name] = found[1:]
                return found[1:]
            offer = bytes([FORMAT]) + (self._secrets.get(name) or secrets.token_bytes(32))
            await self.records.swap("secrets", None, Row(name, 0, offer))

    async def standing(self, stream: Stream) -> tuple[Stream, StreamState]:
        standing = await self._streams.standing(stream.id)
        if standing is None:
            if stream.id == stream.credential or await self._streams.has_room(stream.credential):
                return stream, _NEW
            own = Stream(stream.credential, stream.credential, self._caps.personal_keys)
            return await self.standing(own)
        if standing.escalation and _expired(standing.escalation):
            await self._release(stream, standing.epoch)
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
        return None if is_shared_window(stream_id) else await self._streams.get(stream_id)

    async def streams(self, escalated: bool, offset: int = 0, limit: int = 100) -> list[StreamInfo]:
        """The latest escalations, or the streams seen last."""
        await self._expire()
        return await self._streams.page("escalated" if escalated else "seen", offset, limit)

    async def counts(self) -> Counts:
        await self._expire()
        return await self._streams.counts()

    async def release(self, stream_id: str) -> StreamInfo | None:
        """Clear the escalation, windows and closed conversations. Returns what there was."""
        info = await self.stream(stream_id)
        if info:
            await self._release(info.stream, None)
        return info

    async def sweep(self) -> None:
        """Housekeeping, for about once a minute."""
        for name in list(self._secrets):
            await self.secret(name)
        await self._expire()
        while await self._streams.sweep():
            pass

    async def _release(self, stream: Stream, epoch: int | None) -> None:
        if stream.id.startswith(CAMPAIGN):
            # Both hold its prompts, and either would raise the alarm again at once.
            for scope in {stream.credential, EVERYONE}:
                await self._streams.clear_windows(shared_window(scope).id)
        await self._streams.release(stream.id, epoch)

    async def _expire(self) -> None:
        """An expiry is a release: with its window intact, the stream would alarm again."""
        limit = 1  # as a rule, nothing is due
        while due := [
            info
            for info in await self._streams.page("expiring", 0, limit)
            if info.standing.escalation and _expired(info.standing.escalation)
        ]:
            for info in due:
                await self._release(info.stream, info.standing.epoch)
            limit = BATCH


def _expired(escalation: Escalation) -> bool:
    return escalation.expires is not None and escalation.expires <= time.time()
