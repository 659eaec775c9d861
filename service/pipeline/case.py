"""One request on its way to a decision. The steps note facts here, and `decision` weighs them."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from detector.base import Observations, Reading
from detector.heads.injection import INJECTION
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from guards.hidden.fitting import TOPIC
from guards.hidden.scope import fetched_texts
from guards.runner import blocking, offences
from guards.trusted import without_scores
from service.dialects.base import Call
from service.errors import BadRequestError, Dependency, UnavailableError
from service.http.headers import Headers
from service.models.checks import PromptChecks
from service.pipeline.decision import Cause, Decision, Judgement, Result, SwitchedOff
from service.pipeline.mode import Mode
from service.pipeline.policies import Policy
from service.settings import Refusal
from service.store.base import Action, Escalation, Stream, StreamState, severity

log = logging.getLogger(__name__)

Stage = Literal["parse", "store", "states", "guards", "detector", "total"]


@dataclass(slots=True)
class PromptFacts:
    """A `Judgement` in the making."""

    conversation: Conversation
    chain: list[bytes] = field(default_factory=list)  # see `Identity.chain`
    verdicts: list[Verdict] = field(default_factory=list)
    reading: Reading | None = None
    fresh: bool = False
    raised: list[tuple[Stream, Escalation]] = field(default_factory=list)
    blocked_reply: str | None = None

    @property
    def planted(self) -> bool:
        """Whether instructions were found in its tool results or documents."""
        return any(verdict.hit and verdict.guard == INJECTION for verdict in self.verdicts)

    def own_offences(self) -> list[Verdict]:
        """Beside planted instructions, only those that are known to lie in the caller's words."""
        found = offences(self.verdicts)
        if not (found and self.planted):
            return found
        fetched = fetched_texts(self.conversation)
        return [each for each in found if each.stretch and each.stretch.text not in fetched]

    def own_states(self, states: States) -> States | None:
        """Without the scores of what was fetched. None if the texts have no scores of their own."""
        if states.tokens is None:
            return None
        chat = self.conversation
        glued = range(len(chat.texts()), len(chat.texts()) + len(chat.glued))  # copies of texts
        return without_scores(states, [*fetched_texts(chat), *glued])

    def judgement(self) -> Judgement:
        verdicts, raised = tuple(self.verdicts), tuple(self.raised)
        return Judgement(
            self.conversation, verdicts, self.reading, self.fresh, raised, self.blocked_reply
        )


@dataclass(slots=True)
class Case:
    policy: Policy
    mode: Mode  # the policy's, unless an off switch overrides it
    headers: Headers
    hold: Callable[[int], None]  # counts memory against the worker's budget, or raises
    id: str = field(default_factory=lambda: f"req_{os.urandom(12).hex()}")
    at: float = field(default_factory=time.time)
    seconds: dict[Stage, float] = field(default_factory=dict)

    call: Call | None = None  # as it goes upstream: a routed one names another model
    checks: PromptChecks | None = None
    prompts: list[PromptFacts] = field(default_factory=list)
    states: States | None = None
    stream: Stream | None = None
    # False if the store is down and we fail open, or the stream was released meanwhile.
    tracked: bool = False
    standing: StreamState = field(default_factory=StreamState)
    imposed: Escalation | None = None  # by an operator, on the key of this end user
    window: Observations | None = None
    window_total: int = 0  # how many prompts that window has seen

    cause: Cause | None = None
    switched_off: SwitchedOff | None = None
    failures: list[Dependency] = field(default_factory=list)
    # The kind of error that the caller got. The error itself would keep the whole request alive.
    ended: Result | None = None
    routable: bool = True  # False for a gateway that can be told only yes or no
    routed: bool = False
    skipped_checks: bool = False
    finished: bool = False
    writing: bool = False  # a client that leaves now must not cost an observation or an alarm

    @property
    def escalation(self) -> Escalation | None:
        return max(self.standing.escalation, self.imposed, key=severity)

    @property
    def action(self) -> Action | None:
        return escalation.action if (escalation := self.escalation) else None

    @property
    def refuses(self) -> bool:
        return self.cause is not None and self.mode.enforcing

    @property
    def refusal(self) -> Refusal:
        """What a refused caller is told. Only a topic is named, since it is no secret."""
        settings = self.policy.settings
        blocked = blocking(verdict for prompt in self.prompts for verdict in prompt.verdicts)
        if self.cause != "guard" or {verdict.guard for verdict in blocked} != {TOPIC}:
            return settings.refusal
        topic = settings.guards.topic
        message = topic.messages.get(blocked[0].head, topic.message)
        return settings.refusal.model_copy(update={"message": message})

    def refuse(self, cause: Cause) -> None:
        """The first cause stands."""
        self.cause = self.cause or cause

    def note(self, error: Exception) -> None:
        """Count and log a failure, once for each dependency."""
        if isinstance(error, UnavailableError):
            if error.dependency not in self.failures:
                self.failures.append(error.dependency)
                log.warning("%s", error, extra={"request_id": self.id})
        elif not isinstance(error, BadRequestError):
            log.error("Unexpected error", exc_info=error, extra={"request_id": self.id})

    def tolerate(self, error: UnavailableError) -> None:
        """Note a failure, and raise it if we fail closed. A refusal already made stands."""
        self.note(error)
        if not (self.mode.tolerates(error) or self.cause):
            raise error

    def fail(self, error: Exception) -> None:
        self.note(error)
        self.ended = "rejected" if isinstance(error, BadRequestError) else "unavailable"

    def spent(self, stage: Stage, since: float) -> float:
        """Count the time since a reading of `perf_counter`, and return a new reading."""
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - since
        return now

    def decision(self) -> Decision:
        named = self.checks or self.switched_off
        return Decision(
            result=self._result(),
            cause=self.cause,
            switched_off=self.switched_off,
            refuses=self.refuses,
            failures=tuple(self.failures),
            model=named.model if named else "",
            bundle=self.checks.bundle if self.checks else "",
            stream=self.stream,
            escalation=self.escalation,
            states=self.states,
            prompts=tuple([prompt.judgement() for prompt in self.prompts]),
        )

    def _result(self) -> Result:
        if self.ended:
            return self.ended
        if self.cause:
            return "refused"
        if not self.finished:
            return "abandoned"
        if self.failures or self.skipped_checks:
            return "unchecked"
        return "routed" if self.routed else "served"
