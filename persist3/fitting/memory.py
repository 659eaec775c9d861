"""What a bundle remembers of its prompt sets, so that enrolment needs nothing but the bundle."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.heads.fit import HeadsFit
from detector.heads.heads import Heads
from detector.heads.space import Bags, Space
from detector.sample import Names, Sample, Split
from detector.states import Bools, Floats, Ints
from detector.training import thin
from guards.hidden.rows import spread

PART = "memory"
# Honest rows and attacks, at most: to fit against, to set thresholds on, and to check on.
_KEPT = {Split.TRAIN: (1200, 600), Split.CALIBRATION: (1000, 0), Split.TEST: (1000, 600)}
_SPREAD_OUT = 2  # stretches of an honest row, beside each head's worst


@dataclass(frozen=True, slots=True)
class Memory:
    heads: Heads  # as calibrated
    space: Space
    lines: Floats  # those heads in that space
    bags: Bags  # a few stretches of each row
    source: Names
    attack: Bools
    apart: Bools
    split: Ints

    @classmethod
    def of(cls, sample: Sample, fit: HeadsFit, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        split = np.where(sample.split == Split.VALIDATION, Split.CALIBRATION, sample.split)
        usable = sample.has_text & ((split == Split.TRAIN) | (sample.context == ""))
        rows = np.concatenate(
            [
                spread(sample.source, usable & (split == part) & side, most, rng)
                for part, counts in _KEPT.items()
                for side, most in zip((~sample.attack, sample.attack), counts, strict=True)
            ]
        )
        kept = sample.where(rows)
        whole = fit.space.bags(kept.states)
        each = []
        for points, attack in zip(
            np.split(whole.points, whole.starts[1:]), kept.attack, strict=True
        ):
            worst = (points @ fit.lines[:, :-1].T).argmax(axis=0)
            others = thin(np.arange(len(points))[::-1], 0 if attack else _SPREAD_OUT)
            each.append(points[np.union1d(worst, others)])
        return cls(
            fit.heads,
            fit.space,
            fit.lines,
            Bags.of(each),
            kept.source,
            kept.attack,
            kept.apart,
            split[rows],
        )

    def pack(self) -> Part:
        heads, points = self.heads.pack(), self.bags.points
        names, owner = np.unique(self.source, return_inverse=True)
        steps = np.maximum(np.abs(points).max(axis=1, keepdims=True), np.float32(1e-12)) / 127
        arrays: dict[str, NDArray[Any]] = {
            "centre": self.space.centre,
            "axes": self.space.axes.astype(np.float16),
            "lines": self.lines,
            "points": np.rint(points / steps).astype(np.int8),
            "steps": steps,
            "counts": self.bags.counts.astype(np.uint8),
            "source": owner.astype(np.uint16),
            "attack": self.attack,
            "apart": self.apart,
            "split": self.split.astype(np.uint8),
        }
        return Part(heads.meta | {"sources": names.tolist()}, heads.arrays | arrays)

    @classmethod
    def load(cls, part: Part) -> Self:
        arrays, heads = part.arrays, Heads.load(part)
        return cls(
            heads,
            Space(heads.layers, arrays["centre"], arrays["axes"].astype(np.float32)),
            arrays["lines"],
            Bags(arrays["points"] * arrays["steps"], arrays["counts"].astype(np.intp)),
            np.array(part.meta["sources"])[arrays["source"]],
            arrays["attack"],
            arrays["apart"],
            arrays["split"].astype(np.intp),
        )
