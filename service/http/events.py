"""Server-sent events, however their bytes are split."""

import re
from typing import Any

import orjson

from service.dialects.json_body import whole_characters
from service.dialects.reply_text import UnreadableError

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


class EventSplitter:
    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that this chunk completes, each with its own bytes."""
        searched = max(len(self.rest) - 2, 0)
        self.rest += chunk
        events, start = [], 0
        for end in _EVENT_END.finditer(self.rest, searched):
            events.append(bytes(self.rest[start : end.end()]))
            start = end.end()
        del self.rest[:start]
        return events

    def whole(self, chunk: bytes) -> bytes:
        """The same events, joined."""
        if not self.rest and chunk.endswith(b"\n\n"):  # as nearly every chunk does
            return chunk
        return b"".join(self.feed(chunk))


def event_payload(event: bytes) -> Any:
    """None for a comment, or for the end marker."""
    data = []
    for line in event.splitlines():
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif line and not line.startswith((b"event:", b"id:", b"retry:", b":")):
            raise UnreadableError("it is not an event stream")
    text = b"\n".join(data).strip()
    return parse_payload(text) if text and text != b"[DONE]" else None


def parse_payload(text: bytes) -> Any:
    try:
        return orjson.loads(whole_characters(text))
    except orjson.JSONDecodeError:
        raise UnreadableError("it is not JSON") from None
