"""What the operator API takes and answers. The console draws the same answers.

Times are seconds since 1970.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr

from detector.base import Reason
from guards.base import Outcome, Verdict
from guards.conversation import Conversation, Stretch
from service.models.bundle import Manifest
from service.pipeline.decision import Cause, Result
from service.review.controls import Scope, Switch
from service.review.enrolment import RunState
from service.review.items import Ruling, Severity
from service.review.operations import Traces
from service.store.base import Action

MOST_IDS = 1000

Note = Annotated[str, Field(max_length=500, description="Why, for the audit trail.")]
Label = Annotated[str, Field(max_length=80, description="A name for this kind of prompt.")]
Ids = Annotated[list[str], Field(min_length=1, max_length=MOST_IDS)]


class Body(BaseModel):
    model_config = ConfigDict(
        extra="forbid", str_strip_whitespace=True, use_attribute_docstrings=True
    )


class StreamChange(Body):
    note: Note = ""
    seen: str | None = None
    """The stream's `version`. If it has another by now, the answer is 409."""


class Escalate(StreamChange):
    action: Action | None = None


class FalseAlarm(StreamChange):
    ids: Ids | None = None
    """The prompts to mark honest. By default, those that wait with the severity `alarm`."""
    label: Label = ""


class Rule(Body):
    ids: Ids
    ruling: Ruling
    label: Label = ""
    seen: dict[str, Ruling | None] = {}
    """By item id, the ruling that you saw. If one has another by now, the answer is 409."""


class Flip(Body):
    scope: Scope
    name: str = ""
    off: bool
    note: Note = ""


class Identify(Body):
    key: Annotated[SecretStr, Field(min_length=1)]
    """The API key itself. It is hashed, and not stored."""


class NameKey(Body):
    name: Annotated[str, Field(max_length=80)]
    seen: str | None = None
    """The name that you saw. If the key has another by now, the answer is 409."""


class Answer(BaseModel):
    model_config = ConfigDict(
        from_attributes=True,
        use_attribute_docstrings=True,
        json_schema_serialization_defaults_required=True,
    )


class Problem(Answer):
    code: str
    message: str


class Error(Answer):
    error: Problem


class Rows[T](Answer):
    data: list[T]


class Listing[T](Rows[T]):
    total: int
    has_more: bool


class Caller(Answer):
    id: str
    """The stream's id."""
    credential: str
    """The id of its API key."""
    personal: bool
    user: str | None
    key_name: str = ""
    policy: str = ""
    """That its key came under at its latest request. Empty for none."""


class State(Answer):
    """What happens to a stream's requests now."""

    name: Literal["served", "key_off", "model_off"] | Action
    enforced: bool
    """False in shadow mode, where every request is served whatever the state."""
    label: str
    detail: str


class Escalation(Answer):
    action: Action
    at: float
    request_id: str
    model: str
    bundle: str
    expires: float | None
    reason: Reason
    nearest: str
    margin: float | None
    evidence: list[float | None]
    threshold: float
    sources: dict[str, float]


class Stream(Caller):
    state: State
    escalated: bool
    escalation: Escalation | None
    version: str | None
    """Changes with each escalation and release. Null if this mode does not hold the stream."""
    closed_conversations: int
    prompts: int
    first_seen: float | None
    last_seen: float | None


class Alarm(Escalation):
    stream: Caller
    shadow: bool
    stands: bool
    """Whether its escalation is still the stream's."""
    state: State


class Item(Answer):
    id: str
    at: float
    request_id: str
    stream: Caller
    model: str
    shadow: bool
    policy: str
    severity: Severity
    hits: list[Verdict]
    scored: Verdict | None
    """The verdict that best says why. Its `stretch` refers to the kept conversation."""
    excerpt: str
    """From the conversation, or from the reply if the guard `reply` halted that."""
    marked: tuple[int, int]
    """Where the scored stretch starts and ends in the excerpt."""
    ruling: Ruling | None
    label: str


class WholeItem(Item):
    conversation: Conversation | None
    reply: str | None


