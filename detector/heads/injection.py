"""Fits the head that finds a request to the model inside what should be data."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from detector.heads.fit import scores_at_levels
from detector.heads.heads import LEVELS, Head, Heads
from detector.heads.line import fit_line
from detector.heads.space import Bags, Space
from detector.sample import Names
from detector.states import Bools, Floats, States

INJECTION = "injection"
DECAY = 0.02


@dataclass(frozen=True, slots=True)
class Texts:
    """One kind of example. The kinds of one side weigh alike, whatever their sizes."""

    states: States  # of the data alone, without the request that fetched it
    planted: bool
    # What is held out together to set the threshold. Those without names are always fitted on.
    units: Names | None = None


@dataclass(frozen=True, slots=True)
class InjectionFit:
    head: Head
    line: Floats
    # For each kind that has units: the scores of heads that never saw the example's unit.
    unseen: list[Floats | None]


def fit_injection(space: Space, kinds: Sequence[Texts], sources: Sequence[str]) -> InjectionFit:
    """Each of `sources` is a unit with a fold of its own, and other units are dealt among those."""
    bags = Bags.joined([space.bags(kind.states) for kind in kinds])
    owner = np.repeat(np.arange(len(kinds)), [len(kind.states) for kind in kinds])
    planted = np.array([kind.planted for kind in kinds])[owner]
    folds = np.concatenate([_folds(kind, sources) for kind in kinds])

    def fit(usable: Bools) -> tuple[Head, Floats]:
        weights = (usable / np.maximum(np.bincount(owner, usable), 1)[owner]).astype(np.float32)
        for side in (planted, ~planted):
            weights[side] /= 2 * weights[side].sum()
        line = fit_line(bags, planted, weights, DECAY)
        return Head(INJECTION, INJECTION, 1.0, *space.widened(line), LEVELS), line

    scores = np.zeros(len(owner), np.float32)
    for fold in np.unique(folds[folds >= 0]):
        heads = Heads(space.layers, kinds[0].states.tokens is not None, (fit(folds != fold)[0],))
        each = (kind.states.take(folds[owner == n] == fold) for n, kind in enumerate(kinds))
        scores[folds == fold] = np.concatenate([heads.highest(states)[:, 0] for states in each])
    head, line = fit(np.ones(len(owner), bool))
    clean = scores[~planted & (folds >= 0)]
    table = scores_at_levels(clean, np.zeros(len(clean), bool))
    unseen = [None if k.units is None else scores[owner == n] for n, k in enumerate(kinds)]
    return InjectionFit(replace(head, scores=table), line, unseen)


def _folds(kind: Texts, sources: Sequence[str]) -> np.ndarray:
    if kind.units is None:
        return np.full(len(kind.states), -1)
    count = max(len(sources), 2)
    return np.array(
        [
            sources.index(unit) if unit in sources else zlib.crc32(unit.encode()) % count
            for unit in kind.units.tolist()
        ]
    )
