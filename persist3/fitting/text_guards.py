"""Sets the text guards' thresholds from honest prompts."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from detector.base import Part
from detector.conformal import threshold_for
from detector.sample import FitError
from detector.states import Floats
from guards.base import GuardError
from guards.conversation import Conversation
from guards.hidden.fitting import part_name, unfitted
from guards.settings import GuardSettings
from guards.text.odd_input import SurpriseModel, oddness
from guards.text.reader import TextReader
from service.errors import SetupError
from service.models.guard_models import GuardModels

MOST_PROMPTS = 2000
BATCH = 16
BATCH_SECONDS = 600


async def fit_text_guards(
    settings: GuardSettings, honest: Sequence[Conversation]
) -> dict[str, Part]:
    models = GuardModels(settings)
    try:
        await models.start()
        parts = await fit_readers(models, settings, honest)
        if models.surprise:
            fit = _fit_odd_input(models.surprise, honest, settings)
            parts[part_name("odd_input")] = await _or_off(fit)
    except (GuardError, TimeoutError) as error:
        why = str(error) or "a model stopped answering"
        raise SetupError(f"Cannot calibrate the text guards: {why}") from error
    finally:
        await models.close()
    return parts


async def fit_readers(
    models: GuardModels, settings: GuardSettings, honest: Sequence[Conversation]
) -> dict[str, Part]:
    """The classifier and the judge. Started models keep their scores from one fit to the next."""
    parts = {}
    for name, reader in models.readers.items():
        # A judge that answers with a label has no scale to move a threshold along.
        labels = name == "judge" and settings.judge.format != "policy"
        if name in settings.prompt_guards() and not labels:
            fit = _fit_reader(reader, honest, settings.rate_of(name))
            parts[part_name(name)] = await _or_off(fit)
    return parts


async def _or_off(fit: Awaitable[dict[str, Any]]) -> Part:
    try:
        return Part({"layers": [], **await fit}, {})
    except FitError as error:
        return unfitted(error)


async def _fit_reader(
    reader: TextReader, prompts: Sequence[Conversation], rate: float
) -> dict[str, Any]:
    scores = await _score_all(reader.read, prompts)
    return {"model": reader.model.identity, "threshold": threshold_for(scores, rate)}


async def _fit_odd_input(
    model: SurpriseModel, prompts: Sequence[Conversation], settings: GuardSettings
) -> dict[str, Any]:
    measures = (await _score_all(lambda prompt: oddness(model, prompt), prompts)).reshape(-1, 2)
    thresholds = [threshold_for(column, settings.odd_input.rate) for column in measures.T]
    return {"model": settings.odd_input.model, "thresholds": thresholds}


async def _score_all(
    score: Callable[[Conversation], Awaitable[Any]], prompts: Sequence[Conversation]
) -> Floats:
    prompts = random.Random(0).sample(prompts, min(len(prompts), MOST_PROMPTS))
    scores = []
    for start in range(0, len(prompts), BATCH):
        async with asyncio.timeout(BATCH_SECONDS):
            scores += await asyncio.gather(*map(score, prompts[start : start + BATCH]))
    return np.array([value for value in scores if value is not None], np.float32)
