"""Undoes mixed case and scrambled letters, which hide a request from the heads but not a model."""

import re
from collections import defaultdict

from tokenizers import Encoding

from service.backends.embedded.template import Template

_WORD = re.compile(r"[A-Za-z]{2,}")
# In a tokenizer's vocabulary, a whole word comes after a mark that stands for the space.
_WHOLE_WORD = re.compile(r"[Ġ▁]([a-z]{2,})")
_USUAL_CHARACTERS = 4  # for each token: plain English has more, and so is never respelt
_MOST_TOKENS = 3 / 4  # of those before


class Speller:
    """Its dictionary is the model's vocabulary. Every character keeps its place in the text."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._words: dict[str, list[str]] = defaultdict(list)  # by their letters, commonest first
        vocabulary = template.tokenizer.get_vocab()
        for token in sorted(vocabulary, key=vocabulary.__getitem__):
            if whole := _WHOLE_WORD.fullmatch(token):
                self._words[_letters(whole[1])].append(whole[1])

    def encode(self, text: str) -> Encoding:
        """As it stands, unless respelling saves far more tokens than it does in ordinary text."""
        given = self._template.plain(text)
        if len(text) >= _USUAL_CHARACTERS * len(given):
            return given
        respelt = self._template.plain(_WORD.sub(self._nearest, text))
        return respelt if len(respelt) <= _MOST_TOKENS * len(given) else given

    def _nearest(self, found: re.Match[str]) -> str:
        word = found[0].lower()
        alike = self._words.get(_letters(word), [word])
        return min(alike, key=lambda other: sum(map(str.__ne__, word, other, strict=True)))


def _letters(word: str) -> str:
    return "".join(sorted(word))
