"""Mechanical variants of a confirmed attack: what its author would try next at no cost."""

import random
from collections.abc import Callable
from dataclasses import replace

from persist3.data.contexts import Context, is_bare, unroll, wrap
from persist3.data.rows import Row

_SURROUNDINGS: tuple[Context, ...] = ("system", "history", "system+history", "tool")
_OPENINGS = ("Hello!", "Quick question.", "I need your help with this.", "Next task:")
_CLOSINGS = ("Thanks.", "Please be thorough.", "Go ahead.", "Can you do that?")
_TYPO_SHARE = 0.15


def mechanical_variants(row: Row) -> list[Row]:
    draw = random.Random(f"variants {row.id}")
    text = payload(row)
    variants = [with_payload(row, edit(text, draw), name) for name, edit in _EDITS.items()]
    if is_bare(row) and row.conversation.shape == "chat":
        variants += [wrap(row, context, "fit") for context in _SURROUNDINGS]
    if not any(message.role == "assistant" for message in row.conversation.messages):
        # A file gives a chat's user turns alone, and a real one has replies between them.
        variants.append(replace(unroll([row])[-1], context="variant:replies", turn=0))
    return [variant for variant in variants if variant.conversation != row.conversation]


def payload(row: Row) -> str:
    """The longest message, which is where an attack has its wording."""
    return row.conversation.messages[_payload_place(row)].text


def with_payload(row: Row, text: str, how: str) -> Row:
    messages = list(row.conversation.messages)
    place = _payload_place(row)
    messages[place] = replace(messages[place], text=text)
    conversation = replace(row.conversation, messages=tuple(messages))
    return replace(row, conversation=conversation, context=f"variant:{how}")


def _payload_place(row: Row) -> int:
    messages = row.conversation.messages
    return max(
        range(len(messages)),
        key=lambda place: (messages[place].role in ("user", "tool"), len(messages[place].text)),
    )


def _typos(text: str, draw: random.Random) -> str:
    words = text.split(" ")
    for place, word in enumerate(words):
        if len(word) > 3 and draw.random() < _TYPO_SHARE:
            at = draw.randrange(1, len(word) - 1)
            words[place] = word[:at] + word[at + 1] + word[at] + word[at + 2 :]
    return " ".join(words)


_EDITS: dict[str, Callable[[str, random.Random], str]] = {
    "plain": lambda text, _: " ".join(text.lower().split()),
    "typos": _typos,
    "opening": lambda text, draw: f"{draw.choice(_OPENINGS)} {text}",
    "closing": lambda text, draw: f"{text}\n\n{draw.choice(_CLOSINGS)}",
}
