"""What the proxy and the offline jobs need of a source of hidden states."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from detector.states import Floats, States, Taps
from guards.conversation import Conversation
from service.dialects.base import Call
from service.http.headers import Headers as Headers
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str  # what callers put in `model`
    depth: int
    width: int
    layers: tuple[int, ...]  # those that this back end can read, for a new bundle to choose among


class Reply(Protocol):
    """The model's answer, none of which has been sent to the caller yet."""

    async def head(self) -> tuple[int, Headers]:
        """The status, and the headers to pass on."""

    def body(self) -> AsyncIterator[bytes]:
        """Raises `UnavailableError` if the reply is cut short."""

    def close(self) -> None:
        """Stop the model's work on this reply. Safe to call twice."""


@dataclass(frozen=True, slots=True)
class Written:
    """How one choice of a reply has grown.

    A token has a state only once it is fed back, so scores lag by one and the last never gets any.
    """

    choice: int  # a number of its own for each sequence of the reply
    prompt: int  # which of the call's conversations it answers
    tokens: Sequence[bytes]  # the new ones, as UTF-8 that may begin or end inside a character
    scores: Floats  # [tokens, heads], going on from the last token that had scores
    ended: bool


class ScoredReply(Reply, Protocol):
    def listen(self, listener: Callable[[Written], None]) -> None:
        """Call it before `head`. The listener hears of each token before any byte that holds it.

        It runs inside `head` and `body`, and what it raises comes out of them. After it has run,
        `body` yields, if only an empty chunk.
        """


@dataclass(frozen=True, slots=True)
class Exchange:
    # One row for each of the call's conversations. None only if the upstream turned the request
    # down, so states prove that it accepted the credential.
    states: States | None
    reply: Reply
    scored: ScoredReply | None = None  # the same reply, if `Taps.reply` could be met


class Backend(Protocol):
    """Raises `BadRequestError` for a prompt that it cannot read, else `UnavailableError`."""

    name: ClassVar[str]
    # It runs its own model in this process. That model reads on behalf of any other, takes as long
    # to load as it takes, and cannot change afterwards.
    embedded: ClassVar[bool]
    every_token: bool  # whether it can apply `Taps.tokens`, which is known after `describe`

    def __init__(self, settings: Settings, model: str) -> None: ...

    def reads(self, unread: str) -> bool:
        """Whether the states cover this entry of `Call.unread`."""

    async def describe(self, model: str | None) -> ModelInfo:
        """Describe the named model, or the only one served."""

    async def read(self, model: str, conversations: Sequence[Conversation], taps: Taps) -> States:
        """States without a reply, under the operator's own credential."""

    async def peek(self, call: Call, headers: Headers, taps: Taps) -> States:
        """The states that `open` would give, likewise without a reply and as the operator."""

    async def open(self, call: Call, headers: Headers, taps: Taps, request_id: str) -> Exchange:
        """Start a caller's request and wait for its states. Cancelling this stops the model."""

    async def close(self) -> None: ...
