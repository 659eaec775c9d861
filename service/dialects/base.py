"""What the proxy needs of an API dialect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import orjson

from guards.conversation import Conversation
from service.dialects.json_body import Json
from service.dialects.prompt import Prompt
from service.dialects.reply_text import ReplyReader

Finish = Literal["stop", "length", "refused"]
MAX_CHOICES = 128  # OpenAI's limit
_FORM_FIELDS = (
    *(("response_format",), ("text", "format"), ("output_config", "format"), ("output_format",)),
    *(("structured_outputs",), ("guided_json",), ("tool_choice",), ("function_call",)),
)
_FREE_FORMS = (None, "text", "auto", "none")


@dataclass(frozen=True, slots=True)
class Call:
    """A client's request, parsed."""

    dialect: Dialect
    body: Json
    raw: bytes  # what goes upstream: the client's own bytes, unless `body` had to change
    model: str
    streamed: bool
    conversations: tuple[Conversation, ...]  # several only for a list of completion prompts
    user: str | None  # the end user's id, from the dialect's standard fields
    # Input that the model will get but the conversations lack, such as "an image".
    unread: tuple[str, ...] = ()
    # Of that input, by the place of its message: two chats can differ in their images alone.
    unread_digests: Mapping[int, bytes] = field(default_factory=dict)

    @property
    def structured(self) -> bool:
        """Whether a program will parse the reply, as JSON or as a call that it demanded."""
        return any(_form(self.body, path) not in _FREE_FORMS for path in _FORM_FIELDS)

    @property
    def choices(self) -> int:
        """How many replies it asks for."""
        each = self.body.get("n") if self.dialect.has_choices else 1
        each = min(each, MAX_CHOICES) if type(each) is int and each > 0 else 1
        return len(self.conversations) * each


def _form(value: object, path: tuple[str, ...]) -> object:
    for key in path:
        value = value.get(key) if type(value) is dict else None
    if type(value) is dict:  # `allowed_tools` has a mode
        return value.get("mode") or value.get("type") or value or None
    return value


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

    apart: bool  # set it before `start()`: the text is a refusal that no parser should get

    @property
    def content_type(self) -> str: ...

    def start(self, prompt_tokens: int) -> bytes: ...

    def text(self, piece: str) -> bytes: ...

    def finish(self, reason: Finish, tokens: int, stop: str | None = None) -> bytes:
        """`stop` is the caller's stop string, if one ended the choice."""

    def end(self) -> bytes: ...


class Ending(Protocol):
    """Ends a blocked stream in good form, from wherever the client has got to."""

    def sent(self, event: Json) -> None: ...

    def refusal(self, message: str) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Dialect:
    """One API, such as chat completions. Each has a file of its own, and a line in `DIALECTS`."""

    name: str
    path: str
    read: Callable[[Json, Prompt], tuple[Conversation, ...]]
    sampling: Callable[[Json], Sampling]
    writer: Callable[[Call, str], Writer]  # these two take the request's id
    ending: Callable[[Call, str], Ending]
    reply_reader: Callable[[], ReplyReader]
    error_body: Callable[[int, str, str], Json]  # from a status, a code and a message
    # Ends a stream, between two events, with an error that the dialect's official SDK raises.
    stream_error: Callable[[str, str], bytes]
    has_choices: bool = False  # a request can ask for `n` replies
    # From a body and `allow_unread`: the fields to replace, so that only what was checked runs.
    changes: Callable[[Json, bool], Json] = lambda body, allow_unread: {}

    def error(self, status: int, code: str, message: str) -> bytes:
        """A JSON error body that the dialect's official SDK understands."""
        return orjson.dumps(self.error_body(status, code, message))
