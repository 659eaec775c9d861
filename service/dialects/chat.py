"""OpenAI chat completions."""

from functools import partial

import orjson

from guards.conversation import Conversation, Message, Shape, ToolCall
from service.dialects.base import Dialect
from service.dialects.choices import (
    ChoicesEnding,
    ChoicesReader,
    ChoicesWriter,
    choices_stream_error,
)
from service.dialects.fields import known_fields, read_common, read_sampling, unsupported
from service.dialects.json_body import Json, field, objects
from service.dialects.prompt import ROLES, Prompt, join, role_of
from service.dialects.writing import openai_error

_FIELDS = known_fields(
    "messages",
    "tools",
    "functions",
    "response_format",
    "add_generation_prompt",
    "continue_final_message",
)
_MESSAGE_KEYS = frozenset(
    (
        "role",
        "content",
        "refusal",
        "reasoning",
        "reasoning_content",
        "tool_calls",
        "function_call",
        "tool_call_id",
        "cache_control",
    )
)


def read(body: Json, prompt: Prompt) -> tuple[Conversation, ...]:
    messages = objects(body, "messages")
    prompt.limit_messages(len(messages))
    read_common(body, _FIELDS, prompt)
    for message in messages:
        prompt.messages.append(read_message(message, prompt))
    for tool in objects(body, "tools"):
        if function := field(tool, "function", dict):
            _read_function(function, prompt)
            prompt.label(tool, "type")
            prompt.rest(tool, ("type", "function", "cache_control"))
        else:
            prompt.tool(tool, "parameters")
    for function in objects(body, "functions"):
        _read_function(function, prompt)
    read_response_format(body, prompt)
    return (prompt.conversation(_shape(body)),)


def read_response_format(body: Json, prompt: Prompt) -> None:
    if form := field(body, "response_format", dict):
        prompt.output_format(field(form, "json_schema", dict))
        prompt.rest(form, ("type", "json_schema"))


def read_message(message: Json, prompt: Prompt) -> Message:
    content, role = message.get("content"), message.get("role")
    if len(message) == 2 and type(content) is str and type(role) is str and role in ROLES:
        return Message(ROLES[role], content)
    prompt.rest(message, _MESSAGE_KEYS)
    calls = [_tool_call(call, prompt) for call in objects(message, "tool_calls")]
    if function := field(message, "function_call", dict):
        calls.append(_tool_call({"function": function}, prompt))
    reasoning = (field(message, key, str) for key in ("reasoning", "reasoning_content"))
    return Message(
        role_of(message),
        join([prompt.content(content), field(message, "refusal", str)]),
        tuple(calls),
        prompt.label(message, "tool_call_id"),
        join(list(dict.fromkeys(reasoning))),
    )


def _read_function(function: Json, prompt: Prompt) -> None:
    prompt.label(function, "type")
    prompt.tool(function | {"type": "function"}, "parameters")


def _tool_call(call: Json, prompt: Prompt) -> ToolCall:
    holder, key = ("function", "arguments") if call.get("function") else ("custom", "input")
    function = field(call, holder, dict)
    prompt.rest(call, ("id", "type", "index", holder))
    prompt.rest(function, ("name", key, "parsed_arguments"))
    field(call, "index", int)
    prompt.label(call, "type")
    read = prompt.call(field(function, "name", str), function.get(key), prompt.label(call, "id"))
    # The SDK's copy of the arguments. Some templates print the whole function.
    if orjson.dumps(parsed := function.get("parsed_arguments")).decode() != read.arguments:
        prompt.extra(parsed)
    return read


def _shape(body: Json) -> Shape:
    if field(body, "continue_final_message", bool):
        return "prefill"
    if "add_generation_prompt" in body and not field(body, "add_generation_prompt", bool):
        raise unsupported(
            "add_generation_prompt: false",
            "without `continue_final_message`, the prompt ends on a token that cannot be checked",
        )
    return "chat"


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, text: str) -> Json:
        said = {"refusal" if self.apart else "content": text}
        if not self.call.streamed:
            return {"message": {"role": "assistant", "content": None, "refusal": None} | said}
        if self.fresh:
            return {"delta": {"role": "assistant"} | said}
        return {"delta": said if text else {}}


class ChatEnding(ChoicesEnding):
    def content(self, text: str, role: Json) -> Json:
        return {"delta": role | {"refusal" if self.call.structured else "content": text}}


CHAT = Dialect(
    name="chat",
    path="/v1/chat/completions",
    read=read,
    sampling=partial(
        read_sampling, length_keys=("max_completion_tokens", "max_tokens"), several=True
    ),
    writer=ChatWriter,
    reply_reader=ChoicesReader,
    ending=ChatEnding,
    error_body=openai_error,
    stream_error=choices_stream_error,
    has_choices=True,
)
