"""Gathers what a request will show the model. Each dialect's reader fills one `Prompt`."""

import hashlib
import re
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import orjson

from guards.conversation import Conversation, Message, Role, Shape, ToolCall
from guards.replies.escapes import unescape
from service.dialects.json_body import Json, field, load, unknown_keys
from service.errors import BadRequestError
from service.settings import Limits

# The entries of `Call.unread`, beside those of `server_tool` and `unknown`.
IMAGE = "an image"
AUDIO = "audio"
VIDEO = "a video"
FILE = "a file"
EMBEDDINGS = "embeddings"
TOKEN_IDS = "token ids"
SUFFIX = "a suffix"
STORED = "a stored response"
MEDIA = (IMAGE, AUDIO, VIDEO)
# A back end's states may cover these, but no guard that reads text would see what they say.
# vLLM can even store a response before a text guard has refused its prompt.
TEXT_IN_OTHER_FORMS = (TOKEN_IDS, FILE, STORED)

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "image_pil", "input_image"), IMAGE),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), AUDIO),
    **dict.fromkeys(("video", "video_url", "input_video"), VIDEO),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), FILE),
    **dict.fromkeys(("prompt_embeds", "image_embeds", "audio_embeds", "video_embeds"), EMBEDDINGS),
}
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
    "thinking": "thinking",
}
# Bookkeeping that clients send back with a part, and that no template shows.
PART_KEYS = frozenset(
    ("type", "cache_control", "annotations", "citations", "logprobs", "signature", "parsed")
)
_TEXT_PART_KEYS = {kind: PART_KEYS | {key} for kind, key in _TEXT_KEYS.items()}
_TOOL_KEYS = frozenset(("type", "name", "description", "cache_control"))
_SERVER_TOOLS = ("web_", "mcp", "file_search", "code_")
_LABEL_LENGTH = 64
_PLAIN_LABEL = re.compile(rf"[\w.:-]{{0,{_LABEL_LENGTH}}}", re.ASCII)


