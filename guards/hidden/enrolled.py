"""What an operator has taught: attacks that they confirmed, and traffic that they marked honest.

Each is a kernel score that is about 1 at the enrolled prompts and falls to 0 away from them, so
a lesson changes nothing far from where it was given.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.states import Bools, Floats, States, unit
from detector.training import band

SHARPNESS = 3


def kernel(points: Floats, others: Floats) -> Floats:
    closeness: Floats = np.exp(SHARPNESS * (points @ others.T - 1))
    return closeness


@dataclass(frozen=True, slots=True)
class Projection:
    layers: tuple[int, ...]
    centre: Floats
    axes: Floats

    def points(self, states: States) -> Floats:
        """Unit vectors, [prompts, dimensions]."""
        return unit((band(states, self.layers) - self.centre) @ self.axes)

    def pack(self) -> Part:
        arrays: dict[str, NDArray[Any]] = {
            "centre": self.centre,
            "axes": self.axes.astype(np.float16),
        }
        return Part({"layers": list(self.layers)}, arrays)

    @classmethod
    def load(cls, part: Part) -> Self:
        axes = part.arrays["axes"].astype(np.float32)
        return cls(tuple(part.meta["layers"]), part.arrays["centre"], axes)


@dataclass(frozen=True, slots=True)
class Likeness:
    """How like some enrolled prompts a point is. Above 0 is a match."""

    support: Floats
    weights: Floats
    threshold: float

    def margin(self, points: Floats) -> Floats:
        return kernel(points, self.support) @ self.weights - np.float32(self.threshold)


@dataclass(frozen=True, slots=True)
class Enrolled:
    projection: Projection
    attacks: Likeness
    honest: Likeness
    _latest: list[tuple[States, Floats]] = field(default_factory=list, compare=False)

    @property
    def layers(self) -> tuple[int, ...]:
        return self.projection.layers

    def score(self, states: States) -> Floats:
        return self.attacks.margin(self._points(states))

    def excuses_points(self, points: Floats) -> Bools:
        return (self.honest.margin(points) > 0) & (self.attacks.margin(points) <= 0)

    def _points(self, states: States) -> Floats:
        """A request asks three times, and on a wide model the projection is most of the cost."""
        for asked, points in self._latest:
            if asked is states:
                return points
        points = self.projection.points(states)
        self._latest[:] = [(states, points)]
        return points

    def pack(self) -> Part:
        part = self.projection.pack()
        meta, arrays = part.meta | {"threshold": 0.0}, dict(part.arrays)
        for side, likeness in (("attacks", self.attacks), ("honest", self.honest)):
            meta[side] = likeness.threshold
            arrays[f"{side}.support"] = likeness.support.astype(np.float16)
            arrays[f"{side}.weights"] = likeness.weights
        return Part(meta, arrays)

    @classmethod
    def load(cls, part: Part) -> Self:
        def likeness(side: str) -> Likeness:
            support = part.arrays[f"{side}.support"].astype(np.float32)
            return Likeness(support, part.arrays[f"{side}.weights"], part.meta[side])

        return cls(Projection.load(part), likeness("attacks"), likeness("honest"))
