"""The caller's end of one request: reading its body, answering it, noticing that it left."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Scope, Send

from service.backends.base import Headers
from service.http.budget import Share
from service.http.connection import ARRIVED, LOST
from service.http.events import EventSplitter

JSON = (b"content-type", b"application/json")


class Client:
    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> None:
        self.headers: Headers = scope["headers"]
        self.status = 0  # once it has been sent
        self.left = False
        self._receive, self._send = receive, send
        self._request_id = request_id
        self._lost: asyncio.Future[None] = scope[LOST]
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
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.end(body)

    async def start(self, status: int, headers: Headers) -> None:
        self.status = status
        if all(name != b"x-request-id" for name, _ in headers):
            headers = [*headers, (b"x-request-id", self._request_id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def stream(self, chunks: AsyncIterator[bytes]) -> None:
        """Send whole events only, so that an error event can follow wherever the reply breaks."""
        splitter = EventSplitter()
        async for chunk in chunks:
            if events := splitter.whole(chunk):
                await self._send({"type": "http.response.body", "body": events, "more_body": True})
        await self.end(bytes(splitter.rest))

    async def end(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body})