class Prompt:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.messages: list[Message] = []
        self.tools: list[Json] = []
        self.extras: dict[str, None] = {}  # these two are sets that keep their order
        self.unread: dict[str, None] = {}
        self.unread_digests: dict[int, bytes] = {}
        self.unfinished = 0  # messages that a reader has begun, and will add later
        self.glued: list[str] = []

    def conversation(self, shape: Shape) -> Conversation:
        self.limit_messages(len(self.messages))
        if not (self.messages or self.unread):
            raise BadRequestError("The request holds no message.")
        tools = orjson.dumps(self.tools).decode() if self.tools else ""
        return Conversation(
            tuple(self.messages), tools, shape, tuple(self.extras), tuple(self.glued)
        )

    def limit_messages(self, count: int) -> None:
        if count > self.limits.messages:
            raise BadRequestError(
                f"The request holds more than {self.limits.messages} messages.", "too_many_messages"
            )

    def cannot_read(self, what: str, value: object = None) -> None:
        """`value` is the input itself, unless it is also an extra."""
        self.unread[what] = None
        if value is not None:
            place = len(self.messages) + self.unfinished
            digest = hashlib.blake2b(self.unread_digests.get(place, b""))
            digest.update(orjson.dumps(value))
            self.unread_digests[place] = digest.digest()

    def extra(self, value: Any) -> None:
        if value and type(value) in (str, list, dict):
            self.extras[value if type(value) is str else orjson.dumps(value).decode()] = None

    def rest(self, holder: Json, known: Collection[str]) -> None:
        """A template may show any field of a message, so those that we do not know are extras."""
        for key in unknown_keys(holder, known):
            value = holder[key]
            if value and key in _MEDIA:
                self.cannot_read(_MEDIA[key], value)
            else:
                self.extra(value if _PLAIN_LABEL.fullmatch(key) else {key: value})
        if (caching := holder.get("cache_control")) and len(orjson.dumps(caching)) > _LABEL_LENGTH:
            self.extra(caching)

    def label(self, holder: Json, key: str) -> str:
        """An id or a name. Some templates show these, so one that could be prose is an extra."""
        label = field(holder, key, str)
        if not _PLAIN_LABEL.fullmatch(label):
            self.extra(label)
        return label

    def content(self, content: Any) -> str:
        if type(content) is str:
            return content
        if content is None:
            return ""
        if type(content) is not list:
            raise BadRequestError("Content must be a string or a list of parts.")
        # vLLM hands such a list to the template as it is, and some templates print all of it.
        if any(type(part) is dict and part.get("type") == "tool_reference" for part in content):
            self.extra(content)
        return self.join([self.part(part) for part in content])

    def join(self, parts: list[str]) -> str:
        """With line breaks, which must not hide a word that is cut into parts."""
        parts = list(filter(None, parts))
        if any(left[-1].isalnum() and right[0].isalnum() for left, right in pairwise(parts)):
            self.glued.append("".join(parts))
        return join(parts)

    def part(self, part: Any) -> str:
        if type(part) is str:
            return part
        if type(part) is not dict:
            raise BadRequestError("A content part must be a string or an object.")
        kind = field(part, "type", str)
        # vLLM ignores the type of a part that has a `uuid`, and may fill it from its media cache.
        if kind in _TEXT_KEYS and part.get("uuid") is None:
            if len(part) > 2 or _TEXT_KEYS[kind] not in part:
                self.rest(part, _TEXT_PART_KEYS[kind])
            return field(part, _TEXT_KEYS[kind], str)
        if is_text_document(part):
            return self._document(part)
        if kind in ("tool_reference", "tool_addition", "tool_removal") and "uuid" not in part:
            self.rest(part, PART_KEYS)
        elif media := [_MEDIA[key] for key in (*part, kind) if key in _MEDIA]:
            self.unread.update(dict.fromkeys(media))
            # Clients move their cache marker to the newest message at every turn.
            self.cannot_read(media[0], {key: part[key] for key in part if key != "cache_control"})
            self.extra(part.get("text"))
        else:
            self.cannot_read(unknown(kind))
            self.extra(part)
        return ""

    def _document(self, part: Json) -> str:
        if part["type"] == "search_result":
            self.rest(part, PART_KEYS | {"content"})
            return self.content(part.get("content"))
        source = part["source"]
        key = "data" if source["type"] == "text" else "content"
        self.rest(part, PART_KEYS | {"source"})
        self.rest(source, ("type", key))
        return self.content(source.get(key))

    def call(self, name: str, arguments: Any, call_id: str) -> ToolCall:
        """Arguments get one spelling, without the escapes that a server resolves for the model."""
        if type(arguments) is str:
            try:
                arguments = load(arguments.encode() or b"{}", self.limits.nesting)
            except BadRequestError:  # models do write broken arguments, and clients send them back
                return ToolCall(name, unescape(arguments), call_id)
        return ToolCall(
            name, orjson.dumps({} if arguments is None else arguments).decode(), call_id
        )

    def tool(self, tool: Json, schema_key: str) -> None:
        kind, on_server = field(tool, "type", str), self.runs_on_server(tool)
        if kind in ("", "function") or schema_key in tool:
            function = {
                "name": field(tool, "name", str),
                "description": field(tool, "description", str),
                "parameters": field(tool, schema_key, dict),
            }
            function = {key: value for key, value in function.items() if value or key == "name"}
            self.tools.append({"type": "function", "function": function})
            self.rest(tool, _TOOL_KEYS | {schema_key})
        elif not on_server:  # whose settings may hold credentials
            self.extra(tool)

    def runs_on_server(self, tool: Json) -> bool:
        kind = field(tool, "type", str)
        if on_server := kind.startswith(_SERVER_TOOLS):
            self.cannot_read(server_tool(kind))  # what it fetches never passes the proxy
        return on_server

    def output_format(self, form: Json) -> None:
        if form:
            self.label(form, "name")
            self.rest(form, ("type", "name"))


def is_text_document(part: Json) -> bool:
    """Anthropic's blocks for fetched text. Its other documents are files."""
    kind, source = part.get("type"), part.get("source")
    inline = (
        kind == "document" and type(source) is dict and source.get("type") in ("text", "content")
    )
    return (inline or kind == "search_result") and "uuid" not in part


def server_tool(kind: str) -> str:
    return f"the results of the server's tool {_quoted(kind)}"


def unknown(kind: str) -> str:
    return f"content of the type {_quoted(kind)}"


def _quoted(kind: str) -> str:
    return f"`{kind}`" if _PLAIN_LABEL.fullmatch(kind) else "that it names"


def role_of(message: Json) -> Role:
    role = ROLES.get(field(message, "role", str))
    if role is None:
        raise BadRequestError(f"A message's `role` must be one of: {', '.join(ROLES)}.")
    return role


def join(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
