"""OpenAI responses."""

from collections import defaultdict
from dataclasses import dataclass
from dataclasses import field as default
from functools import partial
from typing import Any

import orjson

from guards.conversation import Conversation, Message, Shape, ToolCall
from service.dialects.base import Call, Dialect, Finish
from service.dialects.chat import read_message
from service.dialects.fields import known_fields, read_common, read_sampling
from service.dialects.json_body import Json, field, objects
from service.dialects.prompt import STORED, Prompt, join, unknown
from service.dialects.reply_text import Channel, Pieces, ReplyReader, collect
from service.dialects.writing import BaseEnding, BaseWriter, named_event, openai_error

_STORED_FIELDS = ("previous_response_id", "conversation", "prompt")
_FIELDS = known_fields("input", "instructions", "tools", "text", "truncation", *_STORED_FIELDS)
_ITEM_KEYS = frozenset(("type", "id", "status", "phase"))
_CALL_KEYS = _ITEM_KEYS | {"name", "call_id", "parsed_arguments", "execution"}
# Items that are all text, and the field that holds it.
_CALL_INPUT = {
    **dict.fromkeys(("function_call", "tool_search_call"), "arguments"),
    **dict.fromkeys(("local_shell_call", "shell_call", "web_search_call"), "action"),
    "custom_tool_call": "input",
    "apply_patch_call": "operation",
}
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_DATA_OUTPUTS = {
    **dict.fromkeys(("local_shell_call_output", "shell_call_output"), "output"),
    "apply_patch_call_output": "output",
    "tool_search_output": "tools",
}
_INCOMPLETE = {"length": "max_output_tokens", "refused": "content_filter"}


@dataclass(slots=True)
class _Turn:
    """The items that make up one assistant message of a chat."""

    text: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = default(default_factory=list)

    def message(self) -> Message:
        return Message("assistant", self.text or "", tuple(self.calls), "", self.reasoning or "")


def read(body: Json, prompt: Prompt) -> tuple[Conversation, ...]:
    given = body.get("input")
    items = [{"role": "user", "content": given}] if type(given) is str else objects(body, "input")
    prompt.limit_messages(len(items))
    read_common(body, _FIELDS, prompt)
    if stored := [body[key] for key in _STORED_FIELDS if body.get(key) is not None]:
        prompt.cannot_read(STORED, stored)
    if instructions := field(body, "instructions", str):
        prompt.messages.append(Message("system", instructions))
    turns: list[Message | _Turn] = []
    for item in items:
        prompt.unfinished = len(turns)
        _read_item(item, turns, prompt)
    prompt.messages.extend(turn.message() if isinstance(turn, _Turn) else turn for turn in turns)
    _read_tools(_tools_to_check(body), prompt)
    prompt.output_format(field(field(body, "text", dict), "format", dict))
    return (prompt.conversation(_shape(items)),)


def changes(body: Json, allow_unread: bool) -> Json:
    changed: Json = {}
    # The server must not cut the prompt that was checked, as vLLM does for "auto" and for null.
    # Refusing those would turn away the many prompts that fit.
    if body.get("truncation", "disabled") != "disabled":
        changed["truncation"] = "disabled"
    if not allow_unread and len(tools := _tools_to_check(body)) < len(objects(body, "tools")):
        changed["tools"] = tools
    return changed


def _tools_to_check(body: Json) -> list[Json]:
    """Codex offers `web_search` with every request. vLLM ignores it, and no server need get it."""
    tools = objects(body, "tools")
    if body.get("tool_choice") not in (None, "auto", "none"):  # it may be the one that is demanded
        return tools
    return [tool for tool in tools if tool.get("type") != "web_search"]


def _read_tools(tools: list[Json], prompt: Prompt) -> None:
    for tool in tools:
        prompt.tool(tool, "parameters")


