"""What the writers of all dialects share."""

import time
from typing import Any

import orjson

from service.dialects.base import Call
from service.dialects.json_body import Json

DONE = b"data: [DONE]\n\n"
GAP = "\n\n"  # between what the client has and a refusal


def data_event(payload: Json) -> bytes:
    return b"data: " + orjson.dumps(payload) + b"\n\n"


def named_event(kind: str, **payload: Any) -> bytes:
    return b"event: " + kind.encode() + b"\n" + data_event({"type": kind, **payload})


def openai_error(status: int, code: str, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class BaseWriter:
    def __init__(self, call: Call, request_id: str) -> None:
        self.call = call
        self.request_id = request_id
        self.created = int(time.time())
        self.prompt_tokens = 0
        self.tokens = 0
        self.pieces: list[str] = []
        self.apart = False

    @property
    def content_type(self) -> str:
        return "text/event-stream" if self.call.streamed else "application/json"

    def start(self, prompt_tokens: int) -> bytes:
        self.prompt_tokens = prompt_tokens
        return self.opening() if self.call.streamed else b""

    def text(self, piece: str) -> bytes:
        self.pieces.append(piece)
        return self.delta(piece) if self.call.streamed and piece else b""

    def opening(self) -> bytes:
        return b""

    def delta(self, piece: str) -> bytes:
        raise NotImplementedError


def whole_refusal(call: Call, request_id: str, message: str) -> bytes:
    writer = call.dialect.writer(call, request_id)
    writer.apart = call.structured
    start = writer.start(0)
    middle = [writer.text(message) + writer.finish("refused", 0) for _ in range(call.choices)]
    return b"".join([start, *middle, writer.end()])


class BaseEnding:
    def __init__(self, call: Call, request_id: str) -> None:
        self.call = call
        self.request_id = request_id
        self.begun: Json | None = None  # the event, or the object in it, that opened the reply

    def sent(self, event: Json) -> None:
        raise NotImplementedError

    def refusal(self, message: str) -> bytes:
        if self.begun is None:
            return whole_refusal(self.call, self.request_id, message)
        return self._rest(self.begun, message)

    def after_gap(self, message: str, spoken: bool) -> str:
        return GAP + message if spoken and not self.call.structured else message

    def _rest(self, begun: Json, message: str) -> bytes:
        raise NotImplementedError
