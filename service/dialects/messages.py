"""Anthropic messages."""

from functools import partial

import orjson

from guards.conversation import Conversation, Message
from service.dialects.base import Call, Dialect, Finish
from service.dialects.fields import known_fields, read_common, read_sampling
from service.dialects.json_body import Json, field, objects
from service.dialects.prompt import PART_KEYS, Prompt, is_text_document, role_of, server_tool
from service.dialects.reply_text import Pieces, ReplyReader, collect
from service.dialects.writing import BaseEnding, BaseWriter, named_event

_FIELDS = known_fields("messages", "system", "tools", "output_config", "output_format")
_REASONS = {"stop": "end_turn", "length": "max_tokens", "refused": "refusal"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def read(body: Json, prompt: Prompt) -> tuple[Conversation, ...]:
    messages = objects(body, "messages")
    prompt.limit_messages(len(messages))
    read_common(body, _FIELDS, prompt)
    if system := prompt.content(body.get("system")):
        prompt.messages.append(Message("system", system))
    for message in messages:
        _read_message(message, prompt)
    for tool in objects(body, "tools"):
        prompt.tool(tool, "input_schema")
    if body.get("mcp_servers"):
        prompt.cannot_read(server_tool("mcp_servers"))
    prompt.output_format(field(field(body, "output_config", dict), "format", dict))
    prompt.output_format(field(body, "output_format", dict))
    # vLLM does not continue a last assistant message here: it starts a new turn after it.
    return (prompt.conversation("chat"),)


def _read_message(message: Json, prompt: Prompt) -> None:
    role, content = role_of(message), message.get("content")
    prompt.rest(message, ("role", "content"))
    if type(content) is not list:
        prompt.messages.append(Message(role, prompt.content(content)))
        return
    texts, reasoning, calls = [], [], []
    before = len(prompt.messages)
    for block in objects(message, "content"):
        kind = block.get("type")
        if kind == "tool_use":
            prompt.rest(block, PART_KEYS | {"id", "name", "input", "caller"})
            name, call_id = field(block, "name", str), prompt.label(block, "id")
            calls.append(prompt.call(name, block.get("input"), call_id))
        elif kind == "tool_result":
            prompt.rest(block, PART_KEYS | {"tool_use_id", "content"})
            text, call_id = prompt.content(block.get("content")), prompt.label(block, "tool_use_id")
            prompt.messages.append(Message("tool", text, call_id=call_id))
            if role != "user" and type(block.get("content")) is list:
                prompt.extra(block["content"])  # vLLM prints such a list whole
        elif is_text_document(block):  # fetched, like a tool's result, and not the user's words
            prompt.messages.append(Message("tool", prompt.part(block)))
        elif kind == "thinking":
            reasoning.append(prompt.part(block))
        elif kind != "redacted_thinking":  # the server's own words, sealed by it
            texts.append(prompt.part(block))
    if texts or reasoning or calls or len(prompt.messages) == before:
        text, thoughts = prompt.join(texts), prompt.join(reasoning)
        prompt.messages.append(Message(role, text, tuple(calls), "", thoughts))


def messages_error(status: int, code: str, message: str) -> Json:
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def messages_stream_error(code: str, message: str) -> bytes:
    return named_event("error", error=messages_error(502, code, message)["error"])


def text_block_start(index: int) -> bytes:
    block = {"type": "text", "text": ""}
    return named_event("content_block_start", index=index, content_block=block)


def text_block_delta(index: int, text: str) -> bytes:
    delta = {"type": "text_delta", "text": text}
    return named_event("content_block_delta", index=index, delta=delta)


def _ending(reason: Finish, stop: str | None, explanation: str | None = None) -> Json:
    ending: Json = {
        "stop_reason": "stop_sequence" if stop else _REASONS[reason],
        "stop_sequence": stop,
    }
    if explanation is not None:
        ending["stop_details"] = {"type": "refusal", "category": None, "explanation": explanation}
    return ending


def block_stop(index: int) -> bytes:
    return named_event("content_block_stop", index=index)


def message_end(ending: Json, tokens: int) -> bytes:
    delta = named_event("message_delta", delta=ending, usage={"output_tokens": tokens})
    return delta + named_event("message_stop")


class MessagesWriter(BaseWriter):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.reason: Finish = "stop"
        self.stop: str | None = None

    def opening(self) -> bytes:
        start = named_event("message_start", message=self._message([]))
        return start if self.apart else start + text_block_start(0)

    def delta(self, piece: str) -> bytes:
        return b"" if self.apart else text_block_delta(0, piece)

    def finish(self, reason: Finish, tokens: int, stop: str | None = None) -> bytes:
        self.reason, self.tokens, self.stop = reason, tokens, stop
        return b""

    def end(self) -> bytes:
        text = "".join(self.pieces)
        ending = _ending(self.reason, self.stop, text if self.apart else None)
        if self.call.streamed:
            return (b"" if self.apart else block_stop(0)) + message_end(ending, self.tokens)
        content = [] if self.apart else [{"type": "text", "text": text}]
        return orjson.dumps(self._message(content) | ending)

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": "msg_" + self.request_id,
            "type": "message",
            "role": "assistant",
            "model": self.call.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": self.tokens},
        }


class MessagesReader(ReplyReader):
    def _read(self, payload: Json, pieces: Pieces) -> None:
        kind = payload["type"]
        if kind in ("message", "message_start"):
            content = payload.get("message", payload)["content"]
            collect({"content": content}, 0, "text", 0, pieces)
        elif kind not in ("error", "message_delta"):
            collect(payload, 0, "text", int(payload.get("index", 0)), pieces)


class MessagesEnding(BaseEnding):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.blocks = 0
        self.in_block = False
        self.spoken = False

    def sent(self, event: Json) -> None:
        kind = event["type"]
        if kind == "message_start":
            self.begun = event
        elif kind == "content_block_start":
            self.blocks += 1
            self.in_block = True
        elif kind == "content_block_stop":
            self.in_block = False
        elif type(delta := event.get("delta")) is dict and delta.get("text"):
            self.spoken = True

    def _rest(self, begun: Json, message: str) -> bytes:
        if self.call.structured:  # a block is left open, since the SDK parses one that ends
            return message_end(_ending("refused", None, message), 0)
        return (
            (block_stop(self.blocks - 1) if self.in_block else b"")
            + text_block_start(self.blocks)
            + text_block_delta(self.blocks, self.after_gap(message, self.spoken))
            + block_stop(self.blocks)
            + message_end(_ending("refused", None), 0)
        )


MESSAGES = Dialect(
    name="messages",
    path="/v1/messages",
    read=read,
    sampling=partial(read_sampling, length_keys=("max_tokens",), stop_key="stop_sequences"),
    writer=MessagesWriter,
    reply_reader=MessagesReader,
    ending=MessagesEnding,
    error_body=messages_error,
    stream_error=messages_stream_error,
)
