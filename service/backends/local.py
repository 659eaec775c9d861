"""The back end that needs no set-up: a model in this process reads every token of each prompt."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from detector.states import States, Taps
from guards.conversation import Conversation
from service.backends.base import Exchange, Headers, ModelInfo, ScoredReply
from service.backends.embedded.admission import overloaded
from service.dialects.base import Call
from service.errors import BadRequestError, UnavailableError
from service.http.upstream import Upstream
from service.settings import Settings

if TYPE_CHECKING:
    from service.backends.embedded.model import EmbeddedModel

_CREDENTIALS = (b"authorization", b"x-api-key", b"api-key")


class LocalBackend:
    """With an upstream it reads on that server's behalf. Without one it writes the replies too."""

    name: ClassVar = "local"
    embedded: ClassVar = True
    every_token = True

    def __init__(self, settings: Settings, model: str) -> None:
        self._name = model
        self._upstream = Upstream(settings.upstream, settings) if settings.upstream else None
        self._deadline = settings.deadlines.states
        self._cache_bytes = settings.limits.prefix_cache_bytes
        self._model: EmbeddedModel | None = None
        self._loading = asyncio.Lock()

    def reads(self, unread: str) -> bool:
        return False

    async def describe(self, model: str | None) -> ModelInfo:
        loaded = await self._loaded()
        return ModelInfo(self._name, loaded.depth, loaded.width, loaded.layers)

    async def read(self, model: str, conversations: Sequence[Conversation], taps: Taps) -> States:
        return await self._states(conversations, taps, b"", None)

    async def peek(self, call: Call, headers: Headers, taps: Taps) -> States:
        owner = repr([value for name, value in headers if name in _CREDENTIALS]).encode()
        try:
            async with asyncio.timeout(self._deadline):
                return await self._states(call.conversations, taps, owner, self._deadline)
        except TimeoutError:
            raise overloaded() from None

    async def open(self, call: Call, headers: Headers, taps: Taps, request_id: str) -> Exchange:
        if self._upstream is None:
            reply = await self._own_reply(call, taps, request_id)
            states = await self.peek(call, headers, taps)
            return Exchange(states, reply, reply if taps.reply and taps.tokens else None)

        reading = asyncio.create_task(self.peek(call, headers, taps))
        sending = asyncio.create_task(self._upstream.send(call.dialect.path, call.raw, headers))
        try:
            await asyncio.wait([reading, sending], return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()  # a prompt that cannot be read need not wait for its reply
            sent = await sending
            return Exchange(await reading if 200 <= sent.response.status < 300 else None, sent)
        except BaseException:
            if not (sending.cancel() or sending.cancelled() or sending.exception()):
                sending.result().close()
            raise
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()  # or asyncio would report it as lost

    async def close(self) -> None:
        if self._model:
            await asyncio.to_thread(self._model.scheduler.close)
        if self._upstream:
            await self._upstream.close()

    async def _loaded(self) -> EmbeddedModel:
        if self._model is None:
            async with self._loading:
                self._model = self._model or await asyncio.to_thread(self._load)
        return self._model

    def _load(self) -> EmbeddedModel:
        # Imported here: beside vLLM, nothing needs the runtime.
        from service.backends.embedded.model import EmbeddedModel

        return EmbeddedModel(self._name, self._cache_bytes)

    async def _own_reply(self, call: Call, taps: Taps, request_id: str) -> ScoredReply:
        from service.backends.embedded.reply import EmbeddedReply

        if call.unread:
            raise BadRequestError(f"The embedded model cannot read {call.unread[0]}.")
        model, sampling = await self._loaded(), call.dialect.sampling(call.body)
        prompts = await asyncio.to_thread(lambda: [*map(model.encode, call.conversations)])
        writer = call.dialect.writer(call, request_id)
        return EmbeddedReply(model, writer, sampling, prompts, taps.tokens)

    async def _states(
        self, conversations: Sequence[Conversation], taps: Taps, owner: bytes, limit: float | None
    ) -> States:
        model = await self._loaded()
        if taps.tokens is None:  # a bundle in format 1, fitted on whole prompts with no rounding
            rows = []
            for conversation in conversations:
                prompt = await asyncio.to_thread(model.encode, conversation)
                rows.append((await model.extend(model.exact_engine, taps.layers, None, prompt))[1])
            states = States.from_floats(taps.layers, np.stack(rows))
        else:
            layers, values = taps.layers, taps.tokens
            states = await model.reader.read_request(conversations, layers, values, owner, limit)
        if not states.finite():
            raise UnavailableError("states", "The embedded model's states are not finite.")
        return states
