"""What happened to one request. Metrics, logs, review and webhooks all read this and no more."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from detector.base import Reading
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from service.errors import BadRequestError, Dependency, UnavailableError
from service.store.base import Escalation, Stream

log = logging.getLogger(__name__)

Decision = Literal[
    "served",
    "refused",  # in shadow mode: would have been
    "routed",
    "unchecked",  # served although a check could not run: failing open, or shadow mode
    "rejected",  # a bad request, by our rules or the upstream's
    "unavailable",
    "abandoned",  # the client left before the decision
]
Cause = Literal["guard", "escalation", "campaign", "conversation", "reply", "switch"]
Stage = Literal["parse", "store", "states", "guards", "detector", "total"]


@dataclass(slots=True)
class Record:
    id: str
    at: float  # seconds since 1970
    route: str  # a dialect's name, "models", "screen" or "other": never the caller's spelling
    shadow: bool = False
    traceparent: str = ""  # the request header, so that spans join the caller's trace
    status: int = 0
    decision: Decision = "abandoned"
    cause: Cause | None = None  # of a refusal
    failures: list[Dependency] = field(default_factory=list)
    model: str = ""  # the bundle's model, never the caller's spelling
    bundle: str = ""
    stream: Stream | None = None
    accepted: bool = False  # the upstream took the credential; only then may anything be stored
    conversations: tuple[Conversation, ...] = ()
    states: States | None = None
    verdicts: list[Verdict] = field(default_factory=list)
    reading: Reading | None = None  # the latest
    raised: list[tuple[Stream, Escalation]] = field(default_factory=list)  # by this request
    blocked_reply: str | None = None
    # These say which prompt, by its place in `conversations`.
    hits: dict[int, list[Verdict]] = field(default_factory=dict)  # flagged or blocked
    fresh: dict[int, Reading] = field(default_factory=dict)  # took a place: no retry or tool step
    alarming: tuple[int, ...] = ()
    replied_to: int = 0  # by the blocked reply
    seconds: dict[Stage, float] = field(default_factory=dict)

    @classmethod
    def begin(cls, route: str, shadow: bool = False) -> "Record":
        return cls(f"req_{os.urandom(12).hex()}", time.time(), route, shadow)

    def add_verdicts(self, prompt: int, verdicts: Sequence[Verdict]) -> None:
        self.verdicts += verdicts
        for verdict in verdicts:
            if verdict.outcome in ("flagged", "blocked"):
                self.hits.setdefault(prompt, []).append(verdict)

    def refuse(self, cause: Cause) -> None:
        """The first cause stands."""
        self.decision = "refused"
        self.cause = self.cause or cause

    def reopen(self) -> None:
        """Another model is to answer, so nothing is decided yet."""
        self.decision = "abandoned"

    def note(self, error: UnavailableError) -> None:
        """Count and log a dependency's failure, once for each request."""
        if error.dependency not in self.failures:
            self.failures.append(error.dependency)
            log.warning("%s", error, extra={"request_id": self.id})

    def fail(self, error: Exception) -> None:
        self.decision = "rejected" if isinstance(error, BadRequestError) else "unavailable"
        if isinstance(error, UnavailableError):
            self.note(error)
        elif not isinstance(error, BadRequestError):
            log.error("Unexpected error", exc_info=error, extra={"request_id": self.id})

    def spent(self, stage: Stage, since: float) -> float:
        """Count the time since a reading of `perf_counter`, and return a new reading."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - since
        return now


class Observer(Protocol):
    def observe(self, record: Record) -> None:
        """Called on the event loop when a request ends. Must not block or raise."""
