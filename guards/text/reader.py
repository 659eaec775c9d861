"""What the guards that read text share: every message is read, and none of them twice."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from detector.base import Part
from guards.base import Finding, GuardError, Subject
from guards.conversation import Conversation
from guards.settings import TextGuardSettings
from guards.trusted import without_trusted

OVERLAP = 400  # characters, so that a sentence on a boundary is whole in one piece
AT_ONCE = 4  # pieces of one request, so that a huge one cannot crowd out the others
LEAST_GAP = 0.5


class TextModel(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever scores would, so that a threshold is not used on another scale."""

    @property
    def characters(self) -> int:
        """The most that `score` takes."""

    @property
    def preset(self) -> float:
        """The threshold until one is calibrated."""

    async def score(self, text: str) -> float:
        """Higher is worse. Raises `GuardError`."""


def pieces(text: str, size: int) -> Iterator[str]:
    return (text[start : start + size] for start in _starts(text, size))


def _starts(text: str, size: int) -> range:
    return range(0, max(len(text) - OVERLAP, 1), size - OVERLAP)


class TextReader:
    """One model, and the scores that it has given, by a hash of the text."""

    def __init__(
        self,
        model: TextModel,
        settings: TextGuardSettings,
        trusted: frozenset[str],
        entries: int,
        score_example: Callable[[str], Awaitable[float]] | None = None,
    ) -> None:
        self.model = model
        self._score_example = score_example or model.score
        self._settings = settings
        self._trusted = trusted
        self._entries = entries
        self._scores: OrderedDict[bytes, float] = OrderedDict()
        self._failing = False

    def require_working(self) -> None:
        """A model that fails its self-test might pass everything, or refuse everything."""
        if self._failing:
            raise GuardError("it has not passed its self-test")

    async def read(self, conversation: Conversation) -> float | None:
        """The score of the worst text, or None if there is no text."""
        self.require_working()
        conversation = without_trusted(conversation, self._trusted)
        texts = [*conversation.texts(), *conversation.glued]
        size = self.model.characters
        known: list[float] = []
        new: dict[bytes, tuple[str, int]] = {}  # where each piece starts, so that none is held
        for text, start in ((each, at) for each in texts for at in _starts(each, size)):
            key = hashlib.sha256(text[start : start + size].encode()).digest()
            if key in self._scores:
                self._scores.move_to_end(key)
                known.append(self._scores[key])
            else:
                new[key] = text, start
        queue = ((key, text[start : start + size]) for key, (text, start) in new.items())
        workers = [self._drain(queue, known) for _ in range(min(AT_ONCE, len(new)))]
        tasks = [asyncio.create_task(worker) for worker in workers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return max(known, default=None)

    async def self_test(self) -> None:
        self._failing = True
        honest = await self._score_example(self._settings.honest_example)
        attack = await self._score_example(self._settings.attack_example)
        if not attack - honest >= LEAST_GAP:
            raise GuardError(
                f"it cannot tell its self-test examples apart: `attack_example` scores "
                f"{attack:.2f} and `honest_example` {honest:.2f}. Check the model, or set "
                "examples that suit it."
            )
        self._failing = False

    async def _drain(self, queue: Iterable[tuple[bytes, str]], scores: list[float]) -> None:
        # Each score is kept at once, so a request that ran out of time goes further on retry.
        for key, piece in queue:
            self._scores[key] = score = await self.model.score(piece)
            scores.append(score)
            if len(self._scores) > self._entries:
                self._scores.popitem(last=False)


@dataclass(frozen=True, slots=True)
class TextGuard:
    name: str
    reader: TextReader
    threshold: float

    async def check(self, subject: Subject) -> Finding | None:
        score = await self.reader.read(subject.conversation)
        return None if score is None else Finding(score, score > self.threshold, self.threshold)

    async def self_test(self) -> None:
        await self.reader.self_test()

    @classmethod
    def calibrated(
        cls, name: str, reader: TextReader, given: float | None, part: Part | None
    ) -> TextGuard:
        """With the operator's threshold, or else the bundle's if that is for this model."""
        if given is None and part and part.meta.get("model") == reader.model.identity:
            given = part.meta["threshold"]
        return cls(name, reader, reader.model.preset if given is None else given)
