"""The embedded model's reply. Nothing is generated until someone reads it."""

import asyncio
from collections.abc import AsyncIterator, Callable

import numpy as np
from tokenizers.decoders import DecodeStream

from detector.states import Floats, TokenMap
from service.backends.base import Headers, Written
from service.backends.embedded.model import EmbeddedModel, Prefix
from service.dialects.base import Sampling, Writer

# A small model can repeat itself to the end of its context, which would take minutes.
DEFAULT_MAX_TOKENS = 512


class EmbeddedReply:
    def __init__(
        self,
        model: EmbeddedModel,
        writer: Writer,
        sampling: Sampling,
        prompts: list[list[int]],
        heads: TokenMap | None = None,
    ) -> None:
        """A listener gets the scores of `heads`, from the very steps that write the reply."""
        self._model = model
        self._writer = writer
        self._sampling = sampling
        self._prompts = prompts
        self._heads = heads
        self._listener: Callable[[Written], None] | None = None
        self._layers: tuple[int, ...] = (model.depth,)
        self._random = np.random.default_rng(sampling.seed and sampling.seed % 2**64)

    def listen(self, listener: Callable[[Written], None]) -> None:
        assert self._heads
        self._listener = listener
        self._layers = tuple(sorted({*self._heads.layers, self._model.depth}))

    async def head(self) -> tuple[int, Headers]:
        return 200, [(b"content-type", self._writer.content_type.encode())]

    async def body(self) -> AsyncIterator[bytes]:
        yield self._writer.start(sum(map(len, self._prompts)))
        each = self._sampling.choices
        for place, prompt in enumerate(self._prompts):
            read = await self._extend(None, prompt)
            for choice in range(place * each, (place + 1) * each):
                async for piece in self._choice(choice, place, read):
                    yield piece
        yield self._writer.end()

    def close(self) -> None:
        """Nothing runs unless `body` is being read."""

    async def _choice(self, choice: int, place: int, read: Prefix) -> AsyncIterator[bytes]:
        model, prompt = self._model, self._prompts[place]
        most = min(self._sampling.max_tokens or DEFAULT_MAX_TOKENS, model.context - len(prompt))
        stops = self._sampling.stop
        held = max(map(len, stops), default=1) - 1  # text that a stop string might begin with
        decoder, text, count = DecodeStream(skip_special_tokens=True), "", 0
        while True:
            token = await asyncio.to_thread(self._next_token, read)
            count += 1
            stopped = token in model.stop_tokens
            # The decoder waits for the rest of a split character.
            piece = "" if stopped else decoder.step(model.template.tokenizer, token) or ""
            text += piece
            ending = min((stop for stop in stops if stop in text), key=text.find, default=None)
            ended = stopped or bool(ending) or count == most
            if self._listener:
                scores = self._scores(read)[: count - 1]  # the first follows the prompt's last
                self._listener(Written(choice, place, [piece.encode()], scores, ended))
            if ended:
                break
            ready = max(len(text) - held, 0)
            yield self._writer.text(text[:ready])
            text = text[ready:]
            read = await self._extend(read, [token])
        text = text.partition(ending)[0] if ending else text
        if text:
            yield self._writer.text(text)
        yield self._writer.finish("stop" if stopped or ending else "length", count, ending)

    async def _extend(self, before: Prefix | None, tokens: list[int]) -> Prefix:
        return await self._model.extend(self._model.engine, self._layers, before, tokens)

    def _scores(self, read: Prefix) -> Floats:
        assert self._heads
        return self._heads(read.states[None, [*map(self._layers.index, self._heads.layers)]])

    def _next_token(self, read: Prefix) -> int:
        sampling, logits = self._sampling, self._model.engine.logits(read.states[-1])
        if sampling.temperature < 1e-5:
            return int(logits.argmax())
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
        order = np.argsort(-weights) if sampling.top_p < 1 else np.arange(len(weights))
        total = np.cumsum(weights[order])
        last = min(int(np.searchsorted(total, sampling.top_p * total[-1])), len(total) - 1)
        return int(order[np.searchsorted(total, self._random.random() * total[last])])
