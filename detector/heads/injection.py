"""Fits the head that finds a request to the model inside what should be data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from detector.heads.fit import scores_at_levels
from detector.heads.heads import LEVELS, Head, Heads
from detector.heads.line import fit_line
from detector.heads.space import Bags, Space
from detector.states import Bools, Floats, Ints, States

INJECTION = "injection"
DECAY = 0.06


class Texts(NamedTuple):
    """One kind of example. Its states are of the data alone, without what the user asked."""

    states: States
    planted: bool
    weight: float = 1  # against the other kinds on its side, whatever their sizes


@dataclass(frozen=True, slots=True)
class InjectionFit:
    head: Head
    line: Floats
    unseen: Floats  # each given example's score from a head that never saw its fold


def fit_injection(
    space: Space, given: States, planted: Bools, folds: Ints, others: Sequence[Texts]
) -> InjectionFit:
    """The given examples are held out by fold to set the threshold. The others only teach."""
    others = [kind for kind in others if len(kind.states)]
    bags = Bags.joined([space.bags(given), *(space.bags(kind.states) for kind in others)])
    sizes = [len(kind.states) for kind in others]
    positive = np.append(planted, np.repeat([kind.planted for kind in others], sizes))
    steady = np.repeat([kind.weight / len(kind.states) for kind in others], sizes)

    def fit(usable: Bools) -> tuple[Head, Floats]:
        counts = np.where(planted, (usable & planted).sum(), (usable & ~planted).sum())
        weights = np.append(usable / np.maximum(counts, 1), steady).astype(np.float32)
        for side in (positive, ~positive):
            weights[side] /= 2 * weights[side].sum()
        line = fit_line(bags, positive, weights, DECAY)
        return Head(INJECTION, INJECTION, 1.0, *space.widened(line), LEVELS), line

    unseen = np.zeros(len(given), np.float32)
    for fold in np.unique(folds):
        heads = Heads(space.layers, given.tokens is not None, (fit(folds != fold)[0],))
        unseen[folds == fold] = heads.highest(given.take(folds == fold))[:, 0]
    head, line = fit(np.ones(len(given), bool))
    table = scores_at_levels(unseen[~planted], apart=np.zeros((~planted).sum(), bool))
    return InjectionFit(replace(head, scores=table), line, unseen)
