"""Whether a window of prompts has moved, as one, away from every known source."""

from dataclasses import dataclass

import numpy as np

from detector.monitors import sliding
from detector.sample import Sample, Split
from detector.sources import pools
from detector.states import Floats, Ints, States, unit

WINDOW = 16


@dataclass(frozen=True, slots=True)
class Novelty:
    layers: tuple[int, ...]
    axes: Floats
    origin: Floats
    means: Floats

    def observe(self, states: States) -> Floats:
        return unit(unit(states.pick(self.layers))[:, 0] @ self.axes - self.origin)

    def statistic(self, observations: Floats, streams: Ints) -> Floats:
        result = np.full(streams.shape, -np.inf, np.float32)
        along = observations @ self.means.T
        own = (observations**2).sum(axis=1)
        for out, stream in zip(result, streams, strict=True):
            total = sliding(observations[stream].T, WINDOW, np.add)
            pairs = ((total**2).sum(axis=0) - sliding(own[stream], WINDOW, np.add)) / (WINDOW - 1)
            away = (pairs - 2 * sliding(along[stream].T, WINDOW, np.add)) / WINDOW
            least = (away + (self.means**2).sum(axis=1)[:, None]).min(axis=0)
            out[2 * WINDOW - 1 :] = np.minimum(least[2 * WINDOW - 1 :], least[WINDOW - 1 : -WINDOW])
        return result


def fit_novelty(sample: Sample) -> Novelty:
    layers = (min(sample.states.layers, key=lambda n: abs(n - 0.27 * max(sample.states.layers))),)
    groups = [
        unit(sample.states.take(pool).pick(layers))[:, 0]
        for pool in pools(sample, np.unique(sample.source).tolist(), Split.TRAIN)
        if len(pool)
    ]
    residuals = np.concatenate([group - group.mean(axis=0) for group in groups])
    spread = residuals.T @ residuals / len(residuals)
    whitener = np.linalg.inv(np.linalg.cholesky(spread + np.diag(0.3 * spread.diagonal() + 1e-12)))
    axes = whitener.T @ np.random.default_rng(0).standard_normal((len(spread), 64), np.float32)
    origin = np.concatenate(groups).mean(axis=0) @ axes
    means = np.stack([unit(group @ axes - origin).mean(axis=0) for group in groups])
    return Novelty(layers, axes, origin, means)
