"""A guard that reads hidden states: a fitted score and its threshold."""

import math
from dataclasses import dataclass
from typing import Protocol

from detector.states import Floats, States
from guards.base import Finding, GuardError, Subject


class Scorer(Protocol):
    """A fitted score of hidden states. Higher is worse."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    def score(self, states: States) -> Floats: ...


@dataclass(frozen=True, slots=True)
class FittedGuard:
    name: str
    scorer: Scorer
    threshold: float
    first_turn: int = 0  # it applies from this many user turns on

    @property
    def layers(self) -> tuple[int, ...]:
        return self.scorer.layers

    def score(self, states: States) -> Floats:
        return self.scorer.score(states)

    async def check(self, subject: Subject) -> Finding | None:
        messages = subject.conversation.messages
        if self.first_turn and sum(m.role == "user" for m in messages) < self.first_turn:
            return None
        if subject.states is None:
            raise GuardError("it got no hidden states")
        score = float(self.score(subject.states)[0])
        if not math.isfinite(score):
            raise GuardError("its score is not a number")
        return Finding(score, score > self.threshold, self.threshold)

    async def self_test(self) -> None:
        """The bundle's checksum and reference states already vouch for it."""
