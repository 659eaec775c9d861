"""The harm probe of bundles in format 1, which have no heads. It reads the last token."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.default.harm import MARKS
from detector.heads.fit import scores_at_levels
from detector.heads.heads import LEVELS
from detector.states import Floats, States
from detector.training import band


@dataclass(frozen=True)
class Probe:
    layers: tuple[int, ...]
    part: Part

    @classmethod
    def load(cls, part: Part) -> Self:
        return cls(tuple(part.meta.get("harm_layers", part.meta["layers"])), part)

    def score(self, states: States) -> Floats:
        """The least over its directions, in standard deviations above the honest mean."""
        scores = band(states, self.layers) @ self.part.arrays["weights"]
        return np.asarray((scores - self.part.arrays["offsets"]).min(axis=1))

    def sentences(self, states: States, row: int) -> tuple[Floats, NDArray[Any]]:
        """As `Harm`, for the probe of the part `detector.default`."""
        score = self.score(states.take(slice(row, row + 1)))
        evidence = np.interp(score, self._scores_at_levels, LEVELS).astype(np.float32)
        return evidence, np.array([zlib.crc32(score.tobytes()) % MARKS], np.uint16)

    @cached_property
    def _scores_at_levels(self) -> Floats:
        """As for a head. A rank among a few hundred honest scores could never show plain harm."""
        honest = self.part.arrays["honest"]
        return scores_at_levels(honest, np.zeros(len(honest), bool))
