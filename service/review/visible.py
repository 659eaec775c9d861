"""Callers' text, made safe to read."""

import re
import unicodedata

_UNUSUAL = re.compile(r"[^\x20-\x7e\n\t]")
# Variation selectors draw nothing, and can spell any bytes. U+FE0F is part of common emoji.
_SELECTOR = re.compile(r"[\ufe00-\ufe0e\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    """Spell out the characters that hide text, reorder it, or drive a terminal."""
    return _UNUSUAL.sub(_spell, text.replace("\r\n", "\n"))


def _spell(match: re.Match[str]) -> str:
    hidden = unicodedata.category(match[0]) in ("Cc", "Cf") or _SELECTOR.match(match[0])
    return f"⟨U+{ord(match[0]):04X}⟩" if hidden else match[0]
