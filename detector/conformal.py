"""Conformal p-values: where a score ranks among those of rows that the fit did not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints


def p_values(calibration: NDArray[Any], scores: NDArray[Any]) -> Floats:
    """(1 + #{calibration >= score}) / (n + 1), for ascending `calibration` and any shape."""
    at_least = len(calibration) - np.searchsorted(calibration, scores, side="left")
    return np.asarray((1 + at_least) / (len(calibration) + 1), dtype=np.float32)


@dataclass(frozen=True, slots=True)
class Calibration:
    """The calibration scores of several sources, as two arrays that a bundle can store."""

    scores: Floats  # each source's in ascending order, one source after another
    counts: Ints

    @classmethod
    def of(cls, scores: Sequence[NDArray[Any]]) -> "Calibration":
        ordered = np.concatenate([np.sort(own) for own in scores]).astype(np.float32)
        return cls(ordered, np.array([len(own) for own in scores], dtype=np.intp))

    def p_values(self, scores: Floats) -> Floats:
        """For scores of [prompts, sources], each column against its own source."""
        by_source = np.split(self.scores, np.cumsum(self.counts)[:-1])
        return np.stack([p_values(own, scores[:, k]) for k, own in enumerate(by_source)], axis=1)
