"""What happened to one request. Metrics, logs, review and webhooks all read this and no more."""

from dataclasses import dataclass, field
from typing import Protocol

from detector.base import Reading
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from service.errors import Dependency
from service.pipeline.case import Case, Stage
from service.pipeline.decision import Cause, Result
from service.store.base import Action, Escalation, Stream


@dataclass(slots=True)
class Record:
    """A request's `Decision`, laid out for its readers, with the facts of its HTTP exchange."""

    id: str
    at: float  # seconds since 1970
    route: str  # such as a dialect's name, "models" or "other": never the caller's spelling
    shadow: bool = False
    policy: str = ""
    off: bool = False  # its policy checks nothing
    traceparent: str = ""  # the request header, so that spans join the caller's trace
    status: int = 0
    decision: Result = "abandoned"
    cause: Cause | None = None  # of a refusal
    switch: str = ""  # the scope of the off switch that refused it
    failures: list[Dependency] = field(default_factory=list)
    model: str = ""  # the bundle's model, never the caller's spelling
    bundle: str = ""
    stream: Stream | None = None
    action: Action | None = None  # of the stream's escalation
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
    def of(cls, case: Case, route: str, status: int) -> Record:
        decision = case.decision()
        record = cls(
            id=case.id,
            at=case.at,
            route=route,
            shadow=case.mode.shadow,
            policy=case.policy.name,
            off=not case.mode.checking,
            traceparent=dict(case.headers).get(b"traceparent", b"").decode("latin-1"),
            status=status,
            decision=decision.result,
            cause=decision.cause,
            switch=decision.switched_off.scope if decision.switched_off else "",
            failures=list(decision.failures),
            model=decision.model,
            bundle=decision.bundle,
            stream=decision.stream,
            action=decision.escalation.action if decision.escalation else None,
            accepted=decision.states is not None,
            conversations=tuple([prompt.conversation for prompt in decision.prompts]),
            states=decision.states,
            verdicts=decision.verdicts,
            reading=decision.reading,
            raised=decision.raised,
            seconds=case.seconds,
        )
        for index, prompt in enumerate(decision.prompts):
            if hits := [verdict for verdict in prompt.verdicts if verdict.hit]:
                record.hits[index] = hits
            if prompt.fresh and prompt.reading:
                record.fresh[index] = prompt.reading
            if prompt.raised:
                record.alarming += (index,)
            if prompt.blocked_reply is not None:
                record.blocked_reply, record.replied_to = prompt.blocked_reply, index
        return record


class Observer(Protocol):
    def observe(self, record: Record) -> None:
        """Called on the event loop when a request ends. Must not block or raise."""
