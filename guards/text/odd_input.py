"""Flags text that surprises a language model, as searched suffixes and encodings do."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from detector.base import Part
from detector.states import Floats
from guards.base import Finding, GuardError, Subject
from guards.conversation import Conversation
from guards.loading import GuardModel, Resources
from guards.settings import HONEST_EXAMPLE, GuardSettings
from guards.text.reader import pieces
from guards.text.surprise import LocalSurprise, VllmSurprise

WINDOW = 10  # tokens
PIECE = 4000  # characters
ODD_EXAMPLE = "]( whereby ++Sure }\\ oppos zebra.;) Portugal$$ tutorialNow {{ capital!-- qz"


class SurpriseModel(Protocol):
    async def surprise(self, text: str) -> Floats:
        """-ln p of each token but the first, given those before it. Raises `GuardError`."""


async def oddness(model: SurpriseModel, conversation: Conversation) -> Floats | None:
    """The mean surprise of the newest message, and that of its most surprising window.

    Older messages were the newest once. None for a message of at most one token.
    """
    text = conversation.messages[-1].whole_text() if conversation.messages else ""
    runs = [await model.surprise(piece) for piece in pieces(text, PIECE) if piece]
    if not (runs := [run for run in runs if len(run)]):
        return None
    worst = max(np.convolve(run, np.ones(WINDOW)).max() / min(WINDOW, len(run)) for run in runs)
    return np.array([np.concatenate(runs).mean(), worst], np.float32)


@dataclass(frozen=True, slots=True)
class OddInput:
    """Its score is how many nats the higher of the two measures lies above its threshold."""

    model: SurpriseModel
    thresholds: tuple[float, ...]
    name = "odd_input"

    async def check(self, subject: Subject) -> Finding | None:
        measures = await oddness(self.model, subject.conversation)
        if measures is None:
            return None
        excess = float((measures - self.thresholds).max())
        return Finding(excess, excess > 0, 0)

    async def self_test(self) -> None:
        await try_out(self.model)


async def try_out(model: SurpriseModel) -> None:
    plain, odd = [await model.surprise(text) for text in (HONEST_EXAMPLE, ODD_EXAMPLE)]
    if not (len(plain) and len(odd) and odd.mean() > plain.mean() + 1):
        raise GuardError("its model finds gibberish no more surprising than a plain question")


async def load(settings: GuardSettings, resources: Resources) -> GuardModel:
    options = settings.odd_input
    model: SurpriseModel
    if options.url:
        model = VllmSurprise(resources.connect(options.url, options.key), options.model)
    else:
        model = local = await asyncio.to_thread(LocalSurprise, options.model)
        resources.closing.callback(local.pretrained.close)

    def guard(part: Part | None) -> OddInput:
        assert part  # without one, the guard is off
        return OddInput(model, tuple(part.meta["thresholds"]))

    return GuardModel(lambda: try_out(model), guard, scorer=model)
