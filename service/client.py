"""The caller's end of one request: reading its body, answering it, noticing that it left."""

import asyncio
from collections.abc import AsyncIterator, Callable

from starlette.types import Receive, Scope, Send

from service.backends.base import Headers
from service.errors import BadRequestError
from service.identity import single_header
from service.record import Record
from service.settings import Settings

JSON = (b"content-type", b"application/json")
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
) -> bytes:
    if single_header(headers, b"content-encoding").lower() not in (b"", b"identity"):
        raise BadRequestError("A compressed body is not supported.", "unsupported_encoding", 415)
    declared, most = int(single_header(headers, b"content-length") or 0), settings.limits.body_bytes
    chunks, size = [], 0
    try:
        async with asyncio.timeout(settings.deadlines.client):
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
        self._watcher: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._sends = 0  # odd during a send

    async def read(self, budget: Budget) -> bytes:
        def hold(size: int) -> None:
            self.held += size
            budget.bytes += size
            if budget.bytes > self._settings.limits.buffered_bytes:
                raise overloaded()

        return await read_body(self.headers, self._receive, self._settings, hold)

    def watch(self, on_leaving: Callable[[], object]) -> None:
        """Call back if the client hangs up, or stops reading its reply."""

        def leave() -> None:
            self.left = True
            on_leaving()

        async def wait() -> None:
            await self._receive()
            leave()

        def look(sends: int) -> None:
            if sends == self._sends and sends % 2:
                leave()
            else:
                self._timer = loop.call_later(self._settings.deadlines.client, look, self._sends)

        loop = asyncio.get_running_loop()
        self._watcher = loop.create_task(wait())
        look(-1)

    def unwatch(self) -> None:
        if self._watcher and self._timer:
            self._watcher.cancel()
            self._timer.cancel()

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
            self._sends += 1
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._sends += 1
        await self.end(bytes(pending))

    async def end(self, body: bytes) -> None:
        self._sends += 1
        await self._send({"type": "http.response.body", "body": body})
        self.unwatch()  # the server reports the end of a response as a disconnect
