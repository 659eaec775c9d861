"""Fits the default detector. Its threshold comes from traffic that the heads never saw."""

import math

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
_STREAMS = 8000
_LOOKALIKE_STREAMS = 0.03  # few callers send nothing else, however many such sets a corpus has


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
    """The highest total of many honest streams, each of one application or kind of traffic."""
    rng, peaks = np.random.default_rng(seed), []
    for side, share in ((unseen.apart, _LOOKALIKE_STREAMS), (~unseen.apart, 1)):
        groups = np.unique(unseen.group[side])
        for group in groups:
            rows = np.flatnonzero(side & (unseen.group == group))
            count = math.ceil(share * _STREAMS / len(groups))
            own = dealt(seen[rows], unseen.row[rows], count, STREAM_LENGTH, rng)
            peaks.append(held_totals(*own).max(axis=1))
    return np.sort(np.concatenate(peaks))
