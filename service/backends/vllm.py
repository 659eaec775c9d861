"""The production back end: vLLM with our add-on, whose scores come ahead of the reply."""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from typing import ClassVar, NamedTuple

import numpy as np
import orjson
from cachetools import LRUCache
from pydantic import BaseModel, PositiveInt, ValidationError

from detector.heads.heads import Heads
from detector.states import States, Taps, TokenMap
from detector.training import layers_at
from guards.conversation import Conversation
from service.backends import frames, vllm_api
from service.backends.alignment import aligned
from service.backends.base import Exchange, Headers, ModelInfo
from service.backends.vllm_reply import FramedReply, ScoredFramedReply
from service.dialects import prompt
from service.dialects.base import Call
from service.errors import SetupError, UnavailableError
from service.http.upstream import NETWORK_ERRORS, HttpReply, Upstream, unreachable
from service.offload import offload
from service.settings import Settings

_NO_ADDON = (
    "The server at {} runs without the persist3 add-on. Install it there, and start vLLM with "
    "`--worker-cls persist3_vllm.Worker --middleware persist3_vllm.Middleware`."
)
_WRONG_SECRET = "The add-on refuses our secret. Give both sides the same PERSIST3_WORKER_SECRET."
_OLD_ADDON = "The add-on reads only the last token. Install the one that comes with this release."
_COVERED = (*prompt.MEDIA, *prompt.TEXT_IN_OTHER_FORMS)
_ADDON_FAULTS = {"secret": _WRONG_SECRET, "layers": "The served model lacks the bundle's layers."}
_STATES = "states"
_LONG = 2**14  # characters. The states of all tokens of a longer prompt take tens of megabytes.


class Addon(BaseModel):
    """What the add-on says of itself and its model."""

    addon_version: str
    vllm_version: str
    depth: PositiveInt
    width: PositiveInt
    token_layer: PositiveInt | None = None  # the add-on 0.1.0 reads the last token alone
    recomputes: str = ""  # why scored requests get nothing from the prefix cache


class _Scoring(NamedTuple):
    """How the add-on is asked for a `TokenMap`'s values."""

    name: str
    weights: bytes
    columns: int  # of heads; those of states are as many as the model is wide

    @classmethod
    def of(cls, values: TokenMap) -> _Scoring:
        if not isinstance(values, Heads):
            return cls(_STATES, b"", 0)
        arrays = values.pack().arrays
        weights = np.vstack([arrays["weights"], arrays["offsets"]]).astype("<f4").tobytes()
        return cls(hashlib.sha256(weights).hexdigest()[:32], weights, len(values.heads))


