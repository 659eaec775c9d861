"""ASGI middleware: for a caller with the secret, puts the states in front of vLLM's response."""

import asyncio
import hmac
import json
import os
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from persist3_vllm import wire
from persist3_vllm.engine import describe, prove_states
from persist3_vllm.exchange import Exchanges
from persist3_vllm.support import SECRET_VARIABLE, read_secret


class Middleware:
    _info: dict[str, Any]
    _exchanges: Exchanges

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._secret = read_secret(os.environ)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] == "lifespan":
            handler = self._start
        elif scope["type"] == "http":
            handler = self._route(scope)
        await handler(scope, receive, send)

    async def _start(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            engine = scope["app"].state.engine_client
            self._info = describe(engine)
            self._exchanges = Exchanges(engine.output_processor)
            await prove_states(engine, self._exchanges, self._info["depth"], self._info["width"])
        except Exception as error:
            # An exception alone reads as "no lifespan support", and the server would carry on.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        await self._app(scope, receive, send)

    def _route(self, scope: Scope) -> ASGIApp:
        headers = dict(scope["headers"])
        wants_info = scope["path"].removeprefix(scope.get("root_path", "")) == wire.INFO_PATH
        if not wants_info and wire.LAYERS_HEADER not in headers:
            return self._app
        if not hmac.compare_digest(headers.get(wire.SECRET_HEADER, b""), self._secret):
            return _fault(403, "secret", f"X-Persist3-Secret does not match {SECRET_VARIABLE}.")
        if wants_info:
            return JSONResponse(self._info)
        try:
            layers = wire.parse_layers(headers[wire.LAYERS_HEADER], self._info["depth"])
        except ValueError as error:
            return _fault(400, "layers", str(error))
        return _StatesFirst(self._app, self._exchanges, layers)


class _StatesFirst:
    """One response. What vLLM sends is held until the states are out, then passes straight on."""

    def __init__(self, app: ASGIApp, exchanges: Exchanges, layers: list[int]) -> None:
        self._app, self._exchanges, self._layers = app, exchanges, layers
        # Held rather than blocked: a stream starts to generate only once its head has been sent.
        self._held: list[Message] = []
        self._released = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with self._exchanges.open(self._layers) as exchange:
            vllm = asyncio.ensure_future(self._app(scope, receive, self._from_vllm))
            try:
                await asyncio.wait([vllm, exchange.settled], return_when=asyncio.FIRST_COMPLETED)
                if exchange.complete:
                    tokens = list(exchange.prompt_tokens.values())
                    await self._release(wire.states_frame(self._layers, tokens, exchange.states()))
                    await vllm
                elif vllm.done():
                    await vllm
                    await self._without_states()(scope, receive, send)
                else:
                    await _no_states()(scope, receive, send)
            finally:
                vllm.cancel()

    async def _release(self, states: bytes) -> None:
        headers = [(b"content-type", wire.MEDIA_TYPE)]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._flush(states)
        while self._held:
            await self._flush()
        self._released = True

    async def _from_vllm(self, message: Message) -> None:
        self._held.append(message)
        if self._released and message["type"] != "http.response.start":  # its body follows at once
            await self._flush()

    async def _flush(self, first: bytes = b"") -> None:
        """All that is held, in one write: each costs a system call, and wakes the proxy."""
        held, self._held = self._held, []
        pieces, more = [first], True
        for message in held:
            if message["type"] == "http.response.start":
                pieces.append(wire.head_frame(message["status"], message.get("headers", [])))
            else:
                pieces.append(message.get("body", b""))
                more = message.get("more_body", False)
        body = b"".join(pieces)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def _without_states(self) -> Response:
        """vLLM ended before any prefill. Its errors pass on; a success must not."""
        if not self._held:
            return _no_states()
        head, *rest = self._held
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
    return _fault(500, "states", "The request yielded no hidden states. See vLLM's log.")


def _fault(status: int, kind: str, message: str) -> Response:
    """The add-on's own error. The header tells it from vLLM's, which are meant for the client."""
    body = {"error": {"message": message, "type": "persist3_error", "param": None, "code": status}}
    return JSONResponse(body, status, {wire.ERROR_HEADER: kind})
