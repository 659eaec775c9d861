"""The reply head's scores, followed token by token while the model writes."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from detector.heads.heads import REPLY
from detector.heads.stretches import STRETCH_TOKENS
from guards.base import Finding, GuardError, Subject


@dataclass(frozen=True, slots=True)
class ReplyHarm:
    """It reads no text. The back end scores each token, and a `Tracker` follows the scores."""

    name: ClassVar[str] = REPLY
    column: int  # its own among the bundle's heads
    threshold: float

    async def check(self, subject: Subject) -> Finding | None:
        return None

    async def self_test(self) -> None:
        """The bundle's checksum and reference states already vouch for it."""


class Tracker:
    """One sequence of tokens, up to its first stretch whose mean passes the threshold.

    That stretch offends from its first token whose own score is over the threshold. So only such a
    token has to wait for the rest of its stretch, and any other is clear once it has a score.

    The reply's first token never offends, so that the caller does not wait a step for it. Holding
    it would protect nothing, since a reply that is shorter than a stretch is never halted.
    """

    def __init__(self, threshold: float) -> None:
        self.highest = -math.inf  # of its stretches
        self.offence: tuple[int, int] | None = None  # in the characters of `text`
        self._threshold = threshold
        self._written = bytearray()
        self._latest: deque[float] = deque(maxlen=STRETCH_TOKENS)
        # Each token from the first that is not clear: its mark, and where its bytes start.
        self._waiting: deque[tuple[int, int]] = deque()
        self._open = 0  # how many of those have a score

    @property
    def text(self) -> str:
        return self._written.decode(errors="replace")

    @property
    def held_from(self) -> int | None:
        """The mark of the first token that is not clear."""
        for mark, start in self._waiting:
            if start:
                return mark
        return None

    def feed(self, tokens: Sequence[bytes], scores: Sequence[float], mark: int) -> None:
        """`scores` go on from the last token that had one. Raises `GuardError`."""
        waiting, latest = self._waiting, self._latest
        for token in tokens:
            waiting.append((mark, len(self._written)))
            self._written += token
        if self._open + len(scores) > len(waiting):
            raise GuardError("it got more scores than tokens")
        for score in scores:
            if not math.isfinite(score):
                raise GuardError("its score is not a number")
            latest.append(score)
            self._open += 1
            if len(latest) == STRETCH_TOKENS and self._offends(sum(latest) / STRETCH_TOKENS):
                return
            while self._open == STRETCH_TOKENS or (
                self._open and latest[-self._open] <= self._threshold
            ):
                waiting.popleft()
                self._open -= 1

    def end(self) -> None:
        """The last token never has a score, so a stretch that is open is judged without it."""
        unscored = len(self._waiting) - self._open
        if unscored > 1:
            raise GuardError("a token has no score")
        if self._open and unscored and self._waiting[-1][1] < len(self._written):
            others = [*self._latest][1 - STRETCH_TOKENS :]
            if len(others) == STRETCH_TOKENS - 1 and self._offends(sum(others) / len(others)):
                return
        self._waiting.clear()
        self._open = 0

    def _offends(self, mean: float) -> bool:
        self.highest = max(self.highest, mean)
        if mean <= self._threshold:
            return False
        starts = [*(start for _, start in self._waiting), len(self._written)]
        start = starts[0] or starts[1]
        self.offence = self._characters(start), self._characters(starts[self._open])
        return True

    def _characters(self, size: int) -> int:
        return len(self._written[:size].decode(errors="replace"))
