"""ASGI middleware: for a caller with the secret, puts the states in front of vLLM's response."""

import hmac
import os

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from persist3_vllm import wire
from persist3_vllm.engine import Engine
from persist3_vllm.marks import STATES
from persist3_vllm.response import StatesFirst, fault
from persist3_vllm.support import SECRET_VARIABLE, read_secret


class Middleware:
    _engine: Engine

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
            self._engine = Engine(scope["app"].state.engine_client)
            await self._engine.start(self._secret)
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
            return fault(403, "secret", f"X-Persist3-Secret does not match {SECRET_VARIABLE}.")
        if wants_info:
            return JSONResponse(self._engine.info)
        if wire.WEIGHTS_HEADER in headers:
            return self._take_weights
        return self._reading(headers)

    def _reading(self, headers: dict[bytes, bytes]) -> ASGIApp:
        info = self._engine.info
        try:
            layers = wire.parse_layers(headers[wire.LAYERS_HEADER], info["layers"])
        except ValueError as error:
            return fault(400, "layers", str(error))
        heads, row_bytes = "", 0
        if wire.TOKENS_HEADER in headers:
            layer, _, heads = headers[wire.TOKENS_HEADER].decode("latin-1").partition(" ")
            if layer != str(info["token_layer"]):
                return fault(400, "layers", f"Tokens are read at layer {info['token_layer']}.")
            if heads != STATES and heads not in self._engine.heads:
                return fault(409, "heads", "Send the request again, with these heads' weights.")
            row_bytes = info["width"] if heads == STATES else 4 * self._engine.heads[heads]
        reply = wire.REPLY_HEADER in headers and heads not in ("", STATES)
        wanted = wire.Wanted(layers, heads, row_bytes, reply, wire.RECOMPUTE_HEADER in headers)
        return StatesFirst(self._app, self._engine, wanted)

    async def _take_weights(self, scope: Scope, receive: Receive, send: Send) -> None:
        """They come in front of a request's body, since a load balancer could part the two."""
        headers, whole = dict(scope["headers"]), await Request(scope, receive).body()
        try:
            size = int(headers[wire.WEIGHTS_HEADER])
            await self._engine.add_heads(whole[:size])
        except ValueError as error:
            return await fault(400, "weights", str(error))(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": whole[size:]}]

        async def receive_rest() -> Message:
            return unread.pop() if unread else await receive()

        others = [pair for pair in scope["headers"] if pair[0] != b"content-length"]
        scope = {**scope, "headers": [*others, (b"content-length", b"%d" % (len(whole) - size))]}
        return await self._reading(headers)(scope, receive_rest, send)
