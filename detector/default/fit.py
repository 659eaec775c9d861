"""Fits the default detector. Its threshold comes from traffic that the heads never saw."""

import numpy as np

from detector.base import Observations, Part
from detector.default.detector import held_totals, observe
from detector.default.harm import HarmOfHeads
from detector.default.novelty import fit_novelty
from detector.default.streams import dealt
from detector.heads.fit import HeadsFit
from detector.sample import Sample, Split
from detector.states import Floats

STREAM_LENGTH = 100
_STREAMS = 4000


def fit_default(sample: Sample, heads: HeadsFit, seed: int) -> Part:
    sample = sample.where(sample.split != Split.TEST)
    novelty, names = fit_novelty(sample)
    attack = np.isin(names, sample.source[sample.attack])
    unseen = heads.unseen
    seen = observe(HarmOfHeads(heads.heads), np.empty((len(unseen), 0), np.float32), unseen.states)
    space = novelty.pack()
    meta = {"kind": "harm", "layers": list(novelty.layers), "sources": names}
    arrays = {"attack": attack, "peaks": _peaks(unseen, seen, seed)}
    return Part(space.meta | meta, space.arrays | arrays)


def _peaks(unseen: Sample, seen: Observations, seed: int) -> Floats:
    """The highest total of many honest streams, each of one application or kind of traffic.

    Look-alikes are left out: nobody sends a hundred in a row, and `strict` would serve most.
    """
    rng = np.random.default_rng(seed)
    ordinary = unseen.apart if unseen.apart.all() else ~unseen.apart
    groups = np.unique(unseen.group[ordinary])
    peaks = []
    for group in groups:
        rows = np.flatnonzero(ordinary & (unseen.group == group))
        own = dealt(seen[rows], unseen.row[rows], _STREAMS // len(groups) + 1, STREAM_LENGTH, rng)
        peaks.append(held_totals(*own).max(axis=1))
    return np.sort(np.concatenate(peaks))
