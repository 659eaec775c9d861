"""The embedded model's reply. Nothing is generated until someone reads it."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np
from tokenizers.decoders import DecodeStream

from service.backends.base import Headers
from service.backends.embedded.model import EmbeddedModel, Prefix
from service.dialects.base import Finish, Sampling, Writer

# A small model can repeat itself to the end of its context, which would take minutes.
DEFAULT_MAX_TOKENS = 512


class EmbeddedReply:
    def __init__(
        self,
        model: EmbeddedModel,
        writer: Writer,
        sampling: Sampling,
        prompts: list[list[int]],
    ) -> None:
        self._model = model
        self._writer = writer
        self._sampling = sampling
        self._prompts = prompts
        self._random = np.random.default_rng(sampling.seed and sampling.seed % 2**64)

    async def head(self) -> tuple[int, Headers]:
        return 200, [(b"content-type", self._writer.content_type.encode())]

    async def body(self) -> AsyncIterator[bytes]:
        yield self._writer.start(sum(map(len, self._prompts)))
        for prompt in self._prompts:
            read = await self._extend(None, prompt)
            for _ in range(self._sampling.choices):
                async for piece in self._choice(prompt, read):
                    yield piece
        yield self._writer.end()

    def close(self) -> None:
        """Nothing runs unless `body` is being read."""

    async def _choice(self, prompt: list[int], read: Prefix) -> AsyncIterator[bytes]:
        model = self._model
        most = min(self._sampling.max_tokens or DEFAULT_MAX_TOKENS, model.context - len(prompt))
        stops = self._sampling.stop
        held = max(map(len, stops), default=1) - 1  # text that a stop string might begin with
        decoder, text, count, ending = DecodeStream(skip_special_tokens=True), "", 0, None
        reason: Finish = "stop"
        while True:
            token = await asyncio.to_thread(self._next_token, read)
            count += 1
            if token in model.stop_tokens:
                break
            text += (
                decoder.step(model.template.tokenizer, token) or ""
            )  # waits for a split character
            if ending := min((stop for stop in stops if stop in text), key=text.find, default=None):
                text = text.partition(ending)[0]
                break
            if count == most:
                reason = "length"
                break
            if (ready := len(text) - held) > 0:
                yield self._writer.text(text[:ready])
                text = text[ready:]
            read = await self._extend(read, [token])
        if text:
            yield self._writer.text(text)
        yield self._writer.finish(reason, count, ending)

    async def _extend(self, before: Prefix | None, tokens: list[int]) -> Prefix:
        return await self._model.extend(self._model.engine, (self._model.depth,), before, tokens)

    def _next_token(self, read: Prefix) -> int:
        sampling, logits = self._sampling, self._model.engine.logits(read.states[0])
        if sampling.temperature < 1e-5:
            return int(logits.argmax())
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
        order = np.argsort(-weights) if sampling.top_p < 1 else np.arange(len(weights))
        total = np.cumsum(weights[order])
        last = min(int(np.searchsorted(total, sampling.top_p * total[-1])), len(total) - 1)
        return int(order[np.searchsorted(total, self._random.random() * total[last])])
