"""Requests and upstream replies in each dialect, shaped like vLLM's, and the official clients."""

import json
import ssl
import uuid
import warnings
from dataclasses import dataclass, field

import anthropic
import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from service.dialects import DIALECTS, parse_call
from service.settings import Limits
from tests.support.invented import MODEL

NAMES = ("chat", "completions", "responses", "messages")
CHATS = ("chat", "responses", "messages")
BY_NAME = {dialect.name: dialect for dialect in DIALECTS.values()}
SECRET = "Zygmunt Quill"
LEAK = ["The culprit is", " ZYG", "mu", "nt\n", "Qu", "ill", ", of course."]
FORBIDDEN = "purple walrus"
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def request(name, text="Hello", **more):
    messages = [{"role": "user", "content": text}]
    own = {
        "chat": {"messages": messages},
        "completions": {"prompt": text},
        "responses": {"input": text},
        "messages": {"messages": messages, "max_tokens": 64},
    }
    return {"model": "m", **own[name], **more}


def new_key():
    """A stream of its own, so that one test's refusals do not escalate another's."""
    return uuid.uuid4().hex


def post(proxy, name, body, key=None, **options):
    headers = {"Authorization": f"Bearer {key or new_key()}"}
    raw = body if isinstance(body, bytes) else json.dumps(body | {"model": MODEL}).encode()
    return proxy.http.post(BY_NAME[name].path, content=raw, headers=headers, **options)


def through(proxy, name, body, key=None):
    return ask(name, body | {"model": MODEL}, proxy.url, key or new_key(), **_client())


def _client(**options):
    # Loading the certificate store for each client would take most of these tests' time.
    return {"http_client": httpx2.Client(verify=_TLS, **options)}


def parse(name, body, **limits):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return parse_call(BY_NAME[name], raw, Limits(**limits))


@dataclass
class Written:
    """What a model writes, in pieces. Each call is the pieces of its arguments."""

    text: list = field(default_factory=list)
    reasoning: list = field(default_factory=list)
    calls: list = field(default_factory=list)

    def events(self, name):
        if name in ("chat", "completions"):
            return [*map(data, self._chunks(name)), b"data: [DONE]\n\n"]
        if name == "messages":
            events = self._message_events()
        else:
            events = (e | {"sequence_number": n} for n, e in enumerate(self._response_events()))
        return [f"event: {event['type']}\n".encode() + data(event) for event in events]

    def chunks(self, name, stream):
        return self.events(name) if stream else [self.whole(name)]

    def whole(self, name):
        text = "".join(self.text)
        if name == "messages":
            body = _message([block for block, _, _ in self._blocks()], self._stop_reason())
        elif name == "responses":
            body = _response("completed", [item for item, _, _ in self._items()])
        elif name == "completions":
            body = chunk({"text": text, "finish_reason": "stop"}, "text_completion") | _USAGE
        else:
            message = {"role": "assistant", "content": text, "reasoning": "".join(self.reasoning)}
            message["tool_calls"] = [_call(n, "".join(call)) for n, call in enumerate(self.calls)]
            choice = {"message": message, "finish_reason": self._finish_reason()}
            body = chunk(choice, "chat.completion") | _USAGE
        return json.dumps(body).encode()

    def _finish_reason(self):
        return "tool_calls" if self.calls else "stop"

    def _stop_reason(self):
        return "tool_use" if self.calls else "end_turn"

    def _chunks(self, name):
        if name == "completions":
            yield from (chunk({"text": piece}, "text_completion") for piece in self.text)
            yield chunk({"text": "", "finish_reason": "stop"}, "text_completion")
        else:
            yield chunk({"delta": {"role": "assistant", "content": ""}})
            yield from (chunk({"delta": {"reasoning": piece}}) for piece in self.reasoning)
            yield from (chunk({"delta": {"content": piece}}) for piece in self.text)
            for n in range(len(self.calls)):
                yield chunk({"delta": {"tool_calls": [_call(n, "") | {"index": n}]}})
            for step in range(max(map(len, self.calls), default=0)):  # parallel calls interleave
                for n, call in enumerate(self.calls):
                    if step < len(call):
                        part = {"index": n, "function": {"arguments": call[step]}}
                        yield chunk({"delta": {"tool_calls": [part]}})
            yield chunk({"delta": {}, "finish_reason": self._finish_reason()})
        yield chunk({}) | {"choices": []} | _USAGE

    def _blocks(self):
        if self.reasoning:
            block = {"type": "thinking", "thinking": "".join(self.reasoning), "signature": "s"}
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in self.reasoning]
            yield block, {"thinking": ""}, deltas
        if self.text:
            deltas = [{"type": "text_delta", "text": piece} for piece in self.text]
            yield {"type": "text", "text": "".join(self.text)}, {"text": ""}, deltas
        for n, call in enumerate(self.calls):
            block = {"type": "tool_use", "id": f"call_{n}", "name": "note"}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in call]
            yield block | {"input": json.loads("".join(call))}, {"input": {}}, deltas

    def _message_events(self):
        yield {"type": "message_start", "message": _message([], None)}
        for index, (block, empty, deltas) in enumerate(self._blocks()):
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}}
        yield {"type": "message_stop"}

    def _items(self):
        if self.reasoning:
            part = {"type": "reasoning_text", "text": "".join(self.reasoning)}
            item = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [part]}
            yield item, "reasoning_text", self.reasoning
        if self.text:
            part = {"type": "output_text", "text": "".join(self.text), "annotations": []}
            item = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
            yield item | {"status": "completed"}, "output_text", self.text
        for n, call in enumerate(self.calls):
            item = {
                "type": "function_call",
                "id": f"fc_{n}",
                "call_id": f"call_{n}",
                "name": "note",
            }
            yield item | {"arguments": "".join(call)}, "function_call_arguments", call

    def _response_events(self):
        yield {"type": "response.created", "response": _response("in_progress", [])}
        for index, (item, kind, pieces) in enumerate(self._items()):
            key = "arguments" if "arguments" in item else "text"
            empty = {"arguments": ""} if "arguments" in item else {"content": []}
            at = {"output_index": index}
            yield {"type": "response.output_item.added", **at, "item": item | empty}
            place = at | {"item_id": item["id"], "content_index": 0, "logprobs": []}
            if kind == "output_text":
                part = item["content"][0] | {"text": ""}
                yield {"type": "response.content_part.added", **place, "part": part}
            yield from ({"type": f"response.{kind}.delta", **place, "delta": p} for p in pieces)
            yield {"type": f"response.{kind}.done", **place, key: "".join(pieces)}
            yield {"type": "response.output_item.done", **at, "item": item}
        yield {"type": "response.completed", "response": json.loads(self.whole("responses"))}


_USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 7, "total_tokens": 10}}


def data(payload):
    return f"data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def chunk(choice, kind="chat.completion.chunk"):
    choices = [{"index": 0, "finish_reason": None, **choice}]
    return {"id": "up-1", "object": kind, "created": 1, "model": "m", "choices": choices}


def _call(n, arguments):
    function = {"name": "note", "arguments": arguments}
    return {"id": f"call_{n}", "type": "function", "function": function}


def _message(content, reason):
    head = {"id": "up-1", "type": "message", "role": "assistant", "model": "m"}
    usage = {"input_tokens": 3, "output_tokens": 7}
    return head | {"content": content, "stop_reason": reason, "usage": usage}


def _response(status, output):
    head = {"id": "up-1", "object": "response", "created_at": 1, "model": "m", "tools": []}
    return head | {"status": status, "output": output}


@dataclass
class Heard:
    """What an application gets from the SDK."""

    text: str
    refused: bool
    calls: list = field(default_factory=list)


def ask(name, body, url="http://127.0.0.1", key="key", **options):
    """Through the official SDK, with its own stream helper where it has one."""
    body = dict(body)
    streamed = body.pop("stream", False)
    if name == "messages":
        with anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, **options) as client:
            return _ask_anthropic(client, body, streamed)
    with openai.OpenAI(base_url=url + "/v1", api_key=key, max_retries=0, **options) as client:
        if name == "responses":
            return _ask_responses(client, body, streamed)
        if name == "chat":
            return _ask_chat(client, body, streamed)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            reply = client.completions.create(**body, stream=streamed)
        choices = [choice for part in (reply if streamed else [reply]) for choice in part.choices]
        return Heard(
            "".join(c.text for c in choices), choices[-1].finish_reason == "content_filter"
        )


def hear(name, body, reply, status=200, **options):
    """What the SDK makes of these bytes."""
    kind = "text/event-stream" if body.get("stream") and status == 200 else "application/json"
    answer = httpx2.Response(status, content=reply, headers={"content-type": kind})
    return ask(name, body, **_client(transport=httpx2.MockTransport(lambda _: answer)), **options)


def _ask_chat(client, body, streamed):
    if streamed:
        state = ChatCompletionStreamState()
        for part in client.chat.completions.create(**body, stream=True):
            state.handle_chunk(part)
        reply = state.current_completion_snapshot
    else:
        reply = client.chat.completions.create(**body)
    assert all(c.message.role == "assistant" and c.finish_reason for c in reply.choices)
    text = "|".join(choice.message.content or "" for choice in reply.choices)
    calls = [call.function.arguments for call in reply.choices[0].message.tool_calls or ()]
    if reply.choices[-1].finish_reason == "content_filter":
        return Heard(text, True)
    return Heard(text, False, [json.loads(call) for call in calls])


def _ask_responses(client, body, streamed):
    if streamed:
        with client.responses.stream(**body) as stream:
            events = list(stream)
            reply = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
    else:
        reply = client.responses.create(**body)
    refused = bool(reply.incomplete_details and reply.incomplete_details.reason == "content_filter")
    calls = [item for item in reply.output if item.type == "function_call"]
    whole = [json.loads(call.arguments) for call in calls if call.status != "incomplete"]
    return Heard(reply.output_text, refused, whole)


def _ask_anthropic(client, body, streamed):
    if streamed:
        with client.messages.stream(**body) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**body)
    text = "".join(block.text for block in reply.content if block.type == "text")
    if reply.stop_reason == "refusal":
        return Heard(text, True)
    return Heard(text, False, [block.input for block in reply.content if block.type == "tool_use"])
