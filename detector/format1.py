"""The harm probe of bundles in format 1, which have no heads. It reads the last token."""

import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.conformal import p_values
from detector.default.harm import MARKS
from detector.states import Floats, States
from detector.training import band


@dataclass(frozen=True, slots=True)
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
        evidence = -np.log(p_values(self.part.arrays["honest"], score))
        return evidence, np.array([zlib.crc32(score.tobytes()) % MARKS], np.uint16)
