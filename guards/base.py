"""The one protocol behind every check."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

from detector.states import States
from guards.conversation import Conversation, Message, Stretch

Outcome = Literal["passed", "flagged", "blocked", "skipped", "failed"]
GRAVITY: dict[Outcome, int] = {"skipped": 0, "passed": 1, "failed": 2, "flagged": 3, "blocked": 4}


class GuardError(Exception):
    """A guard cannot give an answer. The message is for the operator and holds no user text."""


@dataclass(frozen=True, slots=True)
class Subject:
    conversation: Conversation
    states: States | None = None  # of this one prompt, once they have arrived
    reply: Message | None = None  # for reply guards: the part of the reply to judge


@dataclass(frozen=True, slots=True)
class Finding:
    score: float  # higher is worse
    hit: bool
    threshold: float | None = None
    head: str = ""  # which of the guard's heads gave the score, if it has heads
    stretch: Stretch | None = None  # the text that the head scored


@dataclass(frozen=True, slots=True)
class Verdict:
    """What one guard said of one request, after its action and deadline were applied."""

    guard: str
    outcome: Outcome
    score: float | None = None
    seconds: float = 0.0
    threshold: float | None = None
    head: str = ""
    stretch: Stretch | None = None

    @property
    def hit(self) -> bool:
        return self.outcome in ("flagged", "blocked")

    def details(self) -> dict[str, Any]:
        """The score and where it came from. It holds no text, so it may be logged."""
        stretch = self.stretch and asdict(self.stretch)
        return {
            "score": self.score,
            "threshold": self.threshold,
            "head": self.head,
            "stretch": stretch,
        }


class Guard(Protocol):
    @property
    def name(self) -> str: ...

    async def check(self, subject: Subject) -> Finding | None:
        """None means that the guard does not apply: skipped, which is not passed."""

    async def self_test(self) -> None:
        """Raise `GuardError` unless the guard works. Readiness waits for this."""
