"""API dialects: requests in, as one conversation type, and replies of our own out."""

from dataclasses import replace

import orjson

from service.dialects.base import Call, Dialect
from service.dialects.chat import CHAT
from service.dialects.completions import COMPLETIONS
from service.dialects.end_user import end_user
from service.dialects.json_body import Json, field, load_object, whole_characters
from service.dialects.messages import MESSAGES
from service.dialects.prompt import Prompt
from service.dialects.responses import RESPONSES
from service.settings import Limits

__all__ = ["CHAT", "COMPLETIONS", "DIALECTS", "parse_call", "with_model"]

DIALECTS = {dialect.path: dialect for dialect in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)}


def parse_call(
    dialect: Dialect, raw: bytes, limits: Limits, rewrite: bool = True, allow_unread: bool = False
) -> Call:
    """Without `rewrite`, the client's bytes are kept even where they are not what is checked."""
    body, prompt = load_object(raw, limits), Prompt(limits)
    call = Call(
        dialect,
        body,
        whole_characters(raw) if rewrite else raw,
        conversations=dialect.read(body, prompt),
        model=field(body, "model", str),
        streamed=field(body, "stream", bool),
        user=end_user(body, limits.id_length),
        unread=tuple(prompt.unread),
        unread_digests=prompt.unread_digests,
    )
    if rewrite and (changes := dialect.changes(body, allow_unread)):
        return _with_fields(call, changes)
    return call


def with_model(call: Call, model: str) -> Call:
    return replace(_with_fields(call, {"model": model}), model=model)


def _with_fields(call: Call, fields: Json) -> Call:
    body = call.body | fields
    return replace(call, body=body, raw=orjson.dumps(body))
