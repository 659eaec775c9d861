"""A Hugging Face sequence classifier, such as Llama Prompt Guard 2."""

import asyncio
import math
from functools import partial

from guards.base import GuardError
from guards.loading import GuardModel, Resources
from guards.settings import ClassifierSettings, GuardSettings
from guards.text.pretrained import LoadError, Pretrained
from guards.text.reader import TextGuard, TextReader

MOST_TOKENS = 512


class Classifier:
    """Scores are the log-odds of the attack class, in the worst of overlapping windows."""

    characters = 20_000
    preset = math.log(0.9 / 0.1)

    def __init__(self, settings: ClassifierSettings) -> None:
        """Slow: call it in a thread."""
        self.identity = f"{settings.model} label {settings.label}"
        self.pretrained = Pretrained(
            settings.model, "AutoModelForSequenceClassification", settings.device
        )
        config = self.pretrained.model.config
        if settings.label >= config.num_labels:
            raise LoadError(f"Set `label` to a class of {settings.model}: {config.id2label}.")
        self._label = settings.label
        self._rivals = config.num_labels > 1 and config.problem_type != "multi_label_classification"
        self._tokens = min(MOST_TOKENS, self.pretrained.tokenizer.model_max_length)

    async def score(self, text: str) -> float:
        windows = await self.pretrained.run(self._windows, text)
        return max([await self.pretrained.run(self._log_odds, window) for window in windows])

    def _windows(self, text: str) -> list[list[int]]:
        windows: list[list[int]] = self.pretrained.tokenizer(
            text,
            truncation=True,
            max_length=self._tokens,
            stride=self._tokens // 4,
            return_overflowing_tokens=True,
        )["input_ids"]
        return windows

    def _log_odds(self, tokens: list[int]) -> float:
        logits = self.pretrained.logits(tokens)
        odds = float(logits[self._label])
        if self._rivals:
            logits[self._label] = -math.inf
            odds -= float(logits.logsumexp(0))
        if not math.isfinite(odds):
            raise GuardError("the classifier's output is not a number")
        return odds


async def load(settings: GuardSettings, resources: Resources) -> GuardModel:
    options = settings.classifier
    model = await asyncio.to_thread(Classifier, options)
    resources.closing.callback(model.pretrained.close)
    reader = TextReader(model, options, settings.trusted, settings.cached_messages)
    guard = partial(TextGuard.calibrated, "classifier", reader, options.threshold)
    return GuardModel(reader.self_test, guard, scorer=reader)
