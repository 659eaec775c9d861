"""The caller's end of one request: reading its body, answering it, noticing that it left."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Scope, Send

from service.http.budget import Share
from service.http.connection import ABORT, ARRIVED, LOST
from service.http.events import EventSplitter
from service.http.headers import Headers, is_event_stream
from service.http.upstream import PIECE_BYTES

JSON = (b"content-type", b"application/json")
WHOLE_BYTES = 2**17


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> None:
        self.headers: Headers = scope["headers"]
        self.status = 0  # once it has been sent
        self.left = False
        self._receive, self._send = receive, send
        self._request_id = request_id
        self._lost: asyncio.Future[None] = scope[LOST]
        self._abort: Callable[[], None] = scope[ABORT]
        self._in_events = False
        self._arrived = ARRIVED in scope
        self._on_leaving: Callable[[], object] | None = None

    async def read(self, share: Share) -> bytes:
        return await share.read_body(self.headers, self._receive, self._arrived)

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
        await self._start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self._write(body, last=True)

    async def relay(self, status: int, headers: Headers, chunks: AsyncIterator[bytes]) -> None:
        if is_event_stream(headers):
            return await self._relay_events(status, headers, chunks)
        # A short reply goes whole, so that it can still become an error if it is cut short.
        held = b""
        async for chunk in chunks:
            held += chunk
            if len(held) > WHOLE_BYTES:
                break
        else:
            return await self.answer(status, headers, held)
        await self._start(status, headers)
        await self._write(held)
        async for chunk in chunks:
            await self._write(chunk)
        return await self._write(b"", last=True)

    async def break_off(self, error_event: bytes) -> None:
        """End a reply that has begun, in a way that no client takes for a whole one."""
        if self._in_events:
            await self._write(error_event, last=True)
        else:
            self.unwatch()
            self._abort()
            await asyncio.shield(self._lost)

    async def _relay_events(
        self, status: int, headers: Headers, chunks: AsyncIterator[bytes]
    ) -> None:
        """Send whole events only, so that an error event can follow wherever the reply breaks."""
        self._in_events, splitter = True, EventSplitter()
        await self._start(status, headers)
        async for chunk in chunks:
            if events := splitter.whole(chunk):
                await self._write(events)
        await self._write(bytes(splitter.rest), last=True)

    async def _start(self, status: int, headers: Headers) -> None:
        self.status = status
        if all(name != b"x-request-id" for name, _ in headers):
            headers = [*headers, (b"x-request-id", self._request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, body: bytes, last: bool = False) -> None:
        """In pieces, or a slow client's connection would take a copy of it all."""
        for start in range(0, len(body) or 1, PIECE_BYTES):
            end = start + PIECE_BYTES
            more = not last or end < len(body)
            await self._send(
                {"type": "http.response.body", "body": body[start:end], "more_body": more}
            )
