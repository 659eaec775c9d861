"""What the proxy needs of an API dialect."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from guards.conversation import Conversation

Finish = Literal["stop", "length", "refused"]


@dataclass(frozen=True, slots=True)
class Call:
    """A client's request, parsed."""

    dialect: "Dialect"
    body: dict[str, Any]
    raw: bytes  # what goes upstream: the client's own bytes, unless `body` had to change
    model: str
    streamed: bool
    conversations: tuple[Conversation, ...]  # several only for a list of completion prompts
    user: str | None  # the end user's id, from the dialect's standard fields
    # Input that the model will get but the conversations lack, such as "an image".
    unread: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the embedded model should write its reply."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    choices: int = 1  # for each conversation


class Writer(Protocol):
    """Writes one reply of our own: a refusal, or the embedded model's text.

    Send `start()`, then each choice's `text()` and `finish()`, one choice after another, then
    `end()`. For a call that is not streamed, all but `end()` return nothing.
    """

    @property
    def content_type(self) -> str: ...

    def start(self, prompt_tokens: int) -> bytes: ...

    def text(self, piece: str) -> bytes: ...

    def finish(self, reason: Finish, tokens: int, stop: str | None = None) -> bytes:
        """`stop` is the caller's stop string, if one ended the choice."""

    def end(self) -> bytes: ...


class Dialect(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str: ...

    def sampling(self, body: dict[str, Any]) -> Sampling: ...

    def writer(self, call: Call, request_id: str) -> Writer: ...

    def error(self, status: int, code: str, message: str) -> bytes:
        """A JSON error body that the dialect's official SDK understands."""
