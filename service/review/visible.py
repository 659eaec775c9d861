"""Callers' text, made safe to read."""

import re
import unicodedata

_UNUSUAL = re.compile(r"[^\x20-\x7e\n\t]")


def visible(text: str) -> str:
    """Spell out the characters that hide text, reorder it, or drive a terminal."""
    return _UNUSUAL.sub(_spell, text.replace("\r\n", "\n"))


def _spell(match: re.Match[str]) -> str:
    hidden = unicodedata.category(match[0]) in ("Cc", "Cf")
    return f"⟨U+{ord(match[0]):04X}⟩" if hidden else match[0]