class Group(Answer):
    severity: Severity
    streams: int
    items: list[Item]


class Queue(Listing[Group]):
    waiting: int
    grouped: int


class Enrolled(Answer):
    id: str
    at: float
    attack: bool
    topic: bool
    """With `attack`: it is refused for the topic that `label` names, which is no offence."""
    policy: str
    """An honest prompt with one is taught for that policy alone."""
    label: str
    stream: str
    caller: Caller | None
    scored: Verdict | None
    excerpt: str
    marked: tuple[int, int]


class WholeEnrolled(Enrolled):
    conversation: Conversation
    conflicts: list[str]
    """Copies of this prompt with the opposite ruling. They stop enrolment."""


class Act(Answer):
    id: str
    at: float
    actor: str
    action: str
    target: str
    detail: str
    caller: Caller | None = None
    """Who the target is, if it is a stream or a key that is still known."""


class WholeStream(Stream):
    alarms: list[Alarm]
    items: list[Item]
    enrolled: list[Enrolled]
    audit: list[Act]


class Request(Answer):
    id: str
    at: float
    stream: str
    credential: str
    caller: Caller | None
    route: str
    model: str
    bundle: str
    shadow: bool
    policy: str
    decision: Result
    cause: Cause | None
    reason: str
    """Which guard, switch or escalation the cause was."""
    verdicts: list[Verdict]
    evidence: float | None
    threshold: float | None
    items: list[WholeItem]


class Hit(Answer):
    prompt: int
    """Its place in the request. Only a completions request can hold several."""
    guard: str
    outcome: Outcome
    score: float | None
    threshold: float | None
    head: str
    stretch: Stretch | None


class Screened(Answer):
    allow: bool
    decision: Result
    cause: Cause | None
    request_id: str
    stream: str | None
    action: Action | None
    evidence: float | None
    threshold: float | None
    verdicts: dict[str, Outcome]
    hits: list[Hit]


class Key(Answer):
    id: str
    name: str
    policy: str = ""
    streams: int
    """In this server's mode."""
    switch: Switch | None
    """Null unless the key is switched off."""


class Refused(Caller):
    refused: int
    causes: dict[str, int]
    reasons: dict[str, int]
    """As `causes`, with the guard, switch or escalation after a colon."""
    last_at: float


class ShadowReport(Listing[Refused]):
    since: float | None
    requests: int
    decisions: dict[str, int]
    policies: dict[str, dict[str, int]]
    """The part of `decisions` that each policy has."""


class Hour(Answer):
    id: str
    at: float
    counts: dict[str, int]


class Status(Answer):
    shadow: bool
    policies: dict[str, Literal["enforce", "shadow", "off"]]
    problems: list[str]
    streams: int
    escalated: int
    waiting: int
    rulings: int
    """Prompts that are kept to learn from."""
    enrolled: int
    """Prompts that the bundle now serving was taught. With several models, the fewest."""
    sampled: int
    bundles: dict[str, str]
    bundles_waiting: dict[str, str]
    """New start-up bundles that have yet to be taught, by model."""
    switches: list[Switch]
    hours: list[Hour]


class BundleVersion(Answer):
    id: str
    at: float
    actor: str
    size: int
    manifest: Manifest
    active: bool = False
    previous: bool = False


class Uploaded(Answer):
    id: str
    model: str


class Activated(Answer):
    active: str


class Run(Answer):
    id: str
    at: float
    model: str
    started: float
    output: str
    exit_code: int | None
    state: RunState
    bundle: str
    """The bundle that it activated."""


class Ruled(Answer):
    enrolled: int
    conflicts: list[str]
    """Enrolled copies of these prompts with the opposite ruling. They stop enrolment."""


class Corrected(Ruled):
    """A stream after a false alarm."""

    stream: Stream
    marked: int
    enrolment: Run | None
    """Null if none was started: no text was kept, rulings conflict, or one is running."""


class Erased(Answer):
    erased: int
    """Prompts."""


class ErasedCaller(Erased):
    streams: list[str]
    traces: Traces


class Flipped(Answer):
    scope: Scope
    name: str
    off: bool
