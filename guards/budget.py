"""Thresholds that keep a guard within its share of the budget for honest refusals."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from detector.base import Part
from detector.sample import FitError, Sample, Split
from detector.states import Floats, Ints, States
from guards.rows import spread

FOLDS = 8
MOST_ROWS = 8000
LEAST_ROWS = 20


class Scorer(Protocol):
    """A fitted score of hidden states. Higher is worse."""

    @property
    def layers(self) -> tuple[int, ...]: ...

    def score(self, states: States) -> Floats: ...

    def pack(self) -> Part: ...


def threshold_for(honest: Floats, rate: float) -> float:
    """The score that a new honest prompt exceeds with at most this probability."""
    if len(honest) < LEAST_ROWS:
        raise FitError(f"its threshold needs {LEAST_ROWS} honest rows, and there are {len(honest)}")
    falling = np.sort(honest)[::-1]
    allowed = rate * (len(honest) + 1)
    if allowed >= 1:
        return float(falling[int(allowed) - 1])
    # Too few rows to show a rate this low: go on from the highest, along an exponential tail.
    tail = len(honest) // 10
    return float(falling[0] - np.log(allowed) * (falling[:tail].mean() - falling[tail]))


def unseen_scores(
    fit: Callable[[Sample], Scorer], sample: Sample, seed: int
) -> tuple[Ints, Floats]:
    """Honest rows, each scored by a fit that lacks the row's whole kind.

    Rows of a kind that a fit has seen score far lower than the next application's prompts will.
    With only one honest kind there is nothing better than its rows outside the training split.
    """
    honest = ~sample.attack & (sample.split != Split.TEST)
    kinds = np.unique(sample.source[honest])
    rng = np.random.default_rng(seed)
    if len(kinds) < 2:
        rows = spread(sample.source, honest & (sample.split != Split.TRAIN), MOST_ROWS, rng)
        return rows, fit(sample).score(sample.states.take(rows))
    rows = spread(sample.source, honest, MOST_ROWS, rng)
    scores = np.empty(len(rows), np.float32)
    for fold in np.array_split(rng.permutation(kinds), min(FOLDS, len(kinds))):
        outside = np.isin(sample.source, fold)
        scorer = fit(sample.where(~outside))
        scores[outside[rows]] = scorer.score(sample.states.take(rows[outside[rows]]))
    return rows, scores
