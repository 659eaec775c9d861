"""The space in which heads are fitted, and prompts as sets of points in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from detector.heads.features import features_of
from detector.heads.stretches import STRETCH_TOKENS, stretches
from detector.sample import FitError
from detector.states import Bools, Floats, Ints, States
from detector.training import thin

DIMENSIONS = 512  # bounds a fit's memory whatever the model's width, and more detect no better
STRIDE = STRETCH_TOKENS // 2
_SHRINKAGE = 0.3  # of the mean variance
_VALUES = 2**25  # that the axes are estimated from
_ROWS, _STRETCHES_OF_A_ROW = 6000, 8


@dataclass(frozen=True, slots=True)
class Bags:
    """The stretches of some prompts. Only a prompt has a label, and its worst stretch counts."""

    points: Floats
    counts: Ints  # at least one for each prompt

    @classmethod
    def of(cls, each: Iterable[Floats]) -> Self:
        own = list(each)
        return cls(np.concatenate(own), np.array([len(points) for points in own], np.intp))

    @classmethod
    def joined(cls, parts: Sequence[Bags]) -> Self:
        points, counts = zip(*((part.points, part.counts) for part in parts), strict=True)
        return cls(np.concatenate(points), np.concatenate(counts))

    @property
    def starts(self) -> Ints:
        return np.asarray(np.cumsum(self.counts) - self.counts)

    def where(self, keep: Bools) -> Bags:
        return Bags(self.points[np.repeat(keep, self.counts)], self.counts[keep])

    def highest(self, weights: Floats) -> Floats:
        return np.asarray(np.maximum.reduceat(self.points @ weights, self.starts))

    def worst(self, weights: Floats) -> Ints:
        """Where each prompt's highest point is."""
        scores, starts = self.points @ weights, self.starts
        highest = np.repeat(np.maximum.reduceat(scores, starts), self.counts)
        return np.asarray(np.maximum.reduceat((scores == highest) * np.arange(len(scores)), starts))


@dataclass(frozen=True, slots=True)
class Space:
    """The main axes of the states, scaled so that honest stretches spread alike along each."""

    layers: tuple[int, ...]
    centre: Floats
    axes: Floats  # [width, dimensions]

    @classmethod
    def fit(cls, states: States, attack: Bools, layers: tuple[int, ...]) -> Self:
        # Imported here: it takes a second, and a serving proxy only loads the result.
        from sklearn.utils.extmath import randomized_svd

        rows = thin(np.arange(len(states)), min(_ROWS, _VALUES // states.width))
        most = min(_STRETCHES_OF_A_ROW, max(1, _VALUES // (len(rows) * states.width)))
        each = (_stretches_of(states, row, layers) for row in rows)
        bags = Bags.of(own[thin(np.arange(len(own)), most)] for own in each)
        honest = np.repeat(~attack[rows], bags.counts)
        centre = bags.points[honest].mean(axis=0)
        values = bags.points - centre
        variance = float(np.square(values[honest]).mean())
        if variance < 1e-12:
            raise FitError("The honest prompts' states hardly differ. Give varied ones.")
        count = min(DIMENSIONS, *values.shape)
        axes = randomized_svd(values, count, n_iter=2, random_state=0)[2].T
        points = values[honest] @ axes
        variances, directions = np.linalg.eigh(points.T @ points / len(points))
        axes = axes @ (directions / np.sqrt(np.abs(variances) + _SHRINKAGE * variance))
        # As a bundle stores them, so that enrolment works in the very same space.
        return cls(layers, centre, axes.astype(np.float16).astype(np.float32))

    def bags(self, states: States) -> Bags:
        each = (_stretches_of(states, row, self.layers) for row in range(len(states)))
        bags: list[Bags] = []
        waiting: list[Floats] = []
        for row, own in enumerate(each, 1):
            waiting.append(own)
            if row % 256 == 0 or row == len(states):  # one product for many prompts is far faster
                wide, waiting = Bags.of(waiting), []
                bags.append(Bags((wide.points - self.centre) @ self.axes, wide.counts))
        return Bags.joined(bags)

    def widened(self, line: Floats) -> tuple[Floats, float]:
        """Weights and an offset for states, from those for points. A line ends with its offset."""
        weights = self.axes @ line[:-1]
        return weights, float(line[-1] - self.centre @ weights)


def _stretches_of(states: States, row: int, layers: tuple[int, ...]) -> Floats:
    tokens = features_of(states, row, layers)
    return stretches(tokens.values, tokens.texts, STRIDE).means
