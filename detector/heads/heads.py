"""Fitted heads, and what they find in one prompt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.heads.features import features_of
from detector.heads.stretches import stretches
from detector.states import Floats, States, Tokens, blend

PART = "heads"
REPLY = "reply"  # the head, and its guard, that reads what the model writes and no prompt
FIRST_TURN = 2  # of the conversation head: a single prompt is for the others
# Evidence is -ln p, where p is the share of unseen honest requests that score as high.
LEVELS = np.linspace(0, 14, 57, dtype=np.float32)


@dataclass(frozen=True, slots=True)
class Head:
    name: str
    guard: str  # which acts on its score
    share: float  # of that guard's false alarms
    weights: Floats
    offset: float
    scores: Floats  # at each of `LEVELS` of evidence, ascending

    def threshold(self, rate: float) -> float:
        """For a guard that may hit this share of honest requests."""
        return float(np.interp(-np.log(rate * self.share), LEVELS, self.scores))

    def evidence(self, scores: NDArray[Any]) -> Floats:
        """Less what its share costs, so that the highest of a guard's heads is evidence too."""
        return np.asarray(np.interp(scores, self.scores, LEVELS) + np.log(self.share), np.float32)


class Scored(NamedTuple):
    """The stretches of one prompt."""

    scores: Floats  # [stretches, heads]
    tokens: Tokens
    first: NDArray[np.intp]
    last: NDArray[np.intp]


@dataclass(frozen=True)
class Heads:
    """A `TokenMap`. Scores are linear, so a stretch's score is the mean of its tokens'."""

    layers: tuple[int, ...]
    every_token: bool  # or else they read the last token alone
    heads: tuple[Head, ...]

    @cached_property
    def id(self) -> str:
        weights, offsets = self._matrix
        return hashlib.blake2b(weights.tobytes() + offsets.tobytes(), digest_size=8).hexdigest()

    def __call__(self, states: Floats) -> Floats:
        return self._scores(blend(states))

    def applied(self, states: States) -> States:
        """States with `Features` for tokens, as a serving back end would have given them."""
        if not self.every_token:
            return states
        return states.with_tokens([self.token_scores(states, row) for row in range(len(states))])

    def token_scores(self, states: States, row: int) -> Tokens:
        """From `Features`, or from the last token's states."""
        own = features_of(states, row, self.layers)
        return Tokens(self._scores(own.values), own.texts, own.ends, own.marks)

    def read(self, states: States, row: int = 0) -> Scored:
        if self.every_token and states.tokens is None:
            raise ValueError("these heads need every token")
        tokens = self.token_scores(states, row) if states.tokens is None else states.tokens_of(row)
        if tokens.values.shape[1] != len(self.heads):
            raise ValueError("these are not the scores of these heads")
        return _scored(tokens)

    def highest(self, states: States) -> Floats:
        """From `Features`, each prompt's scores as the proxy will find them: [prompts, heads]."""
        scored = self.applied(states)
        each = [self.read(scored, row).scores.max(axis=0) for row in range(len(scored))]
        return np.array(each, np.float32).reshape(len(each), len(self.heads))

    def columns(self, *guards: str) -> list[int]:
        return [column for column, head in enumerate(self.heads) if head.guard in guards]

    def with_heads(self, heads: Sequence[Head]) -> Self:
        return replace(self, heads=tuple(heads))

    def pack(self) -> Part:
        about = [{"name": h.name, "guard": h.guard, "share": h.share} for h in self.heads]
        weights, offsets = self._matrix
        scores = np.stack([head.scores for head in self.heads])
        return Part(
            {"layers": list(self.layers), "every_token": self.every_token, "heads": about},
            {"weights": weights, "offsets": offsets, "scores": scores},
        )

    @classmethod
    def load(cls, part: Part) -> Self:
        meta, arrays = part.meta, part.arrays
        each = zip(
            meta["heads"], arrays["weights"].T, arrays["offsets"], arrays["scores"], strict=True
        )
        heads = (Head(**about, weights=w, offset=float(b), scores=s) for about, w, b, s in each)
        return cls(tuple(meta["layers"]), meta["every_token"], tuple(heads))

    @cached_property
    def _matrix(self) -> tuple[Floats, Floats]:
        weights = np.stack([head.weights for head in self.heads], axis=1, dtype=np.float32)
        return weights, np.array([head.offset for head in self.heads], np.float32)

    def _scores(self, features: Floats) -> Floats:
        weights, offsets = self._matrix
        return np.asarray(features @ weights + offsets)


_ONLY = np.zeros(1, np.intp)


@lru_cache(1)  # several guards and the detector read one prompt in turn
def _scored(tokens: Tokens) -> Scored:
    if len(tokens.texts) == 1:
        return Scored(tokens.values, tokens, _ONLY, _ONLY)
    means, first, last = stretches(tokens.values, tokens.texts)
    return Scored(means, tokens, first, last)
