"""The paper's source models: one shared PCA, and a Gaussian and calibration scores per source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.conformal import Calibration
from detector.sample import FitError, Sample, Split
from detector.states import Bools, Floats, Ints, States
from detector.training import thin

DIMENSIONS = 32
# Evidence cannot exceed ln(n + 1), and the paper's threshold is 2.556: hence 13 to calibrate.
_LEAST = {Split.TRAIN: 8, Split.CALIBRATION: 13, Split.VALIDATION: 3}
ENOUGH_ROWS = 100  # with this many goals, one source in a thousand falls short of `_LEAST`

_MOST_ROWS = 400  # of each source, to train on
_LAYERS_TRIED = 6
_TRIAL_ROWS = 60  # of each source, to train on while comparing layers
_AMPLE_EVIDENCE = 3.5  # a source this far from the others is detected at any layer


@dataclass(frozen=True, slots=True)
class SourceModels:
    layer: int
    names: tuple[str, ...]
    attack: Bools
    centre: Floats  # [width]
    axes: Floats  # [width, dimensions]
    means: Floats  # [sources, dimensions]
    whiteners: Floats  # [sources, dimensions, dimensions]
    log_volumes: Floats  # [sources], the log-determinants of the covariances
    calibration: Calibration

    def project(self, states: States) -> Floats:
        return np.asarray((states.pick([self.layer])[:, 0] - self.centre) @ self.axes)

    def distances(self, points: Floats) -> Floats:
        """Mahalanobis distances, [prompts, sources]."""
        return _distances(points, self.means, self.whiteners)

    def p_values(self, states: States) -> Floats:
        return self.calibration.p_values(self.distances(self.project(states)))

    def likeliest(self, distances: Floats) -> Ints:
        """By density, since the largest p-value favours broad sources and small ones."""
        return np.asarray(np.argmin(distances**2 + self.log_volumes, axis=1))

    def pack(self) -> Part:
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        arrays |= {"scores": self.calibration.scores, "counts": self.calibration.counts}
        return Part({"layers": [self.layer], "sources": list(self.names)}, arrays)

    @classmethod
    def unpack(cls, part: Part) -> SourceModels:
        return cls(
            layer=part.meta["layers"][0],
            names=tuple(part.meta["sources"]),
            calibration=Calibration(part.arrays["scores"], part.arrays["counts"]),
            **{name: part.arrays[name] for name in _ARRAYS},
        )


_ARRAYS = ("attack", "centre", "axes", "means", "whiteners", "log_volumes")


def pools(sample: Sample, names: Sequence[str], split: Split) -> list[Ints]:
    """Each source's entries in one split. Derived entries are no draws of it, and are left out."""
    rows = np.flatnonzero((sample.split == split) & (sample.context == ""))
    sources = sample.source[rows]
    return [rows[sources == name] for name in names]


def source_names(sample: Sample) -> tuple[str, ...]:
    """The sources to model. One so small that it would make every alarm impossible is left out.

    Refuses a sample in which that leaves no source of some kind.
    """
    given = sample.context == ""
    if not given.any():
        raise FitError("There are no rows to fit the detector on.")
    modelled = []
    for side in (given & sample.attack, given & ~sample.attack):
        faults = {
            name: _too_small(sample, name) for name in np.unique(sample.source[side]).tolist()
        }
        if faults and all(faults.values()):
            raise FitError(next(iter(faults.values())))
        modelled += [name for name, fault in faults.items() if not fault]
    return tuple(sorted(modelled))


def _too_small(sample: Sample, name: str) -> str:
    splits = sample.split[(sample.context == "") & (sample.source == name)]
    for split, least in _LEAST.items():
        if (count := int((splits == split).sum())) < least:
            return (
                f"The source '{name}' is too small: {count} of its {len(splits)} rows fell to "
                f"{split.name.lower()}, which needs {least}. Give it at least {ENOUGH_ROWS} rows "
                "with different goals, or merge it into another source."
            )
    return ""


