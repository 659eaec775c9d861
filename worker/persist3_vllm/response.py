"""One response. What vLLM sends is held until the states are out, and then passes straight on."""

import asyncio
import json
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from persist3_vllm import wire
from persist3_vllm.engine import Engine
from persist3_vllm.exchange import Exchange

# Scores leave with vLLM's next bytes. Where it sends none, as for an unstreamed reply, they leave
# when this many frames wait.
_FRAMES_AT_ONCE = 8


class StatesFirst:
    def __init__(self, app: ASGIApp, engine: Engine, wanted: wire.Wanted) -> None:
        self._app, self._engine, self._wanted = app, engine, wanted
        # Held rather than blocked: a stream starts to generate only once its head has been sent.
        self._held: list[Message | bytes] = []
        self._released = False
        self._writing = asyncio.Lock()
        self._due = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with self._engine.exchanges.open(Exchange(self._wanted, self._on_tokens)) as exchange:
            settled: asyncio.Future[Any] = exchange.settled
            vllm = asyncio.ensure_future(self._app(scope, receive, self._from_vllm))
            scores = asyncio.ensure_future(self._flush_when_due())
            try:
                await asyncio.wait([vllm, settled], return_when=asyncio.FIRST_COMPLETED)
                if not settled.done():
                    await vllm
                    await self._without_states()(scope, receive, send)
                elif settled.result():
                    await self._release(exchange)
                    await vllm
                else:
                    vllm.cancel()
                    await _no_states()(scope, receive, send)
            finally:
                vllm.cancel()
                scores.cancel()

    async def _release(self, exchange: Exchange) -> None:
        info, headers = self._engine.info, [(b"content-type", wire.MEDIA_TYPE)]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        frames = wire.prompt_frames(self._wanted, exchange.prompts, info["width"], info["dtype"])
        self._held.insert(0, frames)
        self._released = True
        await self._flush()

    def _on_tokens(self, frame: bytes) -> None:
        self._held.append(frame)
        if self._released and len(self._held) >= _FRAMES_AT_ONCE:
            self._due.set()

    async def _flush_when_due(self) -> None:
        while await self._due.wait():
            self._due.clear()
            await self._flush()

    async def _from_vllm(self, message: Message) -> None:
        self._held.append(message)
        if self._released and message["type"] != "http.response.start":  # its body follows at once
            await self._flush()

    async def _flush(self) -> None:
        """All that is held, in one write: each costs a system call, and wakes the proxy."""
        async with self._writing:
            held, self._held = self._held, []
            pieces, more = [], True
            for each in held:
                if isinstance(each, bytes):
                    pieces.append(each)
                elif each["type"] == "http.response.start":
                    pieces.append(wire.head_frame(each["status"], each.get("headers", [])))
                else:
                    body, more = each.get("body", b""), each.get("more_body", False)
                    pieces.append(wire.body_frame(body) if self._wanted.reply else body)
            if pieces:
                self._released = more  # nothing may follow the end
                body = b"".join(pieces)
                await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def _without_states(self) -> Response:
        """vLLM ended before any prefill. Its errors pass on; a success must not."""
        messages = [each for each in self._held if not isinstance(each, bytes)]
        if not messages:
            return _no_states()
        head, *rest = messages
        body = b"".join(message.get("body", b"") for message in rest)
        if head["status"] < 400:
            return _error_in_stream(body) or _no_states()
        response = Response(body, head["status"])
        response.raw_headers = list(head.get("headers", []))
        return response


def _error_in_stream(body: bytes) -> Response | None:
    """A stream that vLLM turns down after sending its 200 carries the error as an event."""
    for line in body.splitlines():
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if isinstance(error := event.get("error"), dict):
                code: Any = error.get("code")
                return JSONResponse(event, code if code in range(400, 600) else 500)
    return None


def _no_states() -> Response:
    return fault(500, "states", "The request yielded no hidden states. See vLLM's log.")


def fault(status: int, kind: str, message: str) -> Response:
    """The add-on's own error. The header tells it from vLLM's, which are meant for the client."""
    body = {"error": {"message": message, "type": "persist3_error", "param": None, "code": status}}
    return JSONResponse(body, status, {wire.ERROR_HEADER: kind})
