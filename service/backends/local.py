"""The back end that needs no set-up: a model in this process reads each prompt."""

import asyncio
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from detector.states import States
from guards.conversation import Conversation
from service.backends.base import Exchange, Headers, ModelInfo
from service.backends.local_reply import LocalReply
from service.backends.local_runner import Runner
from service.dialects.base import Call
from service.errors import BadRequestError, UnavailableError
from service.http.upstream import Upstream
from service.settings import Settings


class LocalBackend:
    """With an upstream it reads on that server's behalf. Without one it writes the replies too."""

    name: ClassVar = "local"
    embedded: ClassVar = True

    def __init__(self, settings: Settings, model: str) -> None:
        self._runner = Runner(model)
        self._upstream = Upstream(settings.upstream, settings) if settings.upstream else None
        self._deadline = settings.deadlines.states

    def reads(self, unread: str) -> bool:
        return False

    async def describe(self, model: str | None) -> ModelInfo:
        loaded = await self._runner.model()
        layers = tuple(range(1, loaded.depth + 1))
        return ModelInfo(self._runner.name, loaded.depth, loaded.width, layers)

    async def read(
        self, model: str, conversations: Sequence[Conversation], layers: Sequence[int]
    ) -> States:
        prompts = await self._runner.encode(conversations)
        return await self._runner.run((await self._runner.model()).read, prompts, layers)

    async def peek(self, call: Call, layers: Sequence[int]) -> States:
        return (await self._prefill(await self._runner.encode(call.conversations), layers))[0]

    async def open(
        self, call: Call, headers: Headers, layers: Sequence[int], request_id: str
    ) -> Exchange:
        if self._upstream is None:
            if call.unread:
                raise BadRequestError(f"The embedded model cannot read {call.unread[0]}.")
            sampling = call.dialect.sampling(call.body)
            prompts = await self._runner.encode(call.conversations)
            states, output = await self._prefill(prompts, layers)
            writer = call.dialect.writer(call, request_id)
            return Exchange(states, LocalReply(self._runner, writer, sampling, prompts, output))

        prompts = await self._runner.encode(call.conversations)
        reading = asyncio.create_task(self._prefill(prompts, layers))
        reply = None
        try:
            reply = await self._upstream.send(call.dialect.path, call.raw, headers)
            accepted = 200 <= reply.response.status < 300
            return Exchange((await reading)[0] if accepted else None, reply)
        except BaseException:
            if reply:
                reply.close()
            raise
        finally:
            if not reading.cancel() and not reading.cancelled():
                reading.exception()  # or asyncio would report it as lost

    async def close(self) -> None:
        self._runner.close()
        if self._upstream:
            await self._upstream.close()

    async def _prefill(self, prompts: list[list[int]], layers: Sequence[int]) -> tuple[States, Any]:
        """All the prompts' states, and the model's output for the first."""
        model = await self._runner.model()
        rows, output = [], None
        try:
            async with asyncio.timeout(self._deadline):
                for prompt in reversed(prompts):
                    output = await self._runner.prefill(prompt)
                    rows.append(model.last_states(output, layers).bits)
        except TimeoutError:
            raise UnavailableError("states", "The embedded model is too busy.") from None
        states = States(tuple(layers), np.concatenate(rows[::-1]))
        if not states.finite():
            raise UnavailableError("states", "The embedded model's states are not finite.")
        return states, output
