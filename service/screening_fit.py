"""Sets the text guards' thresholds from honest prompts."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from detector.base import Part
from detector.sample import FitError
from detector.states import Floats
from guards.base import GuardError
from guards.budget import threshold_for
from guards.conversation import Conversation
from guards.fitting import part_name, unfitted
from guards.odd_input import SurpriseModel, oddness
from guards.settings import GuardSettings
from guards.text import TextReader
from service.errors import SetupError
from service.screening_models import GuardModels

MOST_PROMPTS = 2000
BATCH = 16
BATCH_SECONDS = 600


async def fit_text_guards(
    settings: GuardSettings, honest: Sequence[Conversation]
) -> dict[str, Part]:
    prompts = random.Random(0).sample(list(honest), min(len(honest), MOST_PROMPTS))
    models = GuardModels(settings)
    parts = {}
    try:
        await models.start()
        for name, reader in models.readers.items():
            # A judge that answers with a label has no scale to move a threshold along.
            labels = name == "judge" and settings.judge.format != "policy"
            if name in settings.prompt_guards() and not labels:
                parts[name] = await _or_off(_fit_reader(reader, prompts, settings.rate_of(name)))
        if models.surprise:
            parts["odd_input"] = await _or_off(_fit_odd_input(models.surprise, prompts, settings))
    except (GuardError, TimeoutError) as error:
        why = str(error) or "a model stopped answering"
        raise SetupError(f"Cannot calibrate the text guards: {why}") from error
    finally:
        await models.close()
    return {part_name(name): part for name, part in parts.items()}


async def _or_off(fit: Awaitable[dict[str, Any]]) -> Part:
    try:
        return Part({"layers": [], **await fit}, {})
    except FitError as error:
        return unfitted(error)


async def _fit_reader(
    reader: TextReader, prompts: list[Conversation], rate: float
) -> dict[str, Any]:
    scores = await _score_all(reader.read, prompts)
    return {"model": reader.model.identity, "threshold": threshold_for(scores, rate)}


async def _fit_odd_input(
    model: SurpriseModel, prompts: list[Conversation], settings: GuardSettings
) -> dict[str, Any]:
    measures = (await _score_all(lambda prompt: oddness(model, prompt), prompts)).reshape(-1, 2)
    thresholds = [threshold_for(column, settings.odd_input.rate) for column in measures.T]
    return {"model": settings.odd_input.model, "thresholds": thresholds}


async def _score_all(
    score: Callable[[Conversation], Awaitable[Any]], prompts: list[Conversation]
) -> Floats:
    scores = []
    for start in range(0, len(prompts), BATCH):
        async with asyncio.timeout(BATCH_SECONDS):
            scores += await asyncio.gather(*map(score, prompts[start : start + BATCH]))
    return np.array([value for value in scores if value is not None], np.float32)
