"""How harmful one prompt looks: a linear probe on the later layers' states."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve

from detector.base import Part
from detector.sample import FitError, Sample, Split
from detector.states import Floats, States, unit

FEWEST_TRAINING_ROWS = 8
RIDGE = 0.1


@dataclass(frozen=True, slots=True)
class HarmProbe:
    layers: tuple[int, ...]
    weights: Floats
    offset: float

    def score(self, states: States) -> Floats:
        """About 0 for honest prompts and 1 for attacks."""
        return _features(states, self.layers) @ self.weights - np.float32(self.offset)

    def pack(self) -> Part:
        return Part({"layers": list(self.layers), "offset": self.offset}, {"weights": self.weights})

    @classmethod
    def load(cls, part: Part) -> "HarmProbe":
        return cls(tuple(part.meta["layers"]), part.arrays["weights"], part.meta["offset"])


@dataclass(frozen=True, slots=True)
class HarmFit:
    probe: HarmProbe
    # Each entry's score under a probe that never saw its source. NaN for attacks and for TEST.
    # With one honest source there is none to leave out, and its training entries are NaN too.
    unseen: Floats


def fit_harm(sample: Sample) -> HarmFit:
    depth = max(sample.states.layers)
    layers = tuple(layer for layer in sample.states.layers if 3 * layer >= 2 * depth)[-11:]
    features = _features(sample.states, layers)
    training = sample.split == Split.TRAIN
    honest, attacks = (np.unique(sample.source[sample.attack == side]) for side in (False, True))
    if not len(honest) or not len(attacks):
        raise FitError("Calibration needs at least one benign source and one attack source.")
    means, spreads = {}, {}
    for name in (*honest, *attacks):
        own = features[training & (sample.source == name)]
        if len(own) < FEWEST_TRAINING_ROWS:
            raise FitError(
                f"The source {name} has {len(own)} training rows and needs {FEWEST_TRAINING_ROWS}."
            )
        means[name], spreads[name] = own.mean(0), np.cov(own.T, dtype=np.float32)
    attack_mean = np.mean([means[name] for name in attacks], axis=0)
    attack_spread = np.mean([spreads[name] for name in attacks], axis=0)

    def fit(kinds: list[str]) -> HarmProbe:
        centres = np.array([means[name] for name in kinds])
        spread = np.mean([spreads[name] for name in kinds], axis=0) + np.cov(centres.T, bias=True)
        spread += attack_spread + np.diag(RIDGE * spread.diagonal() + 1e-9)
        shift = attack_mean - centres.mean(0)
        weights = solve(spread, shift, assume_a="pos")
        weights /= weights @ shift
        return HarmProbe(layers, weights.astype(np.float32), float(centres.mean(0) @ weights))

    unseen = np.full(len(sample), np.nan, np.float32)
    for name in honest:
        others = [other for other in honest if other != name]
        rows = (sample.source == name) & (sample.split != Split.TEST) & (bool(others) | ~training)
        probe = fit(others or [name])
        unseen[rows] = features[rows] @ probe.weights - probe.offset
    return HarmFit(fit(list(honest)), unseen)


def _features(states: States, layers: tuple[int, ...]) -> Floats:
    mean: Floats = unit(states.pick(layers)).mean(axis=1)
    return mean
