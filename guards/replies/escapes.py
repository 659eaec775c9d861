"""JSON escapes, which hide text from a guard but not from the program that parses it."""

import re

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]')
_SHORT = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
# Pairs of backslashes are matched only to step over them.
_CUT = re.compile(r"\\\\|((?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?)\Z")


def unescape(text: str) -> str:
    """The text may be broken or incomplete JSON."""
    return _ESCAPES.sub(_resolve, text) if "\\" in text else text


def split_unfinished(text: str) -> tuple[str, str]:
    """Set apart an escape at the end that the next piece of a stream may complete."""
    if "\\" not in text:
        return text, ""
    cut = next(match.start() for match in _CUT.finditer(text) if match[1] is not None)
    return text[:cut], text[cut:]


def _resolve(match: re.Match[str]) -> str:
    escape = match[0]
    if escape[1] != "u":
        return _SHORT[escape[1]]
    return bytes.fromhex(escape.replace("\\u", "")).decode("utf-16-be", "replace")