class VllmBackend:
    name: ClassVar = "vllm"
    embedded: ClassVar = False
    every_token = False

    def __init__(self, settings: Settings, model: str) -> None:
        if not settings.worker_secret:
            raise SetupError("Set PERSIST3_WORKER_SECRET to the value that vLLM was started with.")
        assert settings.upstream
        self._server = Upstream(settings.upstream, settings)
        self._secret = {"x-persist3-secret": settings.worker_secret.get_secret_value()}
        self._deadline = settings.deadlines.states
        self._scorings: LRUCache[str, _Scoring] = LRUCache(64)
        self._reading_long = asyncio.Lock()

    def reads(self, unread: str) -> bool:
        return unread in _COVERED

    async def describe(self, model: str | None) -> ModelInfo:
        name = (await vllm_api.find_model(self._server, model))["id"]
        addon = await self.addon()
        # Every layer of every prompt would take a calibration tens of gigabytes.
        layers = layers_at(range(1, addon.depth + 1), range(1, 9))
        self.every_token = addon.token_layer is not None
        if addon.token_layer:
            layers = (*(layer for layer in layers if layer < addon.token_layer), addon.token_layer)
        return ModelInfo(name, addon.depth, addon.width, layers)

    async def addon(self) -> Addon:
        status, info = await self._server.json("/persist3/info", extra=self._secret)
        if status == 403:
            raise SetupError(_WRONG_SECRET)
        if status >= 500:
            raise vllm_api.turned_down(self._server, status, info)
        if not isinstance(info, dict) or "addon_version" not in info:
            raise SetupError(_NO_ADDON.format(self._server.root))
        with suppress(ValidationError):
            if info.get("format") == frames.FORMAT:
                return Addon.model_validate(info)
        raise SetupError(
            f"The add-on {info['addon_version']} does not speak format {frames.FORMAT}. "
            "Install the one that comes with this release of persist3."
        )

    async def read(self, model: str, conversations: Sequence[Conversation], taps: Taps) -> States:
        async def read_one(conversation: Conversation) -> States:
            path, body = vllm_api.one_token_request(model, conversation)
            own = self._server.own_headers
            long = taps.tokens and sum(map(len, conversation.texts())) > _LONG
            async with self._reading_long if long else nullcontext():
                exchange = await self._ask(path, orjson.dumps(body), own, taps, [conversation])
                return await self._drain(exchange)  # which keeps the connection for the next

        return await vllm_api.read_each(read_one, conversations)

    async def peek(self, call: Call, headers: Headers, taps: Taps) -> States:
        own = self._server.own_headers
        exchange = await self._ask(call.dialect.path, call.raw, own, taps, call.conversations)
        if exchange.states is None:
            return await self._drain(exchange)
        exchange.reply.close()  # stops the generation, as a refusal does
        return exchange.states

    async def open(self, call: Call, headers: Headers, taps: Taps, request_id: str) -> Exchange:
        asking = self._ask(call.dialect.path, call.raw, headers, taps, call.conversations)
        return await vllm_api.states_within(self._deadline, asking)

    async def close(self) -> None:
        await self._server.close()

    async def _drain(self, exchange: Exchange) -> States:
        """Read a request of our own to its end. Raises if vLLM turned it down."""
        with closing(exchange.reply) as reply:
            status, _ = await reply.head()
            answer = b"".join([chunk async for chunk in reply.body()])
        if exchange.states is None:
            raise vllm_api.turned_down(self._server, status, answer)
        return exchange.states

    async def _ask(
        self,
        path: str,
        body: bytes,
        headers: Headers,
        taps: Taps,
        conversations: Sequence[Conversation],
    ) -> Exchange:
        reply = await self._send(path, body, headers, taps)
        response = reply.response
        try:
            if response.headers.get("content-type") == frames.MEDIA_TYPE:
                return await self._exchange(reply, taps, conversations)
            if fault := response.headers.get("x-persist3-error"):
                why = _ADDON_FAULTS.get(fault, "The add-on got no states. vLLM's log says why.")
                raise UnavailableError("states", why)
            if response.status < 400:
                raise UnavailableError("states", _NO_ADDON.format(self._server.root))
            return Exchange(None, reply)
        except BaseException as error:
            reply.close()
            if isinstance(error, NETWORK_ERRORS):
                raise unreachable(error) from None
            raise

    async def _send(self, path: str, body: bytes, headers: Headers, taps: Taps) -> HttpReply:
        """Again if the add-on lacks the heads, and again if it lacks a cached token's values."""
        asking = self._secret | {"x-persist3-layers": ",".join(map(str, taps.layers))}
        weights = b""
        if taps.tokens:
            scoring = self._scoring(taps.tokens)
            weights, (layer,) = scoring.weights, taps.tokens.layers
            asking["x-persist3-tokens"] = f"{layer} {scoring.name}"
            if taps.reply:
                asking["x-persist3-reply"] = "1"
        remedies = {
            "heads": ({"x-persist3-weights": str(len(weights))}, weights),
            "states": ({"x-persist3-recompute": "1"}, b""),
        }
        while True:
            reply = await self._server.send(path, body, headers, asking)
            remedy = remedies.pop(reply.response.headers.get("x-persist3-error", ""), None)
            if remedy is None:
                return reply
            reply.close()
            asking, body = asking | remedy[0], remedy[1] + body

    async def _exchange(
        self, reply: HttpReply, taps: Taps, conversations: Sequence[Conversation]
    ) -> Exchange:
        response = reply.response
        states = await frames.read_states(response.content, taps.layers, len(conversations))
        if taps.tokens is None:
            return Exchange(states, FramedReply(response))
        if not self.every_token:
            raise UnavailableError("states", _OLD_ADDON)
        name, _, columns = self._scoring(taps.tokens)
        row = np.dtype(("<f4", (columns,)) if columns else ("i1", (states.width,)))
        found = [await frames.read_tokens(response.content, name, row) for _ in conversations]
        tokens = await offload(
            sum(len(each.text) for each in found),
            lambda: [aligned(c, *own) for c, own in zip(conversations, found, strict=True)],
        )
        if not (taps.reply and columns):
            return Exchange(states.with_tokens(tokens), FramedReply(response))
        scored = ScoredFramedReply(response, columns)
        return Exchange(states.with_tokens(tokens), scored, scored)

    def _scoring(self, values: TokenMap) -> _Scoring:
        if values.id not in self._scorings:
            self._scorings[values.id] = _Scoring.of(values)
        return self._scorings[values.id]
