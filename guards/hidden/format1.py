"""The attacks that were enrolled in a bundle in format 1.

This is a kernel score that is about 1 at the enrolled prompts and falls to 0 away from them, so
a lesson changes nothing far from where it was given.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from detector.base import Part
from detector.states import Floats, States, unit
from detector.training import band

_SHARPNESS = 3


@dataclass(frozen=True, slots=True)
class EnrolledAttacks:
    layers: tuple[int, ...]
    arrays: dict[str, Floats]
    level: float

    @classmethod
    def load(cls, part: Part) -> Self:
        arrays = {name: array.astype(np.float32) for name, array in part.arrays.items()}
        return cls(tuple(part.meta["layers"]), arrays, part.meta["attacks"])

    def score(self, states: States) -> Floats:
        """Above 0 is a match."""
        own = self.arrays
        points = unit((band(states, self.layers) - own["centre"]) @ own["axes"])
        closeness = np.exp(_SHARPNESS * (points @ own["attacks.support"].T - 1))
        return np.asarray(closeness @ own["attacks.weights"] - np.float32(self.level))
