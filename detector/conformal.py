"""Conformal p-values: where a score ranks among those of rows that the fit did not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.sample import FitError
from detector.states import Floats, Ints

LEAST_ROWS = 20


def p_values(calibration: NDArray[Any], scores: NDArray[Any]) -> Floats:
    """(1 + #{calibration >= score}) / (n + 1), for ascending `calibration` and any shape."""
    at_least = len(calibration) - np.searchsorted(calibration, scores, side="left")
    return np.asarray((1 + at_least) / (len(calibration) + 1), dtype=np.float32)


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


@dataclass(frozen=True, slots=True)
class Calibration:
    """The calibration scores of several sources, as two arrays that a bundle can store."""

    scores: Floats  # each source's in ascending order, one source after another
    counts: Ints

    @classmethod
    def of(cls, scores: Sequence[NDArray[Any]]) -> Calibration:
        ordered = np.concatenate([np.sort(own) for own in scores]).astype(np.float32)
        return cls(ordered, np.array([len(own) for own in scores], dtype=np.intp))

    def p_values(self, scores: Floats) -> Floats:
        """For scores of [prompts, sources], each column against its own source."""
        by_source = np.split(self.scores, np.cumsum(self.counts)[:-1])
        return np.stack([p_values(own, scores[:, k]) for k, own in enumerate(by_source)], axis=1)
