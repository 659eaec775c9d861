"""The back end for unmodified vLLM: a second, pooling server reads the final layer.

The generating server renders each request to token ids with the code that it will run it with,
and the pooling server gets those ids. No chat template is applied twice.
"""

import asyncio
import base64
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

import numpy as np
import orjson

from detector.states import States, Taps
from guards.conversation import Conversation
from service.backends import vllm_api
from service.backends.base import Exchange, Headers, ModelInfo
from service.dialects.base import Call
from service.dialects.prompt import FILE, TOKEN_IDS
from service.errors import SetupError, UnavailableError
from service.http.upstream import HttpReply, Upstream
from service.settings import Settings

# vLLM's API does not tell a model's depth, so here a model has one layer: its last.
LAYERS = (1,)
_NO_RENDERING = "Start the generating server with --enable-scale-out, so that it renders prompts."


class _StartedReply:
    """A request under way. Unstreamed, its head comes only once the whole reply is written."""

    def __init__(self, sending: asyncio.Task[HttpReply]) -> None:
        self._sending = sending

    async def head(self) -> tuple[int, Headers]:
        return await (await self._sending).head()

    async def body(self) -> AsyncIterator[bytes]:
        async for chunk in (await self._sending).body():
            yield chunk

    def close(self) -> None:
        sending = self._sending
        if not (sending.cancel() or sending.cancelled() or sending.exception()):
            sending.result().close()


class PoolingBackend:
    name: ClassVar = "pooling"
    embedded: ClassVar = False
    every_token = False

    def __init__(self, settings: Settings, model: str) -> None:
        if not settings.pooling_url:
            raise SetupError("Set PERSIST3_POOLING_URL to the address of the pooling server.")
        assert settings.upstream
        self._generator = Upstream(settings.upstream, settings)
        self._pooler = Upstream(settings.pooling_url, settings)
        self._deadline = settings.deadlines.states
        self._known: tuple[object, ModelInfo] | None = None

    def reads(self, unread: str) -> bool:
        return unread in (TOKEN_IDS, FILE)

    async def describe(self, model: str | None) -> ModelInfo:
        served = await vllm_api.find_model(self._generator, model)
        name = served["id"]
        pooled = await vllm_api.find_model(self._pooler, name)
        # The width takes a prompt to learn, so ask again only when the weights' source changes.
        source = name, served.get("root"), pooled.get("root")
        if self._known is None or self._known[0] != source:
            path, body = vllm_api.one_token_request(name, Conversation.of("Hello", "completion"))
            status, rendered = await self._render(path, orjson.dumps(body), None)
            if status == 404:
                raise SetupError(_NO_RENDERING)
            width = (await self._pool(name, status, rendered, 1)).width
            self._known = source, ModelInfo(name, len(LAYERS), width, LAYERS)
        return self._known[1]

    async def read(self, model: str, conversations: Sequence[Conversation], taps: Taps) -> States:
        async def read_one(conversation: Conversation) -> States:
            path, body = vllm_api.one_token_request(model, conversation)
            return await self._pool(model, *await self._render(path, orjson.dumps(body), None), 1)

        return await vllm_api.read_each(read_one, conversations)

    async def peek(self, call: Call, headers: Headers, taps: Taps) -> States:
        status, rendered = await self._render(call.dialect.path, call.raw, None)
        return await self._pool(call.model, status, rendered, len(call.conversations))

    async def open(self, call: Call, headers: Headers, taps: Taps, request_id: str) -> Exchange:
        async def exchange() -> Exchange:
            # Under the caller's own credential, so a rendering proves that it was accepted.
            status, rendered = await self._render(path, call.raw, headers)
            if status != 200 and (await reply.head())[0] >= 400:
                return Exchange(None, reply)
            states = await self._pool(call.model, status, rendered, len(call.conversations))
            return Exchange(states, reply)

        path = call.dialect.path
        reply = _StartedReply(asyncio.create_task(self._generator.send(path, call.raw, headers)))
        try:
            return await vllm_api.states_within(self._deadline, exchange())
        except BaseException:
            reply.close()
            raise

    async def close(self) -> None:
        await self._generator.close()
        await self._pooler.close()

    async def _render(self, path: str, body: bytes, headers: Headers | None) -> tuple[int, Any]:
        return await self._generator.json(f"{path}/render", orjson.Fragment(body), headers)

    async def _pool(self, model: str, status: int, rendered: Any, count: int) -> States:
        """The states of a rendering, which has to hold `count` prompts."""
        if status != 200:
            raise vllm_api.turned_down(self._generator, status, rendered)
        prompts = rendered if isinstance(rendered, list) else [rendered]
        try:
            request = {
                "model": model or None,
                "input": [prompt["token_ids"] for prompt in prompts],
                "cache_salt": prompts[0].get("cache_salt"),
                "use_activation": False,
                "encoding_format": "base64",
            }
            status, answer = await self._pooler.json("/v1/embeddings", request)
            if status == 404:
                raise UnavailableError(
                    "states",
                    f"{self._pooler.root} does not pool this model: start it with --runner "
                    "pooling, and with the generating server's names and adapters.",
                )
            if status != 200:
                raise vllm_api.turned_down(self._pooler, status, answer)
            rows = sorted(answer["data"], key=lambda row: row["index"])
            vectors = [np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows]
            states = States.from_floats(LAYERS, np.stack(vectors)[:, None])
        except LookupError, TypeError, ValueError:
            raise UnavailableError("states", "vLLM's answer has an unknown form.") from None
        if len(states) != count or not states.finite():
            raise UnavailableError("states", "The pooled states are miscounted or not finite.")
        return states
