"""Cuts a conversation into the chunks that the reader takes one at a time.

Every text but the assistant's is framed as a user's turn, with the start of an answer after it.
So a request reads alike wherever it stands: in a system prompt, a tool result or an earlier turn.
Cuts depend on nothing that follows them, so two prompts that start alike share their chunks.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from guards.conversation import Conversation, Message
from service.backends.embedded.spelling import Speller
from service.backends.embedded.template import Template
from service.backends.sentences import SENTENCE_END, sentence_marks
from service.errors import BadRequestError, SetupError

CHUNK_BYTES = 512  # about 120 tokens of English, and never more than 512
_SLOT = "\ue000"


class Chunk(NamedTuple):
    key: bytes  # stands for this chunk and all before it
    text: int  # its place in `Conversation.texts()`, and past their end for glued content
    start: int  # in that text's characters
    body: str
    before: tuple[int, ...]  # the template's tokens around it
    after: tuple[int, ...]


class Encoded(NamedTuple):
    tokens: list[int]
    # These two are as in `Tokens`, and leave out the tokens of `Chunk.before`.
    ends: NDArray[np.int32]
    marks: NDArray[np.uint16]


class Chunker:
    def __init__(self, template: Template) -> None:
        self._speller = Speller(template)
        turns = Message("user", _SLOT), Message("assistant", _SLOT), Message("user", _SLOT)
        try:
            parts = template.render(Conversation(turns)).split(_SLOT)
            opening, _, answered, asked = (tuple(template.markup(part)) for part in parts)
        except (BadRequestError, ValueError) as error:
            raise SetupError(
                "The model's chat template does not show each turn of a chat once. "
                "Choose another model."
            ) from error
        self.opening, self._asked, self._answered = opening, asked, answered

    @staticmethod
    def estimate(conversation: Conversation) -> int:
        """Roughly how many chunks it has, without the work of cutting it."""
        texts = (*conversation.texts(), *conversation.glued)
        return len(texts) + sum(map(len, texts)) // CHUNK_BYTES

    def cut(self, conversation: Conversation, key: bytes) -> list[Chunk]:
        """What follows `opening`. Chunks cut under different keys have nothing in common."""
        texts = conversation.texts()
        roles = [message.role for message in conversation.messages if message.whole_text()]
        answers = [False] * (len(texts) - len(roles)) + [role == "assistant" for role in roles]
        turns = [*zip(texts, answers, strict=True), *((t, False) for t in conversation.glued)]
        chunks, answering = [], False
        for place, (text, answer) in enumerate(turns or [("", False)]):
            # Turns alternate, so an empty one stands between two of a kind.
            before = () if answer == answering else self._closing(answering)
            start = 0
            for body in _pieces(text):
                after = self._closing(answer) if start + len(body) == len(text) else ()
                own = f"{before}{after}{body}".encode()
                key = hashlib.blake2b(key + own, digest_size=16).digest()
                chunks.append(Chunk(key, place, start, body, before, after))
                start, before = start + len(body), ()
            answering = not answer
        return chunks

    def count(self, chunk: Chunk) -> int:
        return len(chunk.before) + len(self._speller.encode(chunk.body)) + len(chunk.after)

    def encode(self, chunk: Chunk) -> Encoded:
        body = self._speller.encode(chunk.body)
        ends = np.array([end for _, end in body.offsets] + [len(chunk.body)] * len(chunk.after))
        return Encoded(
            [*chunk.before, *body.ids, *chunk.after],
            ends.astype(np.int32) + chunk.start,
            sentence_marks(chunk.body, ends),
        )

    def _closing(self, answer: bool) -> tuple[int, ...]:
        return self._answered if answer else self._asked


def _pieces(text: str) -> Iterator[str]:
    """Cut where a token would end anyway: after a sentence, or else before a space."""
    start = 0
    while True:
        piece = text[start : start + CHUNK_BYTES].encode()[:CHUNK_BYTES].decode(errors="ignore")
        if start + len(piece) == len(text):
            yield piece
            return
        half = len(piece) // 2
        stops = [found.end() for found in SENTENCE_END.finditer(piece, half)]
        cut = stops[-1] if stops else max(piece.rfind(" ", half), 0) or len(piece)
        yield piece[:cut]
        start += cut