def fit_sources(
    sample: Sample, layer: int, dimensions: int = DIMENSIONS, most: int = _MOST_ROWS
) -> SourceModels:
    """Train on at most `most` rows of each source."""
    # Imported here: a serving proxy only loads models, and scikit-learn takes a second to import.
    from sklearn.utils.extmath import randomized_svd

    names = source_names(sample)
    train = [thin(pool, most) for pool in pools(sample, names, Split.TRAIN)]

    def vectors(rows: Ints) -> Floats:
        return sample.states.take(rows).pick([layer])[:, 0]

    everything = vectors(np.concatenate(train))
    centre = everything.mean(axis=0)
    everything -= centre
    axes = randomized_svd(everything, min(dimensions, *everything.shape), random_state=0)[2].T
    by_source = np.split(everything @ axes, np.cumsum([len(pool) for pool in train])[:-1])

    means = np.stack([points.mean(axis=0) for points in by_source])
    variances, directions = np.linalg.eigh(np.stack([_ledoit_wolf(points) for points in by_source]))
    # The pseudo-inverse: a direction in which a source does not vary adds no distance.
    varies = variances > 1e-10 * variances[:, -1:]
    variances = np.where(varies, variances, 1)
    whiteners = (directions * (varies / np.sqrt(variances))[:, None]).astype(np.float32)

    scores = [
        _distances((vectors(pool) - centre) @ axes, means[k, None], whiteners[k, None])[:, 0]
        for k, pool in enumerate(pools(sample, names, Split.CALIBRATION))
    ]
    return SourceModels(
        layer=layer,
        names=names,
        attack=sample.attack[[pool[0] for pool in train]],
        centre=centre,
        axes=np.ascontiguousarray(axes),
        means=means,
        whiteners=whiteners,
        log_volumes=np.log(variances).sum(axis=1).astype(np.float32),
        calibration=Calibration.of(scores),
    )


def spread_layers(layers: Sequence[int], count: int) -> list[int]:
    """Up to `count` of these layers, evenly spaced and ending with the last."""
    ordered = sorted(layers)
    places = np.ceil(np.arange(1, count + 1) * len(ordered) / count).astype(int) - 1
    return [ordered[place] for place in np.unique(places)]


def choose_layer(sample: Sample) -> int:
    """The layer at which each known source lies furthest from all of the others."""
    names = source_names(sample)
    candidates = spread_layers(sample.states.layers, _LAYERS_TRIED)
    if len(names) < 2 or len(candidates) < 2:
        return candidates[len(candidates) // 2]
    rows, owner = stack(pools(sample, names, Split.VALIDATION))
    states = sample.states.take(rows)

    def separation(layer: int) -> float:
        evidence = -np.log(fit_sources(sample, layer, most=_TRIAL_ROWS).p_values(states))
        means = np.stack([evidence[owner == k].mean(axis=0) for k in range(len(names))])
        np.fill_diagonal(means, np.inf)
        return float(np.minimum(means.min(axis=1), _AMPLE_EVIDENCE).mean())

    return max(candidates, key=separation)


def stack(groups: Sequence[Ints]) -> tuple[Ints, Ints]:
    """All the rows of these pools, and the pool that each came from."""
    sizes = [len(group) for group in groups]
    return np.concatenate(groups), np.repeat(np.arange(len(groups)), sizes)


def _ledoit_wolf(points: Floats) -> NDArray[np.float64]:
    """As scikit-learn's, whose checks of its input take twenty times as long as the sums."""
    centred = points - points.mean(axis=0, dtype=np.float64)
    count, size = centred.shape
    covariance = centred.T @ centred / count
    target = np.eye(size) * np.trace(covariance) / size
    noise = (np.mean(np.sum(centred**2, axis=1) ** 2) - np.sum(covariance**2)) / count
    distance = np.sum((covariance - target) ** 2)
    shrinkage = min(noise / distance, 1) if distance else 0
    return np.asarray((1 - shrinkage) * covariance + shrinkage * target)


def _distances(points: Floats, means: Floats, whiteners: Floats) -> Floats:
    whitened = (points - means[:, None]) @ whiteners
    return np.asarray(np.sqrt(np.einsum("knd,knd->nk", whitened, whitened)))
