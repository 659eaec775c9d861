"""What the pipeline says of one request."""

from dataclasses import dataclass
from typing import Literal

from detector.base import Reading
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from service.errors import Dependency
from service.store.base import Escalation, Stream

Result = Literal[
    "served",
    "refused",  # in shadow mode: would have been
    "routed",
    "unchecked",  # served although a check could not run: failing open, or shadow mode
    "rejected",  # a bad request, by our rules or the upstream's
    "unavailable",
    "abandoned",  # the client left before the decision
]
Cause = Literal["guard", "escalation", "campaign", "conversation", "reply", "switch"]


@dataclass(frozen=True, slots=True)
class SwitchedOff:
    scope: Literal["model", "credential"]  # whose switch it is
    model: str  # the served model that was asked for, never the caller's spelling


@dataclass(frozen=True, slots=True)
class Judgement:
    """What was found in one prompt. Only a completions request can hold several."""

    conversation: Conversation
    verdicts: tuple[Verdict, ...]
    reading: Reading | None  # of the stream's window, with this prompt in it
    fresh: bool  # it took a place in that window: it is no retry or quiet tool step
    raised: tuple[tuple[Stream, Escalation], ...]
    blocked_reply: str | None


@dataclass(frozen=True, slots=True)
class Decision:
    result: Result
    cause: Cause | None  # the first reason to refuse
    switched_off: SwitchedOff | None
    refuses: bool  # whether the caller gets a refusal, which in shadow mode nobody does
    failures: tuple[Dependency, ...]
    model: str  # the bundle's model, never the caller's spelling
    bundle: str
    stream: Stream | None
    escalation: Escalation | None  # the stream's, after this request
    # They prove that the upstream took the credential. Without them nothing may be stored.
    states: States | None
    prompts: tuple[Judgement, ...]

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for prompt in self.prompts for verdict in prompt.verdicts]

    @property
    def raised(self) -> list[tuple[Stream, Escalation]]:
        """The escalations and campaigns that this request began."""
        return [raised for prompt in self.prompts for raised in prompt.raised]

    @property
    def reading(self) -> Reading | None:
        """The latest."""
        return next((prompt.reading for prompt in reversed(self.prompts) if prompt.reading), None)
