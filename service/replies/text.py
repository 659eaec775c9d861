"""What the model wrote, out of a reply or an event of any dialect."""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import orjson

from service.dialects.json_body import Json

# Tokens are those of logprobs. Labels are tools' names and tokens that were not chosen.
Kind = Literal["text", "reasoning", "arguments", "tokens", "labels"]


class Lane(NamedTuple):
    """Text that a client joins up. Lanes may interleave in a stream."""

    choice: int
    kind: Kind
    key: str = "text"
    call: int = 0


Pieces = list[tuple[Lane, str]]


class UnreadableError(Exception):
    """The message says what the reply lacks, and quotes none of it."""


# Every other string is read, so that a field which we have not heard of is no way out.
_NOT_WRITTEN = frozenset(
    (
        *("type", "id", "role", "status", "phase", "format", "call_id", "item_id", "tool_use_id"),
        *("finish_reason", "native_finish_reason", "stop_reason", "matched_stop", "obfuscation"),
        *(
            "signature",
            "encrypted_content",
            "prompt_logprobs",
            "prompt_token_ids",
            "routed_experts",
        ),
    )
)
_REASONING = ("reasoning", "thinking", "summary")
_ARGUMENTS = ("arguments", "partial_json", "input")


def _collect(holder: Json, choice: int, kind: Kind, call: int, pieces: Pieces) -> None:
    if "type" in holder:
        if holder["type"] == "redacted_thinking":
            return
        if str(holder["type"]).startswith(_REASONING):
            kind = "reasoning"
    for key, value in holder.items():
        if not value or key in _NOT_WRITTEN or type(value) not in (str, dict, list):
            continue
        own = "reasoning" if key.startswith(_REASONING) else kind
        if key in _ARGUMENTS:
            text = value if type(value) is str else orjson.dumps(value).decode()
            pieces.append((Lane(choice, "arguments", call=call), text))
        elif key == "logprobs":
            _collect_logprobs(value, choice, pieces)
        elif key in ("token_ids", "audio"):
            raise UnreadableError(f"it holds `{key}`")
        elif type(value) is str:
            lane = Lane(choice, "labels", key, call) if key == "name" else Lane(choice, own, key)
            pieces.append((lane, value))
        elif type(value) is dict:
            _collect(value, choice, own, call, pieces)
        else:
            for place, item in enumerate(value):
                if type(item) is dict:
                    _collect(item, choice, own, int(item.get("index", place)), pieces)
                elif item:
                    _collect({key: item}, choice, own, call, pieces)


def _collect_logprobs(logprobs: Any, choice: int, pieces: Pieces) -> None:
    """Tokens show text that a stop string or a reasoning parser has cut from the reply."""
    if type(logprobs) is dict and "tokens" in logprobs:
        tokens = logprobs["tokens"] or []
        others = [token for top in logprobs.get("top_logprobs") or () for token in top or ()]
    else:
        if type(logprobs) is dict:
            logprobs = [entry for entries in logprobs.values() for entry in entries or ()]
        tokens = [entry["token"] for entry in logprobs]
        others = [top["token"] for entry in logprobs for top in entry.get("top_logprobs") or ()]
    if tokens:
        pieces.append((Lane(choice, "tokens"), "".join(tokens)))
    if others:
        pieces.append((Lane(choice, "labels", "top_logprobs"), "\0".join(others) + "\0"))


class Reader:
    """Reads one reply: whole, or event by event."""

    def read(self, payload: Any) -> Pieces:
        pieces: Pieces = []
        try:
            self._read(payload, pieces)
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
            raise UnreadableError("it is not in the dialect's form") from None
        return pieces

    def _read(self, payload: Json, pieces: Pieces) -> None:
        raise NotImplementedError


class ChoicesReader(Reader):
    def _read(self, payload: Json, pieces: Pieces) -> None:
        if "choices" not in payload and payload.get("error"):
            return
        for place, choice in enumerate(payload["choices"]):
            _collect(choice, int(choice.get("index", place)), "text", 0, pieces)


class MessagesReader(Reader):
    def _read(self, payload: Json, pieces: Pieces) -> None:
        kind = payload["type"]
        if kind in ("message", "message_start"):
            content = payload.get("message", payload)["content"]
            _collect({"content": content}, 0, "text", 0, pieces)
        elif kind not in ("error", "message_delta"):
            _collect(payload, 0, "text", int(payload.get("index", 0)), pieces)


class ResponsesReader(Reader):
    """This dialect repeats its deltas in later events. Only what differs is read again."""

    def __init__(self) -> None:
        self._deltas: defaultdict[tuple[Lane, int, int], list[str]] = defaultdict(list)
        self._said: set[str] = set()

    def _read(self, payload: Json, pieces: Pieces) -> None:
        if "type" not in payload:
            if "output" in payload or not payload.get("error"):
                _collect({"output": payload["output"]}, 0, "text", 0, pieces)
            return
        kind, item = payload["type"], int(payload.get("output_index", 0))
        if kind.endswith(".delta"):
            part = {_delta_key(kind): payload["delta"], "logprobs": payload.get("logprobs")}
            _collect(part, 0, "text", item, pieces)
            for lane, text in pieces:
                self._deltas[lane, item, payload.get("content_index", 0)].append(text)
        elif kind != "error":
            self._said.update(map("".join, self._deltas.values()))
            self._deltas.clear()
            # The rest of a response is an echo of the request.
            part = (
                {"output": payload["response"].get("output")} if "response" in payload else payload
            )
            _collect(part, 0, "text", item, pieces)
            pieces[:] = [piece for piece in pieces if piece[1] not in self._said]
            self._said.update(text for _, text in pieces)


def _delta_key(event: str) -> str:
    subject = event.split(".")[1]
    if subject in ("output_text", "refusal"):
        return "text"
    return subject if subject == "audio" or subject.startswith("reasoning") else "arguments"


READERS: dict[str, type[Reader]] = {
    "chat": ChoicesReader,
    "completions": ChoicesReader,
    "messages": MessagesReader,
    "responses": ResponsesReader,
}
