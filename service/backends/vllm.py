"""The production back end: vLLM with our add-on, whose states come ahead of the reply."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import ClassVar

import orjson
from pydantic import BaseModel, PositiveInt, ValidationError

from detector.states import States, Taps
from detector.training import layers_at
from guards.conversation import Conversation
from service.backends import frames, vllm_api
from service.backends.base import Exchange, Headers, ModelInfo
from service.dialects import prompt
from service.dialects.base import Call
from service.errors import SetupError, UnavailableError
from service.http.upstream import NETWORK_ERRORS, HttpReply, Upstream, passed_on, unreachable
from service.settings import Settings

_NO_ADDON = (
    "The server at {} runs without the persist3 add-on. Install it there, and start vLLM with "
    "`--worker-cls persist3_vllm.Worker --middleware persist3_vllm.Middleware`."
)
_WRONG_SECRET = "The add-on refuses our secret. Give both sides the same PERSIST3_WORKER_SECRET."
_COVERED = (*prompt.MEDIA, *prompt.TEXT_IN_OTHER_FORMS)
_ADDON_FAULTS = {"secret": _WRONG_SECRET, "layers": "The served model lacks the bundle's layers."}


class Addon(BaseModel):
    """What the add-on says of itself and its model."""

    addon_version: str
    vllm_version: str
    depth: PositiveInt
    width: PositiveInt


class _FramedReply(HttpReply):
    """What follows the states: vLLM's own head in a frame, then its body."""

    _head: tuple[int, Headers] | None = None

    async def head(self) -> tuple[int, Headers]:
        if self._head is None:
            try:
                status, headers = await frames.read_head(self.response.content)
            except NETWORK_ERRORS as error:
                raise unreachable(error) from None
            self._head = status, passed_on(headers)
        return self._head


class VllmBackend:
    name: ClassVar = "vllm"
    embedded: ClassVar = False
    every_token: ClassVar = False

    def __init__(self, settings: Settings, model: str) -> None:
        if not settings.worker_secret:
            raise SetupError("Set PERSIST3_WORKER_SECRET to the value that vLLM was started with.")
        assert settings.upstream
        self._server = Upstream(settings.upstream, settings)
        self._secret = {"x-persist3-secret": settings.worker_secret.get_secret_value()}
        self._deadline = settings.deadlines.states

    def reads(self, unread: str) -> bool:
        return unread in _COVERED

    async def describe(self, model: str | None) -> ModelInfo:
        name = (await vllm_api.find_model(self._server, model))["id"]
        addon = await self.addon()
        # Every layer of every prompt would take a calibration tens of gigabytes.
        layers = layers_at(range(1, addon.depth + 1), range(1, 9))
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
            exchange = await self._ask(path, orjson.dumps(body), own, taps.layers, 1)
            return await self._drain(exchange)  # which keeps the connection for the next

        return await vllm_api.read_each(read_one, conversations)

    async def peek(self, call: Call, headers: Headers, taps: Taps) -> States:
        own, prompts = self._server.own_headers, len(call.conversations)
        exchange = await self._ask(call.dialect.path, call.raw, own, taps.layers, prompts)
        if exchange.states is None:
            return await self._drain(exchange)
        exchange.reply.close()  # stops the generation, as a refusal does
        return exchange.states

    async def open(self, call: Call, headers: Headers, taps: Taps, request_id: str) -> Exchange:
        asking = self._ask(
            call.dialect.path, call.raw, headers, taps.layers, len(call.conversations)
        )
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
        self, path: str, body: bytes, headers: Headers, layers: Sequence[int], prompts: int
    ) -> Exchange:
        asking = self._secret | {"x-persist3-layers": ",".join(map(str, layers))}
        reply = await self._server.send(path, body, headers, asking)
        response = reply.response
        try:
            if response.headers.get("content-type") == frames.MEDIA_TYPE:
                states = await frames.read_states(response.content, layers, prompts)
                return Exchange(states, _FramedReply(response))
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
