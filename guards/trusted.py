"""Keeps the operator's own system prompts from counting against a request."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.states import States
from guards.conversation import Conversation, Message

_HARMLESS = np.float32(-1000)  # below any head's threshold


def without_trusted(conversation: Conversation, trusted: frozenset[str]) -> Conversation:
    kept = tuple(message for message in conversation.messages if not _is_trusted(message, trusted))
    left_out = _trusted_glued(conversation, trusted)
    glued = tuple(text for text in conversation.glued if text not in left_out)
    return replace(conversation, messages=kept, glued=glued)


def without_trusted_scores(
    conversation: Conversation, states: States, trusted: frozenset[str]
) -> States:
    """One prompt's states, in which no head finds anything in a trusted text."""
    if not trusted or states.tokens is None:
        return states
    messages = [message for message in conversation.messages if message.whole_text()]
    count, glued = len(conversation.texts()), _trusted_glued(conversation, trusted)
    places = [n for n, m in enumerate(messages, count - len(messages)) if _is_trusted(m, trusted)]
    places += (n for n, text in enumerate(conversation.glued, count) if text in glued)
    return without_scores(states, places) if places else states


def without_scores(states: States, places: Sequence[int]) -> States:
    """No stretch crosses from one text to the next, so the other texts keep their scores."""
    tokens = states.tokens_of(0)
    values = np.where(np.isin(tokens.texts, places)[:, None], _HARMLESS, tokens.values)
    return states.with_tokens([replace(tokens, values=values)])


def _is_trusted(message: Message, trusted: frozenset[str]) -> bool:
    return message.role == "system" and message.whole_text().strip() in trusted


def _trusted_glued(conversation: Conversation, trusted: frozenset[str]) -> set[str]:
    unspaced = {"".join(text.split()) for text in trusted} if conversation.glued else ()
    return {text for text in conversation.glued if "".join(text.split()) in unspaced}
