"""The text of tokens, by which the proxy finds its way in a rendered prompt."""

import re
from collections.abc import Sequence
from typing import Any

# What chat templates add after the start of the answer, to switch reasoning on or off.
_THINKING = re.compile(
    rb"(?:(?:</?(?:\w+:)?think>|\[/?THINK\]|<\|channel>thought|<channel\|>)\s*)+\Z"
)
_THINKING_TOKENS = 16


def vocabulary_of(tokenizer: Any, size: int) -> list[bytes]:
    """By id. One token can hold a part of a character, which `decode` would replace."""
    import xgrammar

    try:
        texts = xgrammar.TokenizerInfo.from_huggingface(tokenizer).decoded_vocab
    except ValueError:  # not one of transformers, as Mistral's are not
        texts = [tokenizer.decode([token]).encode() for token in range(len(tokenizer))]
    # An empty text stands for an image's tokens, which the proxy leaves out.
    return [text or b"\0" for text in texts] + [b"\0"] * (size - len(texts))


def prompt_texts(request: Any, vocabulary: Sequence[bytes]) -> list[bytes]:
    """Without a last few tokens that only switch reasoning, so that they change no verdict."""
    texts = [vocabulary[token] for token in request.prompt_token_ids]
    for media in request.mm_features or ():
        place = media.mm_position
        texts[place.offset : place.offset + place.length] = [b""] * place.length
    found = _THINKING.search(b"".join(texts[-_THINKING_TOKENS:]))
    extra = len(found[0]) if found else 0
    while len(texts) > 1 and 0 < len(texts[-1]) <= extra:
        extra -= len(texts.pop())
    return texts
