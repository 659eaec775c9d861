"""JSON that we and the upstream are sure to read alike, at a bounded cost."""

import gc
import re
from collections.abc import Collection
from typing import Any

import orjson

from service.errors import BadRequestError
from service.settings import Limits

Json = dict[str, Any]

# Parsed, a tiny value takes some thirty times its length in memory.
MAX_VALUES = 500_000
MAX_HALVES = 100_000  # of characters; a body with more stays invalid
_KINDS = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a whole number",
}
_SURROGATE = re.compile(rb"\\u[dD]")
# The escape of a surrogate that lacks its other half.
_HALF = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)


def whole_characters(raw: bytes) -> bytes:
    """JSON with U+FFFD for each half of an emoji, which JavaScript leaves where it cuts a text."""
    if not _SURROGATE.search(raw) or b"\xff" in raw:  # that byte is in no UTF-8 text
        return raw
    mended, count = _HALF.subn(rb"\\ufffd", raw.replace(b"\\\\", b"\xff"), MAX_HALVES)
    return mended.replace(b"\xff", b"\\\\") if count else raw


def load_object(raw: bytes, limits: Limits) -> Json:
    """A request's body."""
    if len(raw) > limits.body_bytes:
        raise too_large(limits)
    body = load(raw, limits.nesting)
    if type(body) is not dict:
        raise BadRequestError("The body must be a JSON object.")
    return body


def too_large(limits: Limits) -> BadRequestError:
    message = f"The body is larger than {limits.body_bytes} bytes."
    return BadRequestError(message, "body_too_large", 413)


def load(raw: bytes, nesting: int) -> Any:
    containers = raw.count(b"{") + raw.count(b"[")
    if len(raw) > MAX_VALUES and containers + raw.count(b",") > MAX_VALUES:
        _limit_values(raw)
    try:
        value = _parse(whole_characters(raw))
        if containers > nesting:
            _limit_nesting(value, nesting)
        again = orjson.dumps(value)
    except orjson.JSONDecodeError as error:
        raise BadRequestError(
            f"The body is not valid JSON: {error.msg}, at character {error.pos}.", "invalid_json"
        ) from None
    except orjson.JSONEncodeError:
        raise BadRequestError("The body is nested too deeply.", "too_deep") from None
    # Each member has a colon, so one that a later key overwrote leaves the count short.
    if again.count(b":") != _colons(raw):
        raise BadRequestError("An object in the body has the same key twice.", "duplicate_key")
    return value


def _parse(raw: bytes) -> Any:
    """No other request runs meanwhile, and collections would take most of the time."""
    gc.disable()
    try:
        return orjson.loads(raw)
    finally:
        gc.enable()


def _colons(raw: bytes) -> int:
    count = raw.count(b":")
    if b"\\u003" in raw:
        plain = raw.replace(b"\\\\", b"")
        count += plain.count(b"\\u003a") + plain.count(b"\\u003A")
    return count


def _limit_values(raw: bytes) -> None:
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_VALUES)
    outside_strings = b"".join(pieces[::2])
    if sum(map(outside_strings.count, b"{[,")) > MAX_VALUES:
        raise BadRequestError(
            f"The body holds more than {MAX_VALUES} JSON values.", "too_many_values", 413
        )


def _limit_nesting(value: Any, nesting: int) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(nesting):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise BadRequestError(f"The body is nested more than {nesting} levels deep.", "too_deep")


def field[T](holder: Json, key: str, kind: type[T]) -> T:
    """A missing or null field is empty. There is no coercion: servers disagree about "false"."""
    value = holder.get(key)
    if value is None:
        return kind()
    if type(value) is not kind:
        raise BadRequestError(f"`{key}` must be {_KINDS[kind]}.")
    return value


def objects(holder: Json, key: str) -> list[Json]:
    items = field(holder, key, list)
    if not all(type(item) is dict for item in items):
        raise BadRequestError(f"Each entry of `{key}` must be an object.")
    return items


def unknown_keys(holder: Json, known: Collection[str]) -> list[str]:
    unknown = [key for key in holder if key not in known]
    for key in unknown:
        # Servers written in Go take "Messages" for "messages".
        if (folded := key.casefold()) in known:
            raise BadRequestError(f"Write the field `{folded}` in lower case.")
    return unknown
