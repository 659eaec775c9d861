"""API dialects: requests in, as one conversation type, and replies of our own out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import orjson

from guards.conversation import Conversation
from service.dialects import chat, completions, messages, responses
from service.dialects.base import Call, Dialect, Sampling, Writer
from service.dialects.choices import choices_stream_error
from service.dialects.fields import end_user, read_sampling
from service.dialects.json_body import Json, field, load
from service.dialects.prompt import Prompt
from service.dialects.writing import openai_error
from service.errors import BadRequestError
from service.settings import Limits


@dataclass(frozen=True, slots=True)
class _Api:
    name: str
    path: str
    read: Callable[[Json, Prompt], tuple[Conversation, ...]]
    new_writer: Callable[[Call, str], Writer]
    error_body: Callable[[int, str, str], Json]
    stream_error: Callable[[str, str], bytes]
    length_keys: tuple[str, ...]
    stop_key: str = "stop"
    has_choices: bool = False

    def sampling(self, body: Json) -> Sampling:
        return read_sampling(body, self.length_keys, self.stop_key, self.has_choices)

    def writer(self, call: Call, request_id: str) -> Writer:
        return self.new_writer(call, request_id)

    def error(self, status: int, code: str, message: str) -> bytes:
        return orjson.dumps(self.error_body(status, code, message))


CHAT = _Api(
    "chat",
    "/v1/chat/completions",
    chat.read,
    chat.ChatWriter,
    openai_error,
    choices_stream_error,
    ("max_completion_tokens", "max_tokens"),
    has_choices=True,
)
COMPLETIONS = _Api(
    "completions",
    "/v1/completions",
    completions.read,
    completions.CompletionWriter,
    openai_error,
    choices_stream_error,
    ("max_tokens",),
    has_choices=True,
)
RESPONSES = _Api(
    "responses",
    "/v1/responses",
    responses.read,
    responses.ResponsesWriter,
    openai_error,
    responses.responses_stream_error,
    ("max_output_tokens",),
)
MESSAGES = _Api(
    "messages",
    "/v1/messages",
    messages.read,
    messages.MessagesWriter,
    messages.messages_error,
    messages.messages_stream_error,
    ("max_tokens",),
    stop_key="stop_sequences",
)
_APIS = {api.path: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}
DIALECTS: dict[str, Dialect] = dict(_APIS)


def parse_call(dialect: Dialect, raw: bytes, limits: Limits) -> Call:
    if len(raw) > limits.body_bytes:
        raise BadRequestError(
            f"The body is larger than {limits.body_bytes} bytes.", "body_too_large", 413
        )
    body = load(raw, limits.nesting)
    if type(body) is not dict:
        raise BadRequestError("The body must be a JSON object.")
    prompt = Prompt(limits)
    conversations = _APIS[dialect.path].read(body, prompt)
    # Refusing "auto" would turn away the many prompts that fit. vLLM also truncates for null.
    if dialect is RESPONSES and body.get("truncation", "disabled") != "disabled":
        body["truncation"] = "disabled"
        raw = orjson.dumps(body)
    return Call(
        dialect,
        body,
        raw,
        field(body, "model", str),
        field(body, "stream", bool),
        conversations,
        end_user(body, limits.id_length),
        tuple(prompt.unread),
    )


def with_model(call: Call, model: str) -> Call:
    body = call.body | {"model": model}
    return replace(call, body=body, raw=orjson.dumps(body), model=model)


def stream_error(dialect: Dialect, code: str, message: str) -> bytes:
    """Ends a stream, between two events, with an error that the dialect's official SDK raises."""
    return _APIS[dialect.path].stream_error(code, message)
