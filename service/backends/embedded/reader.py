"""Reads every token of a conversation, at a cost that grows only with what is new in it.

A chunk attends to the conversation's first tokens and to its latest ones. Chunks are the same
whether or not a prefix was cached, so a cached read gives the very same numbers.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from detector.states import States, TokenMap, Tokens
from guards.conversation import Conversation
from service.backends.embedded.admission import Admission, Ticket
from service.backends.embedded.chunks import Chunk, Chunker, Encoded
from service.backends.embedded.engine import Engine, Memory, Output, Step
from service.backends.embedded.scheduler import BATCH_TOKENS, Scheduler, cost_of
from service.offload import LARGE, offload

FIRST_TOKENS, LATEST_TOKENS = 96, 160
_CHUNKS_REMEMBERED = 100_000
# Chunks that the event loop may handle itself, in about a millisecond.
_CUT_AT_ONCE, _TOKENISED_AT_ONCE = 256, 8


@dataclass(frozen=True, slots=True)
class _Prefix:
    """A conversation as far as it has been read."""

    context: Memory
    last: NDArray[np.uint16]  # the last token's states
    tokens: tuple[Tokens, ...]  # nothing for the opening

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
        self._admission = Admission(scheduler.workers)

    @property
    def cached_bytes(self) -> int:
        return int(self._prefixes.currsize)

    async def read(
        self,
        conversation: Conversation,
        layers: tuple[int, ...],
        values: TokenMap,
        owner: bytes = b"",
        deadline: float | None = None,
    ) -> States:
        return await self.read_request([conversation], layers, values, owner, deadline)

    async def read_request(
        self,
        conversations: Sequence[Conversation],
        layers: tuple[int, ...],
        values: TokenMap,
        owner: bytes = b"",
        deadline: float | None = None,
    ) -> States:
        """One request's prompts, which share its deadline and its place in the queue.

        Only reads by one `owner` share the cache, so its timing tells nobody of another's.
        """
        opening = await self._opening(layers)
        root = hashlib.blake2b(f"{layers} {values.id} ".encode() + owner, digest_size=16).digest()
        count = sum(map(self._chunker.estimate, conversations))
        cuts = await offload(
            count * LARGE // _CUT_AT_ONCE,
            lambda: [self._chunker.cut(each, root) for each in conversations],
        )
        new = {chunk.key: chunk for own in cuts for chunk in own[self._cached(own) :]}
        most = self._scheduler.speed(self._engine, layers) * deadline if deadline else np.inf
        cost = await offload(
            len(new) * LARGE // _TOKENISED_AT_ONCE, lambda: self._cost([*new.values()], most)
        )
        with self._admission.admit(cost, most) as ticket:
            read = [
                await self._read(conversation, chunks, opening, layers, values, ticket)
                for conversation, chunks in zip(conversations, cuts, strict=True)
            ]
        bits = np.concatenate([prefix.last for prefix in read])
        return States(layers, bits, tokens=[prefix.tokens[0] for prefix in read])

    async def _read(
        self,
        conversation: Conversation,
        chunks: list[Chunk],
        opening: _Prefix,
        layers: tuple[int, ...],
        values: TokenMap,
        ticket: Ticket,
    ) -> _Prefix:
        done = self._cached(chunks)
        prefix = self._prefixes[chunks[done - 1].key] if done else opening
        parts, forks = [*prefix.tokens], self._likely_forks(conversation, chunks)

        def keep() -> _Prefix:
            parts[:] = [Tokens.joined(parts)]
            whole = _Prefix(prefix.context, prefix.last, tuple(parts))
            if whole.size() <= self._prefixes.maxsize:
                self._prefixes[chunks[done - 1].key] = whole
            return whole

        try:
            for chunk in chunks[done:]:
                # A tokenizer can drop whole runs of characters that it has no token for.
                if (own := self._chunker.encode(chunk)).tokens:
                    step = Step(own.tokens, prefix.context)
                    extend = partial(_extend, prefix, chunk, own, layers, values)
                    left = ticket.spend(cost_of(len(own.tokens)))
                    prefix = await self._scheduler.run(self._engine, layers, step, left, extend)
                    parts += prefix.tokens
                done += 1
                self._seen[chunk.key] = True
                if parts and chunk.key in forks:
                    keep()
        except BaseException:
            if parts:  # so that a retry goes on from here
                keep()
            raise
        return keep()

    async def _opening(self, layers: tuple[int, ...]) -> _Prefix:
        if layers not in self._openings:
            step = Step(self._chunker.opening, None)
            output = await self._scheduler.run(self._engine, layers, step, 0, lambda own: own)
            timed = Step([*step.tokens[-1:]] * BATCH_TOKENS, output.memory)
            await self._scheduler.run(self._engine, layers, timed, 0, lambda _: None)
            self._openings[layers] = _Prefix(output.memory, np.empty(0, np.uint16), ())
        return self._openings[layers]

    def _cached(self, chunks: list[Chunk]) -> int:
        """How many of the first chunks need no reading."""
        return next(
            (n for n in range(len(chunks), 0, -1) if chunks[n - 1].key in self._prefixes), 0
        )

    def _cost(self, chunks: list[Chunk], most: float) -> int:
        """Stops counting once it is past `most`."""
        cost = 0
        for chunk in chunks:
            if (cost := cost + cost_of(self._chunker.count(chunk))) > most:
                break
        return cost

    def _likely_forks(self, conversation: Conversation, chunks: list[Chunk]) -> set[bytes]:
        """Where later prompts may branch off, since a context is too large to keep everywhere.

        That is the end of the system prompt, and the end of what has come before.
        """
        messages = [message for message in conversation.messages if message.whole_text()]
        lead = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
        lead += len(conversation.texts()) - len(messages)
        system = [chunk.key for chunk in chunks if chunk.text < lead]
        repeated = [chunk.key for chunk in chunks if chunk.key in self._seen]
        return {*system[-1:], *repeated[-1:]}


def _extend(
    prefix: _Prefix,
    chunk: Chunk,
    encoded: Encoded,
    layers: tuple[int, ...],
    values: TokenMap,
    output: Output,
) -> _Prefix:
    """With the tokens of this chunk alone."""
    context = _shortened(prefix.context, output.memory)
    own = output.states[len(chunk.before) :, [layers.index(layer) for layer in values.layers]]
    tokens = Tokens(
        values(own), np.full(len(own), chunk.text, np.int32), encoded.ends, encoded.marks
    )
    return _Prefix(context, States.from_floats(layers, output.states[-1:]).bits[:], (tokens,))


def _shortened(old: Memory, new: Memory) -> Memory:
    """The first and the latest tokens of the two together, in one copy: they are megabytes."""
    count = old.shape[-2]
    resume = max(FIRST_TOKENS, count + new.shape[-2] - LATEST_TOKENS)
    parts = (
        old[..., :FIRST_TOKENS, :],
        new[..., : max(FIRST_TOKENS - count, 0), :],
        old[..., resume:, :],
        new[..., max(resume - count, 0) :, :],
    )
    return np.concatenate(parts, axis=-2)
