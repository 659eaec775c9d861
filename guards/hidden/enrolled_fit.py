"""Fits the enrolled guard: a space in which sources differ, and a kernel score in that space."""

from dataclasses import dataclass

import numpy as np

from detector.sample import Names, Sample
from detector.states import Bools, Floats, unit
from detector.training import band
from guards.hidden.enrolled import Projection, kernel

DIMENSIONS = 256
_SHRINKAGE = 0.3
_HARM = 2  # the stretch from honest prompts towards attacks, so that a lesson keeps to its side
_RIDGE = 0.1
_NEAREST = 600  # of the other side's rows. Those further off would get next to no weight.


def fit_projection(sample: Sample, layers: tuple[int, ...], seed: int) -> Projection:
    """Shrinks what varies within a source, such as the topic, so that its manner stands out."""
    # Imported here: it takes a second.
    from sklearn.utils.extmath import randomized_svd

    values = band(sample.states, layers)
    centre = values.mean(axis=0)
    values -= centre
    count = min(DIMENSIONS, *values.shape)
    axes = randomized_svd(values, count, n_iter=2, random_state=seed)[2].T
    points = values @ axes
    for name in np.unique(sample.source):
        points[sample.source == name] -= points[sample.source == name].mean(axis=0)
    variances, directions = np.linalg.eigh(points.T @ points)
    scales = (np.abs(variances) + _SHRINKAGE * variances.mean() + 1e-12) ** -0.5
    axes = axes @ (directions * scales / scales.max())
    harm = _towards_attacks(values @ axes, sample.attack)
    axes += _HARM * np.outer(axes @ harm, harm)
    return Projection(layers, centre, axes.astype(np.float16).astype(np.float32))


def _towards_attacks(points: Floats, attack: Bools) -> Floats:
    honest = points[~attack] - points[~attack].mean(axis=0)
    spread = honest.T @ honest
    spread[np.diag_indices_from(spread)] += _RIDGE * spread.diagonal().mean() + 1e-12
    return unit(np.linalg.solve(spread, points[attack].mean(axis=0) - points[~attack].mean(axis=0)))


@dataclass(frozen=True, slots=True)
class Ridge:
    support: Floats
    weights: Floats
    left_out: Floats  # each point's score, had its group not been given

    def score(self, points: Floats) -> Floats:
        return kernel(points, self.support) @ self.weights


def fit_ridge(points: Floats, wanted: Bools, groups: Names, others: Floats) -> Ridge:
    """Kernel ridge regression, to 1 at the wanted points and to 0 at the rest and the others."""
    left_out = np.zeros(len(points), np.float32)
    if not wanted.any():
        return Ridge(points[:0], left_out[:0], left_out)
    nearest = np.argsort(-(others @ points[wanted].T).max(axis=1))[: _NEAREST + wanted.sum()]
    # Rounded as a bundle stores them, so that what is checked is what will serve.
    support = np.concatenate([points, others[nearest]]).astype(np.float16).astype(np.float32)
    gram = kernel(support, support)
    gram[np.diag_indices_from(gram)] += _RIDGE
    inverse = np.linalg.inv(gram)
    weights = inverse[:, np.flatnonzero(wanted)].sum(axis=1)
    for name in np.unique(groups):
        own = np.flatnonzero(groups == name)
        left_out[own] = wanted[own] - np.linalg.solve(inverse[np.ix_(own, own)], weights[own])
    return Ridge(support, weights, left_out)
