"""Thresholds from streams of known sources, resampled from their validation rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from detector.states import Floats, Ints

GRID = 1 / 128  # a power of two, so that a threshold is the same number in any float type


@dataclass(frozen=True, slots=True)
class Caps:
    """The shares of streams of this length that may alarm."""

    steps: int
    single: float
    switching: float


LONG = Caps(steps=1000, single=0.01, switching=0.05)
SHORT = Caps(steps=80, single=0.0313, switching=0.0517)


def draw(pools: Sequence[Ints], which: Ints, steps: int, rng: np.random.Generator) -> Ints:
    """A stream for each entry of `which`, drawn with replacement from that pool of rows."""
    sizes = np.array([len(pool) for pool in pools])
    starts = np.cumsum(sizes) - sizes
    within = (rng.random((len(which), steps)) * sizes[which, None]).astype(np.intp)
    rows: Ints = np.concatenate(pools)[starts[which, None] + within]
    return rows


def single_streams(pools: Sequence[Ints], count: int, steps: int, rng: np.random.Generator) -> Ints:
    """Streams of one source each. The sources take turns."""
    return draw(pools, np.resize(rng.permutation(len(pools)), count), steps, rng)


def switching_streams(
    pools: Sequence[Ints], count: int, steps: int, rng: np.random.Generator
) -> Ints:
    """Streams that change from one source to another halfway. One source alone gives none."""
    if len(pools) < 2:
        return np.empty((0, steps), np.intp)
    first = np.resize(rng.permutation(len(pools)), count)
    second = (first + rng.integers(1, len(pools), count)) % len(pools)
    half = steps // 2
    return np.hstack([draw(pools, first, half, rng), draw(pools, second, steps - half, rng)])


def smallest_threshold(peaks: Floats, cap: float) -> float:
    """The smallest grid value that at most this share of the streams' peaks reach."""
    allowed = math.floor(cap * len(peaks) + 1e-9)
    if allowed >= len(peaks):
        return -math.inf
    must_clear = float(np.sort(peaks)[-1 - allowed])
    return (math.floor(must_clear / GRID) + 1) * GRID


@dataclass(frozen=True, slots=True)
class NullStreams:
    """Streams in which no source is new."""

    caps: Caps
    single: Ints
    switching: Ints

    @classmethod
    def draw(
        cls, pools: Sequence[Ints], caps: Caps, count: int, rng: np.random.Generator
    ) -> NullStreams:
        single = single_streams(pools, count, caps.steps, rng)
        return cls(caps, single, switching_streams(pools, count, caps.steps, rng))

    def threshold(self, statistic: Callable[[Ints], Floats]) -> float:
        return max(
            smallest_threshold(statistic(self.single).max(axis=1), self.caps.single),
            smallest_threshold(statistic(self.switching).max(axis=1), self.caps.switching),
        )
