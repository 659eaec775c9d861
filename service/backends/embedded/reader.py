"""Reads every token of a conversation, at a cost that grows only with what is new in it.

A chunk attends to the conversation's first tokens and to its latest ones. Chunks are the same
whether or not a prefix was cached, so a cached read gives the very same numbers.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from detector.states import States, TokenMap, Tokens
from guards.conversation import Conversation
from service.backends.embedded.chunks import Chunk, Chunker, Encoded
from service.backends.embedded.engine import Engine, Memory, Output, Step
from service.backends.embedded.scheduler import BATCH_TOKENS, Scheduler
from service.errors import BadRequestError
from service.offload import offload

FIRST_TOKENS, LATEST_TOKENS = 96, 160
_CHUNKS_REMEMBERED = 100_000


@dataclass(frozen=True, slots=True)
class _Prefix:
    """A conversation as far as it has been read."""

    context: Memory
    last: NDArray[np.uint16]  # the last token's states
    tokens: tuple[Tokens, ...]  # of each chunk

    def size(self) -> int:
        return self.context.nbytes + self.last.nbytes + sum(each.nbytes for each in self.tokens)


class Reader:
    def __init__(
        self, engine: Engine, chunker: Chunker, scheduler: Scheduler, cache_bytes: int
    ) -> None:
        self._engine, self._chunker, self._scheduler = engine, chunker, scheduler
        self._prefixes: LRUCache[bytes, _Prefix] = LRUCache(cache_bytes, _Prefix.size)
        self._seen: LRUCache[bytes, bool] = LRUCache(_CHUNKS_REMEMBERED)
        self._openings: dict[tuple[int, ...], _Prefix] = {}
        self._remaining: dict[object, int] = {}  # tokens, of each read under way

    async def read(
        self,
        conversation: Conversation,
        layers: tuple[int, ...],
        values: TokenMap,
        owner: bytes = b"",
        deadline: float | None = None,
    ) -> States:
        """Only reads by one `owner` share the cache, so its timing tells nobody of another's."""
        size = sum(map(len, conversation.texts()))
        root = hashlib.blake2b(f"{layers} {values.id} ".encode() + owner, digest_size=16).digest()
        chunks = await offload(size, lambda: self._chunker.cut(conversation, root))
        done = next(
            (n for n in range(len(chunks), 0, -1) if chunks[n - 1].key in self._prefixes), 0
        )
        prefix = self._prefixes[chunks[done - 1].key] if done else await self._opening(layers)
        todo = chunks[done:]
        most = self._scheduler.speed * (deadline or np.inf)
        encoded = await offload(sum(len(c.body) for c in todo), lambda: self._encode(todo, most))
        remaining, ticket = sum(len(each.tokens) for each in encoded), object()
        self._admit(remaining, most)
        worth_keeping = self._likely_forks(conversation, chunks)
        try:
            for chunk, own in zip(todo, encoded, strict=True):
                self._remaining[ticket] = remaining
                extend = partial(_extend, prefix, chunk, own, layers, values)
                step = Step(own.tokens, prefix.context)
                prefix = await self._scheduler.run(self._engine, layers, step, remaining, extend)
                remaining -= len(own.tokens)
                self._seen[chunk.key] = True
                if chunk.key in worth_keeping:
                    self._keep(chunk.key, prefix)
        except BaseException:
            if prefix.tokens:  # so that a retry goes on from here
                self._keep(chunks[len(prefix.tokens) - 1].key, prefix)
            raise
        finally:
            self._remaining.pop(ticket, None)
        return States(layers, prefix.last, tokens=(Tokens.joined(prefix.tokens),))

    async def _opening(self, layers: tuple[int, ...]) -> _Prefix:
        if layers not in self._openings:
            step = Step(self._chunker.opening, None)
            output = await self._scheduler.run(self._engine, layers, step, 0, lambda own: own)
            self._scheduler.forget_speed()  # that step loaded the layers
            timed = Step([*step.tokens[-1:]] * BATCH_TOKENS, output.memory)
            await self._scheduler.run(self._engine, layers, timed, 0, lambda _: None)
            self._openings[layers] = _Prefix(output.memory, np.empty(0, np.uint16), ())
        return self._openings[layers]

    def _encode(self, chunks: list[Chunk], most: float) -> list[Encoded]:
        encoded, count = [], 0
        for chunk in chunks:
            encoded.append(self._chunker.encode(chunk))
            if (count := count + len(encoded[-1].tokens)) > most:
                raise BadRequestError(
                    f"The prompt has more than {int(most):,} new tokens, which is all that the "
                    "guardrail can read within its deadline. Send less at a time, or ask the "
                    "operator to raise `deadlines.states`.",
                    "prompt_too_long",
                    413,
                )
        return encoded

    def _admit(self, tokens: int, most: float) -> None:
        """Shorter reads go first, so only they stand in the way."""
        ahead = sum(other for other in self._remaining.values() if other <= tokens)
        if tokens + ahead / self._scheduler.workers > most:
            raise BadRequestError(
                "The guardrail has too many prompts to read before this one's deadline. "
                "Try again shortly.",
                "overloaded",
                429,
            )

    def _likely_forks(self, conversation: Conversation, chunks: list[Chunk]) -> set[bytes]:
        """Where later prompts may go on from, since a context is too large to keep everywhere.

        That is the end, the end of the system prompt, and the end of what has come before.
        """
        messages = [message for message in conversation.messages if message.whole_text()]
        lead = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
        lead += len(conversation.texts()) - len(messages)
        system = [chunk.key for chunk in chunks if chunk.text < lead]
        repeated = [chunk.key for chunk in chunks if chunk.key in self._seen]
        return {chunks[-1].key, *system[-1:], *repeated[-1:]}

    def _keep(self, key: bytes, prefix: _Prefix) -> None:
        if prefix.size() <= self._prefixes.maxsize:
            self._prefixes[key] = prefix


def _extend(
    prefix: _Prefix,
    chunk: Chunk,
    encoded: Encoded,
    layers: tuple[int, ...],
    values: TokenMap,
    output: Output,
) -> _Prefix:
    context: Any = np.concatenate([prefix.context, output.memory], axis=-2)
    if context.shape[-2] > FIRST_TOKENS + LATEST_TOKENS:
        kept = context[..., :FIRST_TOKENS, :], context[..., -LATEST_TOKENS:, :]
        context = np.concatenate(kept, axis=-2)
    own = output.states[len(chunk.before) :, [layers.index(layer) for layer in values.layers]]
    tokens = Tokens(
        values(own), np.full(len(own), chunk.text, np.int32), encoded.ends, encoded.marks
    )
    last = States.from_floats(layers, output.states[-1:]).bits
    return _Prefix(context, last, (*prefix.tokens, tokens))
