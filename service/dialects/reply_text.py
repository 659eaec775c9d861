"""What the model wrote, out of a reply or an event of any dialect."""

from typing import Any, Literal, NamedTuple

import orjson

from service.dialects.json_body import Json

# Tokens are those of logprobs. Labels are tools' names and tokens that were not chosen.
Kind = Literal["text", "reasoning", "arguments", "tokens", "labels"]


class Channel(NamedTuple):
    """Text that a client joins up. Channels may interleave in a stream."""

    choice: int
    kind: Kind
    key: str = "text"
    call: int = 0


Pieces = list[tuple[Channel, str]]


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


def collect(holder: Json, choice: int, kind: Kind, call: int, pieces: Pieces) -> None:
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
            pieces.append((Channel(choice, "arguments", call=call), text))
        elif key == "logprobs":
            _collect_logprobs(value, choice, pieces)
        elif key in ("token_ids", "audio"):
            raise UnreadableError(f"it holds `{key}`")
        elif type(value) is str:
            channel = (
                Channel(choice, "labels", key, call) if key == "name" else Channel(choice, own, key)
            )
            pieces.append((channel, value))
        elif type(value) is dict:
            collect(value, choice, own, call, pieces)
        else:
            for place, item in enumerate(value):
                if type(item) is dict:
                    collect(item, choice, own, int(item.get("index", place)), pieces)
                elif item:
                    collect({key: item}, choice, own, call, pieces)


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
        pieces.append((Channel(choice, "tokens"), "".join(tokens)))
    if others:
        pieces.append((Channel(choice, "labels", "top_logprobs"), "\0".join(others) + "\0"))


class ReplyReader:
    """Reads one reply: whole, or event by event."""

    def read(self, payload: Any) -> Pieces:
        pieces: Pieces = []
        try:
            self._read(payload, pieces)
        except LookupError, TypeError, AttributeError, ValueError, RecursionError:
            raise UnreadableError("it is not in the dialect's form") from None
        return pieces

    def _read(self, payload: Json, pieces: Pieces) -> None:
        raise NotImplementedError