def _read_item(item: Json, turns: list[Message | _Turn], prompt: Prompt) -> None:
    kind = field(item, "type", str)
    if kind in _CALL_INPUT:
        prompt.label(item, "execution")
        prompt.rest(item, _CALL_KEYS | {_CALL_INPUT[kind]})
        name, call_id = field(item, "name", str), prompt.label(item, "call_id")
        _turn(turns).calls.append(prompt.call(name or kind, item.get(_CALL_INPUT[kind]), call_id))
    elif kind in _OUTPUTS:
        prompt.rest(item, _ITEM_KEYS | {"call_id", "output"})
        text = prompt.content(item.get("output"))
        turns.append(Message("tool", text, call_id=prompt.label(item, "call_id")))
    elif kind in _DATA_OUTPUTS:
        prompt.label(item, "execution")
        prompt.rest(item, _ITEM_KEYS | {"call_id", "execution", _DATA_OUTPUTS[kind]})
        for tool in objects(item, "tools"):  # the model may now call them
            prompt.runs_on_server(tool)
        data = item.get(_DATA_OUTPUTS[kind]) or ""
        text = data if type(data) is str else orjson.dumps(data).decode()
        turns.append(Message("tool", text, call_id=prompt.label(item, "call_id")))
    elif kind == "additional_tools":
        prompt.rest(item, _ITEM_KEYS | {"role", "tools"})
        prompt.label(item, "role")
        _read_tools(objects(item, "tools"), prompt)
    elif kind == "configuration_update" and not item.get("tools"):  # such as reasoning effort
        prompt.rest(item, _ITEM_KEYS | {"tools"})
    elif kind == "agent_message":  # from another agent, which is as little trusted as a user
        prompt.rest(item, _ITEM_KEYS | {"content"})
        turns.append(Message("user", prompt.content(item.get("content"))))
    elif kind == "reasoning":
        prompt.rest(item, _ITEM_KEYS | {"content", "summary", "encrypted_content"})
        texts = [prompt.content(item.get(key)) for key in ("content", "summary")]
        _turn(turns, "reasoning").reasoning = join(texts)
    elif kind == "item_reference" or (not kind and "id" in item and "role" not in item):
        prompt.cannot_read(STORED, item)
    elif kind in ("", "message"):
        message = read_message({key: item[key] for key in item if key not in _ITEM_KEYS}, prompt)
        if message == Message("assistant", message.text):
            _turn(turns, "text").text = message.text
        else:
            turns.append(message)
    else:
        prompt.cannot_read(unknown(kind))
        prompt.extra(item)


def _turn(turns: list[Message | _Turn], slot: str | None = None) -> _Turn:
    """The last assistant turn if that slot in it is free, else a new one, as in vLLM."""
    last = turns[-1] if turns else None
    if not isinstance(last, _Turn) or (slot and getattr(last, slot) is not None):
        last = _Turn()
        turns.append(last)
    return last


def _shape(items: list[Json]) -> Shape:
    """vLLM continues a last item that says it is unfinished."""
    last = items[-1] if items else {}
    unfinished = last.get("status") in ("in_progress", "incomplete")
    continued = unfinished and last.get("type", "message") in ("message", "reasoning")
    return "prefill" if continued else "chat"


def responses_stream_error(code: str, message: str) -> bytes:
    # The SDK raises only for the key `error`; the rest is the documented event.
    error = openai_error(502, code, message)
    return named_event("error", code=code, message=message, param=None, **error)


def text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponsesWriter(BaseWriter):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.reason: Finish = "stop"
        self.sequence = 0
        self.item_id = "msg_" + request_id
        self.place: Json = {"item_id": self.item_id, "output_index": 0, "content_index": 0}
        self.head: Json = {"id": "resp_" + request_id}
        self.earlier: list[Json] = []

    def resume(self, response: Json, events: int, items: int) -> None:
        """Go on with a stream that the upstream began, instead of calling `start`."""
        self.head, self.sequence, self.place["output_index"] = response, events, items
        # The embedded model's own item has the usual id, and the SDK accepts none twice.
        self.item_id = self.place["item_id"] = f"{self.item_id}_{items}"

    def opening(self) -> bytes:
        response = self._response("in_progress", [])
        created = self.event("created", response=response)
        return created + self.event("in_progress", response=response) + self.open_item()

    def open_item(self) -> bytes:
        index, item = self.place["output_index"], self._item("in_progress", [])
        added = self.event("output_item.added", output_index=index, item=item)
        return added + self.event("content_part.added", **self.place, part=self._part(""))

    def delta(self, piece: str) -> bytes:
        if self.apart:
            return self.event("refusal.delta", **self.place, delta=piece)
        return self.event("output_text.delta", **self.place, delta=piece, logprobs=[])

    def finish(self, reason: Finish, tokens: int, stop: str | None = None) -> bytes:
        self.reason, self.tokens = reason, tokens
        return b""

    def end(self) -> bytes:
        text = "".join(self.pieces)
        part = self._part(text)
        status = "completed" if self.reason == "stop" else "incomplete"
        item = self._item(status, [part])
        response = self._response(status, [*self.earlier, item])
        if self.reason in _INCOMPLETE:
            response["incomplete_details"] = {"reason": _INCOMPLETE[self.reason]}
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": self.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + self.tokens,
        }
        if not self.call.streamed:
            return orjson.dumps(response)
        if self.apart:
            done = self.event("refusal.done", **self.place, refusal=text)
        else:
            done = self.event("output_text.done", **self.place, text=text, logprobs=[])
        return (
            done
            + self.event("content_part.done", **self.place, part=part)
            + self.event("output_item.done", output_index=self.place["output_index"], item=item)
            # Also when incomplete, as in vLLM: the SDK's stream helper knows no other ending.
            + self.event("completed", response=response)
        )

    def event(self, kind: str, **payload: Any) -> bytes:
        self.sequence += 1
        return named_event("response." + kind, sequence_number=self.sequence - 1, **payload)

    def _part(self, text: str) -> Json:
        return {"type": "refusal", "refusal": text} if self.apart else text_part(text)

    def _item(self, status: str, content: list[Json]) -> Json:
        return {
            "id": self.item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "object": "response",
            "created_at": self.created,
            "model": self.call.model,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **self.head,
            "status": status,
            "output": output,
        }


