"""The guards that read hidden states: a fitted score, or some heads, against thresholds."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from detector.heads.heads import Heads, Scored
from detector.states import Floats, States
from guards.base import Finding, GuardError, Subject
from guards.conversation import Conversation, Stretch
from guards.hidden.scope import Scope

_UNREAD = -1000  # below any head's threshold


class Scorer(Protocol):
    """A fitted score of the last token's states. Higher is worse."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    def score(self, states: States) -> Floats: ...


@dataclass(frozen=True)
class FittedGuard(ABC):
    name: str
    layers: tuple[int, ...]
    first_turn: int  # it applies from this many user turns on

    @abstractmethod
    def margins(self, states: States) -> Floats:
        """Each prompt's score less its threshold."""

    @abstractmethod
    def passes_on(self, states: States) -> bool:
        """Whether a prompt is suspect enough for a cascade's second stage."""

    @abstractmethod
    def find(self, conversation: Conversation, states: States) -> Finding: ...

    async def check(self, subject: Subject) -> Finding | None:
        messages = subject.conversation.messages
        if self.first_turn and sum(m.role == "user" for m in messages) < self.first_turn:
            return None
        if subject.states is None:
            raise GuardError("it got no hidden states")
        finding = self.find(subject.conversation, subject.states)
        if not math.isfinite(finding.score):
            raise GuardError("its score is not a number")
        return finding

    async def self_test(self) -> None:  # noqa: B027
        """The bundle's checksum and reference states already vouch for it."""


@dataclass(frozen=True)
class ScoreGuard(FittedGuard):
    scorer: Scorer
    threshold: float
    cascade_level: float = -math.inf

    def margins(self, states: States) -> Floats:
        return self.scorer.score(states) - np.float32(self.threshold)

    def passes_on(self, states: States) -> bool:
        return not self.scorer.score(states)[0] <= self.cascade_level

    def find(self, conversation: Conversation, states: States) -> Finding:
        score = float(self.scorer.score(states)[0])
        return Finding(score, score > self.threshold, self.threshold)


@dataclass(frozen=True)
class HeadGuard(FittedGuard):
    heads: Heads
    columns: list[int]  # its own among those heads
    thresholds: Floats
    cascade_levels: Floats
    scope: Scope | None = None  # if it judges only some of a request's texts

    async def check(self, subject: Subject) -> Finding | None:
        if self.scope and not self.scope(subject.conversation):
            return None
        return await super().check(subject)

    def margins(self, states: States) -> Floats:
        each = (self._scores(states, row) - self.thresholds for row in range(len(states)))
        return np.array([own.max() for own in each], np.float32)

    def passes_on(self, states: States) -> bool:
        return not (self._scores(states, 0) <= self.cascade_levels).all()

    def find(self, conversation: Conversation, states: States) -> Finding:
        """Names the first head that is hit, since harm says more than wording; else the nearest."""
        found = self.heads.read(states)
        scores = found.scores[:, self.columns]
        if self.scope and self.heads.every_token:
            read = np.isin(found.tokens.texts[found.last], self.scope(conversation))
            scores[~read] = _UNREAD
        margins = scores.max(axis=0) - self.thresholds
        own = int(np.argmax(margins > 0 if margins.max() > 0 else margins))
        worst, name = int(scores[:, own].argmax()), self.heads.heads[self.columns[own]].name
        stretch = _stretch(conversation, found, worst) if self.heads.every_token else None
        score, threshold = float(scores[worst, own]), float(self.thresholds[own])
        return Finding(score, score > threshold, threshold, name, stretch)

    def _scores(self, states: States, row: int) -> Floats:
        return self.heads.read(states, row).scores[:, self.columns]


def _stretch(conversation: Conversation, found: Scored, which: int) -> Stretch | None:
    """None where the tokens are not in one of the conversation's texts, as glued content is not."""
    tokens, first, last = found.tokens, found.first[which], found.last[which]
    text = int(tokens.texts[last])
    if not 0 <= text < len(conversation.texts()):
        return None
    start = tokens.ends[first - 1] if first and tokens.texts[first - 1] == text else 0
    return Stretch(text, int(start), int(tokens.ends[last]))
