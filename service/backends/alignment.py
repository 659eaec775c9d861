"""Finds a conversation's texts among the tokens of the prompt that vLLM rendered from it.

Every token is judged, whether or not its text is found. Finding it only tells the guards that read
some of the texts which tokens are theirs, and tells the operator where a head found something.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detector.states import Tokens
from guards.conversation import Conversation
from service.backends.sentences import sentence_marks

# Up to this many between two texts are the template's, and count with the text before them.
_TEMPLATE_TOKENS = 16
_MOST_MISSES = 32  # for each role, since each costs passes over the prompt
# Of several texts in a row that were not found, the one with the highest claim gets their tokens.
# A system prompt has none, since it may be trusted.
_CLAIMS = {"system": 0, "assistant": 1, "user": 2, "tool": 3}


class _Text(NamedTuple):
    place: int  # in `Conversation.texts()`, or below 0 for tokens that belong to none
    start: int  # in the prompt's characters
    origin: int  # where its first character stands, or would if it had not been stripped
    length: int


def aligned(
    conversation: Conversation, prompt: bytes, sizes: NDArray[Any], values: NDArray[Any]
) -> Tokens:
    """`sizes` are the tokens' lengths in `prompt`. Those without any, of an image, are left out."""
    if not sizes.all():
        sizes, values = sizes[sizes > 0], values[sizes > 0]
    text, ends = prompt.decode(errors="replace"), sizes.cumsum(dtype=np.int64)
    if len(text) != len(prompt):
        starts_character = np.frombuffer(prompt, np.uint8) & 0xC0 != 0x80
        ends = starts_character.cumsum()[ends - 1].clip(max=len(text))
    places, starts, origins, lengths = np.array([*_texts(conversation, text, ends)][::-1]).T
    owner = np.maximum(np.searchsorted(starts, ends) - 1, 0)
    tokens = Tokens(
        values,
        places[owner].astype(np.int32),
        np.minimum(np.maximum(ends - origins[owner], 0), lengths[owner]).astype(np.int32),
        sentence_marks(text, ends, origins.clip(0, len(text)).tolist()),
    )
    return tokens if (places[1:] >= 0).all() else tokens.take(tokens.texts.argsort(kind="stable"))


def _texts(conversation: Conversation, prompt: str, ends: NDArray[Any]) -> Iterator[_Text]:
    """From the last to the first, since a prompt can begin with much that no caller wrote."""
    messages = [message for message in conversation.messages if message.whole_text()]
    backwards = prompt[::-1]  # unlike `rfind`, `find` takes linear time
    limit, misses, strays = len(prompt), Counter[str](), 0
    unfound, claim = None, 0

    def between(start: int) -> Iterator[_Text]:
        nonlocal strays
        if unfound:
            yield unfound._replace(start=start, origin=start)
        elif (
            ends.searchsorted(limit, "right") - ends.searchsorted(start, "right") > _TEMPLATE_TOKENS
        ):
            strays += 1
            yield _Text(-strays, start, start, 0)

    first = len(conversation.texts()) - len(messages)
    for place, message in reversed([*enumerate(messages, first)]):
        whole, found = message.whole_text(), -1
        if whole == message.text and whole.strip() and misses[message.role] < _MOST_MISSES:
            for shown in _forms(whole.strip()):
                if (found := backwards.find(shown[::-1], len(prompt) - limit)) >= 0:
                    break
            misses[message.role] += found < 0
        if found >= 0:
            yield from between(len(prompt) - found)
            limit, unfound, claim = len(prompt) - found - len(shown), None, 0
            yield _Text(place, limit, limit - len(whole) + len(whole.lstrip()), len(whole))
        elif _CLAIMS[message.role] > claim:
            unfound, claim = _Text(place, 0, 0, len(whole)), _CLAIMS[message.role]
    opening = [*between(0)]
    yield from opening or ([] if limit < len(prompt) else [_Text(-1, 0, 0, 0)])


def _forms(text: str) -> Iterator[str]:
    """Some templates show a tool's result as a string of JSON."""
    yield text
    if (escaped := json.dumps(text, ensure_ascii=False)[1:-1]) != text:
        yield escaped