class ResponsesReader(ReplyReader):
    """This dialect repeats its deltas in later events. Only what differs is read again."""

    def __init__(self) -> None:
        self._deltas: defaultdict[tuple[Channel, int, int], list[str]] = defaultdict(list)
        self._said: set[str] = set()

    def _read(self, payload: Json, pieces: Pieces) -> None:
        if "type" not in payload:
            if "output" in payload or not payload.get("error"):
                collect({"output": payload["output"]}, 0, "text", 0, pieces)
            return
        kind, item = payload["type"], int(payload.get("output_index", 0))
        if kind.endswith(".delta"):
            part = {_delta_key(kind): payload["delta"], "logprobs": payload.get("logprobs")}
            collect(part, 0, "text", item, pieces)
            for channel, text in pieces:
                self._deltas[channel, item, payload.get("content_index", 0)].append(text)
        elif kind != "error":
            self._said.update(map("".join, self._deltas.values()))
            self._deltas.clear()
            # The rest of a response is an echo of the request.
            part = (
                {"output": payload["response"].get("output")} if "response" in payload else payload
            )
            collect(part, 0, "text", item, pieces)
            pieces[:] = [piece for piece in pieces if piece[1] not in self._said]
            self._said.update(text for _, text in pieces)


def _delta_key(event: str) -> str:
    subject = event.split(".")[1]
    if subject in ("output_text", "refusal"):
        return "text"
    return subject if subject == "audio" or subject.startswith("reasoning") else "arguments"


class ResponsesEnding(BaseEnding):
    def __init__(self, call: Call, request_id: str) -> None:
        super().__init__(call, request_id)
        self.events = 0
        self.items: list[Json] = []
        self.done: set[int] = set()
        self.texts: defaultdict[int, list[str]] = defaultdict(list)

    def sent(self, event: Json) -> None:
        self.events += 1
        kind, index = event.get("type"), event.get("output_index", 0)
        if kind == "response.created":
            self.begun = {**event["response"]}
        elif kind == "response.output_item.added":
            self.items.append({**event["item"]})
        elif kind == "response.output_item.done" and index < len(self.items):
            self.items[index] = event["item"]
            self.done.add(index)
        elif kind == "response.output_text.delta":
            self.texts[index].append(str(event["delta"]))

    def _rest(self, begun: Json, message: str) -> bytes:
        writer = ResponsesWriter(self.call, self.request_id)
        writer.apart = self.call.structured
        writer.resume(begun, self.events, len(self.items))
        chunks = []
        for index, item in enumerate(self.items):
            if index not in self.done:
                # Half a tool call is closed without its arguments, so that it cannot be run.
                item = item | {"status": "incomplete"}
                if item.get("type") == "message":
                    said = text_part("".join(self.texts[index]))
                    item["content"] = [] if writer.apart else [said]  # half of some JSON
                chunks.append(writer.event("output_item.done", output_index=index, item=item))
            writer.earlier.append(item)
        chunks.append(writer.open_item())
        chunks.append(writer.text(self.after_gap(message, any(self.texts.values()))))
        return b"".join([*chunks, writer.finish("refused", 0), writer.end()])


RESPONSES = Dialect(
    name="responses",
    path="/v1/responses",
    read=read,
    sampling=partial(read_sampling, length_keys=("max_output_tokens",)),
    writer=ResponsesWriter,
    reply_reader=ResponsesReader,
    ending=ResponsesEnding,
    error_body=openai_error,
    stream_error=responses_stream_error,
    changes=changes,
)
