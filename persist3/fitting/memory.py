"""What a bundle remembers of its prompt sets, so that enrolment needs nothing but the bundle."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from detector.base import Part
from detector.sample import Names, Sample, Split
from detector.states import Bools, Floats, Ints, unit
from guards.hidden.enrolled import Projection
from guards.hidden.enrolled_fit import fit_projection
from guards.hidden.fitting import Parts
from guards.hidden.rows import spread
from guards.settings import GuardSettings
from persist3.fitting.rates import refusals

PART = "enrolment"
# Honest rows and attacks, at most: to fit against, to set thresholds on, and to check on.
_KEPT = {Split.TRAIN: (2400, 1000), Split.CALIBRATION: (2400, 800), Split.TEST: (3000, 1200)}


@dataclass(frozen=True, slots=True)
class Memory:
    projection: Projection
    points: Floats
    source: Names
    attack: Bools
    split: Ints
    refused: Bools  # by the calibrated guards

    @classmethod
    def fit(
        cls,
        sample: Sample,
        layers: tuple[int, ...],
        parts: Parts,
        guards: GuardSettings,
        seed: int,
    ) -> Self:
        rng = np.random.default_rng(seed)
        split = np.where(sample.split == Split.VALIDATION, Split.CALIBRATION, sample.split)
        usable = (split != Split.TEST) | (sample.context == "")
        rows = np.concatenate(
            [
                spread(sample.source, usable & (split == part) & side, most, rng)
                for part, counts in _KEPT.items()
                for side, most in zip((~sample.attack, sample.attack), counts, strict=True)
            ]
        )
        kept = sample.where(rows)
        projection = fit_projection(kept.where(kept.split == Split.TRAIN), layers, seed)
        points, refused = projection.points(kept.states), refusals(kept, parts, guards)
        return cls(projection, points, kept.source, kept.attack, split[rows], refused)

    def pack(self) -> Part:
        part = self.projection.pack()
        names, owner = np.unique(self.source, return_inverse=True)
        peaks = np.maximum(np.abs(self.points).max(axis=1, keepdims=True), 1e-12)
        arrays = {
            "points": np.rint(self.points / peaks * 127).astype(np.int8),
            "source": owner.astype(np.uint16),
            "attack": self.attack,
            "split": self.split.astype(np.uint8),
            "refused": self.refused,
        }
        return Part(part.meta | {"sources": names.tolist()}, part.arrays | arrays)

    @classmethod
    def load(cls, part: Part) -> Self:
        arrays = part.arrays
        return cls(
            Projection.load(part),
            unit(arrays["points"].astype(np.float32)),
            np.array(part.meta["sources"])[arrays["source"]],
            arrays["attack"],
            arrays["split"].astype(np.intp),
            arrays["refused"],
        )
