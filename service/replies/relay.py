"""A reply whose bytes leave only once the guards have passed them."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from detector.heads.heads import REPLY
from guards.base import Verdict
from guards.runner import ActiveGuard
from service.backends.base import Reply, Written
from service.dialects.base import Call
from service.dialects.fields import unsupported
from service.dialects.refusal import refusal
from service.dialects.reply_text import UnreadableError
from service.errors import BadRequestError, UnavailableError
from service.http.events import EventSplitter, event_payload, parse_payload
from service.http.headers import Headers, is_event_stream
from service.pipeline.mode import Mode
from service.replies.inspection import Inspection
from service.replies.sent import SentEvents
from service.settings import Settings

MOST_HELD_BYTES = 64 * 2**20
_COPIES = 3  # about how often a held byte or a read character is in memory: raw, parsed, in windows
_ID_HEADERS = (b"x-request-id", b"request-id")
# Each asks for the reply in a form that no guard reads.
_OTHER_FORMS = (
    "return_token_ids",
    "return_tokens_as_token_ids",
    "enable_response_messages",
    "audio",
)


def require_readable_reply(call: Call, guards: Sequence[ActiveGuard], mode: Mode) -> None:
    if any(map(mode.holds_reply, guards)):
        for key in _OTHER_FORMS:
            if call.body.get(key):
                raise unsupported(key, "replies are checked, and can be read only as text")


class _HaltedError(Exception):
    """Ends the wait for a head or a chunk, which for an unstreamed reply lasts to its end."""


class CheckedReply:
    """Guards that can block hold text back. The others' models run only in `settle`."""

    def __init__(
        self,
        reply: Reply,
        call: Call,
        request_id: str,
        guards: Sequence[ActiveGuard],
        settings: Settings,
        on_block: Callable[[int], Awaitable[None]] | None = None,
        count: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_block` gets the prompt's place, before the first byte of a refusal leaves.

        `count` is told of each further byte of memory that the reply takes, and may refuse it.
        """
        self._reply, self._call, self._request_id = reply, call, request_id
        self._refusal = settings.refusal
        self._on_block = on_block
        mode, window = Mode.of(settings), settings.guards.reply_window
        self._holding = Inspection([g for g in guards if mode.holds_reply(g)], window, call)
        self._observing = Inspection([g for g in guards if not mode.holds_reply(g)], window, call)
        self._fail_closed = self._holding.active and not mode.lenient
        self._reads_text = self._holding.reads_text or self._observing.reads_text
        self._reader = call.dialect.reply_reader()
        self._sent = SentEvents(call.dialect.ending(call, request_id))
        self._unreadable = False
        self._chunks = reply.body()
        self._streamed = False
        self._refused = b""  # the body, if it was blocked before its head left
        self._count = count
        self._counted = self._characters = 0
        self._held: deque[bytes] = deque()
        self._held_bytes = 0
        self._events = 0

    @property
    def blocked(self) -> str | None:
        """The offending text. In shadow mode: what would have been blocked."""
        return self._observing.blocked if self._holding.blocked is None else self._holding.blocked

    @property
    def prompt(self) -> int:
        """Which of the call's prompts had the reply that a guard objected to."""
        return (
            (self._observing.prompt or 0) if self._holding.prompt is None else self._holding.prompt
        )

    @property
    def failed(self) -> bool:
        return self._unreadable or self._holding.failed or self._observing.failed

    @property
    def verdicts(self) -> list[Verdict]:
        return [
            replace(verdict, outcome="failed")
            if self._unreadable
            and verdict.guard != REPLY
            and verdict.outcome in ("passed", "skipped")
            else verdict
            for verdict in self._holding.verdicts + self._observing.verdicts
        ]

    def hear(self, written: Written) -> None:
        """The listener for a `ScoredReply`."""
        self._observing.hear(written, self._events)
        self._holding.hear(written, self._events)
        if self._holding.blocked is not None:
            raise _HaltedError
        self._require_verdicts()

    async def head(self) -> tuple[int, Headers]:
        with suppress(_HaltedError):
            status, headers = await self._reply.head()
            if not 200 <= status < 300:
                return status, headers
            self._streamed = is_event_stream(headers)
            if not self._streamed:
                await self._read_whole()
        if self._holding.blocked is not None:
            await self._block()
            status, headers, self._refused = refusal(self._call, self._request_id, self._refusal)
            return status, headers
        kept = [header for header in headers if header[0] != b"content-length"]
        if self._streamed and self._holding.active:
            # It may yet end in a refusal, which the operator looks up by our id.
            kept = [header for header in kept if header[0] not in _ID_HEADERS]
            kept.append((b"request-id", self._request_id.encode()))
        return status, kept

    def body(self) -> AsyncIterator[bytes]:
        return self._stream() if self._streamed else self._rest()

    def close(self) -> None:
        self._reply.close()

    async def settle(self) -> None:
        """Run the guards that hold nothing back. Call it once the client has been served."""
        self._observing.end()
        await self._observing.judge(stop_at_failure=True)

    async def _read_whole(self) -> None:
        async for chunk in self._chunks:
            self._held.append(chunk)
            self._held_bytes += len(chunk)
            if not self._has_room():
                return
        if self._reads_text:
            self._read(b"".join(self._held), parse_payload)
        if self._has_room():
            await self._end()

    async def _rest(self) -> AsyncIterator[bytes]:
        """What is held, and then whatever has not been read."""
        if self._refused:
            yield self._refused
            return
        while self._held:
            yield self._held.popleft()
        async for chunk in self._chunks:
            yield chunk

    async def _stream(self) -> AsyncIterator[bytes]:
        splitter = EventSplitter()
        with suppress(_HaltedError):
            async for chunk in self._chunks:
                for event in splitter.feed(chunk):
                    self._hold(event)
                if not self._has_room(len(splitter.rest)):
                    yield self._release(None) + splitter.rest
                    async for unchecked in self._chunks:
                        yield unchecked
                    return
                if self._holding.due:
                    await self._judge()
                if self._holding.blocked is not None:
                    break
                if passed := self._release(self._holding.held_from):
                    yield passed
            else:
                if splitter.rest:
                    self._hold(bytes(splitter.rest))
                await self._end()
        if self._holding.blocked is not None:
            await self._block()
            yield self._sent.refusal(self._refusal.message)
        elif self._held:
            yield self._release(None)

    def _hold(self, event: bytes) -> None:
        if self._reads_text:
            self._read(event, event_payload)
        self._held.append(event)
        self._held_bytes += len(event)
        self._events += 1

    def _release(self, held_from: int | None) -> bytes:
        passed = []
        for _ in range(len(self._held) - (0 if held_from is None else self._events - held_from)):
            passed.append(self._held.popleft())
            if self._holding.active:
                self._sent.add(passed[-1])
        released = b"".join(passed)
        self._held_bytes -= len(released)
        return released

    def _read(self, raw: bytes, parse: Callable[[bytes], Any]) -> None:
        try:
            payload = parse(raw)
            pieces = self._reader.read(payload) if payload is not None else None
        except UnreadableError as error:
            self._cannot_read(str(error))
            return
        for _, text in pieces or ():
            self._characters += len(text)
        if pieces and self._holding.reads_text:
            self._holding.feed(pieces, self._events)
        if pieces and self._observing.reads_text:
            self._observing.feed(pieces, self._events)

    def _cannot_read(self, why: str) -> None:
        self._unreadable = True
        if self._fail_closed and self._holding.reads_text and self._holding.blocked is None:
            self.close()
            raise UnavailableError("upstream", f"The reply cannot be checked: {why}.")

    def _has_room(self, unsplit: int = 0) -> bool:
        """Without room, a reply fails if a guard could block it, and otherwise goes unchecked."""
        held = self._held_bytes + unsplit
        try:
            if held > MOST_HELD_BYTES:
                raise UnavailableError("upstream", "The reply is too large to hold for its checks.")
            taken = _COPIES * (held + self._characters) + self._sent.unread_bytes
            if (more := taken - self._counted) > 0:
                self._counted += more
                self._count(more)
        except UnavailableError, BadRequestError:
            self._unreadable = True
            if not self._holding.active:
                return False
            self.close()
            raise
        return True

    async def _end(self) -> None:
        self._observing.end_tokens()
        self._holding.end_tokens()
        self._holding.end()
        await self._judge()

    async def _judge(self) -> None:
        await self._holding.judge(self._fail_closed)
        self._require_verdicts()

    def _require_verdicts(self) -> None:
        if self._holding.failed and self._fail_closed and self._holding.blocked is None:
            self.close()
            raise UnavailableError("guard", "A reply guard failed.")

    async def _block(self) -> None:
        self.close()
        if self._on_block:
            await self._on_block(self.prompt)
