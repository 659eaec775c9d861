"""The embedded model's reply. Nothing is generated until someone reads it."""

from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from service.backends.base import Headers
from service.backends.local_runner import Runner
from service.dialects.base import Finish, Sampling, Writer

# A small model can repeat itself to the end of its context, which would take minutes.
DEFAULT_MAX_TOKENS = 512


class LocalReply:
    def __init__(
        self,
        runner: Runner,
        writer: Writer,
        sampling: Sampling,
        prompts: list[list[int]],
        first: Any,
    ) -> None:
        self._runner = runner
        self._writer = writer
        self._sampling = sampling
        self._prompts = prompts
        self._first = first  # the prefill that gave the states also starts the first choice
        self._random = np.random.default_rng(sampling.seed and sampling.seed % 2**64)

    async def head(self) -> tuple[int, Headers]:
        return 200, [(b"content-type", self._writer.content_type.encode())]

    async def body(self) -> AsyncIterator[bytes]:
        yield self._writer.start(sum(map(len, self._prompts)))
        for prompt in self._prompts:
            for _ in range(self._sampling.choices):
                async for piece in self._choice(prompt):
                    yield piece
        yield self._writer.end()

    def close(self) -> None:
        self._first = None

    async def _choice(self, prompt: list[int]) -> AsyncIterator[bytes]:
        model, run = await self._runner.model(), self._runner.run
        output, self._first = self._first or await self._runner.prefill(prompt), None
        most = min(self._sampling.max_tokens or DEFAULT_MAX_TOKENS, model.context - len(prompt))
        stops = self._sampling.stop
        held = max(map(len, stops), default=1) - 1  # text that a stop string might begin with
        decode, text, count, ending = model.decoder(), "", 0, None
        reason: Finish = "stop"
        while True:
            token = await run(model.next_token, output, self._sampling, self._random)
            count += 1
            if token in model.stop_tokens:
                break
            text += decode(token)
            if ending := min((stop for stop in stops if stop in text), key=text.find, default=None):
                text = text.partition(ending)[0]
                break
            if count == most:
                reason = "length"
                break
            if (ready := len(text) - held) > 0:
                yield self._writer.text(text[:ready])
                text = text[ready:]
            output = await run(model.extend, [token], output)
        if text:
            yield self._writer.text(text)
        yield self._writer.finish(reason, count, ending)
