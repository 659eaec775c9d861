"""The caller's end of one request: reading its body, answering it, noticing that it left."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext

from starlette.types import Receive, Scope, Send

from service.backends.base import Headers
from service.dialects.json_body import MAX_VALUES
from service.errors import BadRequestError
from service.http.connection import ARRIVED, LOST
from service.offload import offload
from service.pipeline.identity import single_header
from service.pipeline.record import Record
from service.settings import Settings

JSON = (b"content-type", b"application/json")
# Parsed, a JSON value takes about this much memory, however short it is.
_VALUE_BYTES = 64
_WEIGHED_FROM = 2**13  # bytes
_NO_DEADLINE = nullcontext()  # most bodies come with their head, and a timer is not free
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class Budget:
    """What all of one worker's requests may hold together."""

    def __init__(self) -> None:
        self.requests = 0
        self.bytes = 0


def overloaded() -> BadRequestError:
    return BadRequestError("The server is at its limit. Try again shortly.", "overloaded", 429)


async def read_body(
    headers: Headers,
    receive: Receive,
    settings: Settings,
    hold: Callable[[int], None] = lambda size: None,
    arrived: bool = False,
) -> bytes:
    if single_header(headers, b"content-encoding").lower() not in (b"", b"identity"):
        raise BadRequestError("A compressed body is not supported.", "unsupported_encoding", 415)
    declared, most = int(single_header(headers, b"content-length") or 0), settings.limits.body_bytes
    chunks, size = [], 0
    try:
        async with _NO_DEADLINE if arrived else asyncio.timeout(settings.deadlines.client):
            while max(declared, size) <= most:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise BadRequestError("The request was cut short.")
                chunks.append(message["body"])
                size += len(chunks[-1])
                hold(len(chunks[-1]))
                if size <= most and not message["more_body"]:
                    return b"".join(chunks)
    except TimeoutError:
        raise BadRequestError("The request took too long to arrive.", "timeout", 408) from None
    raise BadRequestError(f"The body is larger than {most} bytes.", "body_too_large", 413)


class Client:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, record: Record, settings: Settings
    ) -> None:
        self.headers: Headers = scope["headers"]
        self.answered = False  # the status has been sent
        self.left = False
        self.held = 0  # bytes of the shared budget
        self._receive, self._send = receive, send
        self._record = record
        self._settings = settings
        self._lost: asyncio.Future[None] = scope[LOST]
        self._arrived = ARRIVED in scope
        self._on_leaving: Callable[[], object] | None = None

    async def read(self, budget: Budget) -> bytes:
        limits = self._settings.limits

        def hold(size: int) -> None:
            self.held += size
            budget.bytes += size
            # A few huge bodies must not shut out the usual ones, nor a request shut out itself.
            fair_share = limits.buffered_bytes // limits.requests
            if budget.bytes > limits.buffered_bytes and fair_share < self.held < budget.bytes:
                raise overloaded()

        raw = await read_body(self.headers, self._receive, self._settings, hold, self._arrived)
        if len(raw) > _WEIGHED_FROM:
            values = await offload(len(raw), lambda: sum([raw.count(mark) for mark in b"{[,"]))
            hold(_VALUE_BYTES * min(values, MAX_VALUES))
        return raw

    def watch(self, on_leaving: Callable[[], object]) -> None:
        """Call back if the client hangs up, or is dropped because it stopped reading."""
        self._on_leaving = on_leaving
        self._lost.add_done_callback(self._leave)

    def unwatch(self) -> None:
        self._on_leaving = None
        self._lost.remove_done_callback(self._leave)

    def _leave(self, _: object) -> None:
        if self._on_leaving:  # a call that was already on its way cannot be taken back
            self.left = True
            self._on_leaving()

    async def answer(self, status: int, headers: Headers, body: bytes) -> None:
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.end(body)

    async def start(self, status: int, headers: Headers) -> None:
        self.answered, self._record.status = True, status
        if all(name != b"x-request-id" for name, _ in headers):
            headers = [*headers, (b"x-request-id", self._record.id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def stream(self, chunks: AsyncIterator[bytes]) -> None:
        """Send whole events only, so that an error event can follow wherever the reply breaks."""
        pending = bytearray()
        async for chunk in chunks:
            if pending or not chunk.endswith(_EVENT_ENDS):
                searched = max(len(pending) - 3, 0)
                pending += chunk
                found = [(pending.rfind(end, searched), len(end)) for end in _EVENT_ENDS]
                cut = max((at + size for at, size in found if at >= 0), default=0)
                if not cut:
                    continue
                chunk = bytes(pending[:cut])
                del pending[:cut]
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
        await self.end(bytes(pending))

    async def end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})
