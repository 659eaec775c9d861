"""Choosing rows evenly from sources of unequal size."""

import numpy as np

from detector.sample import Names
from detector.states import Bools, Ints


def spread(sources: Names, usable: Bools, most: int, rng: np.random.Generator) -> Ints:
    """At most this many usable rows, taken at random from each source in turn."""
    rows = rng.permutation(np.flatnonzero(usable))
    rows = rows[np.argsort(sources[rows], kind="stable")]
    turns = np.arange(len(rows)) - np.searchsorted(sources[rows], sources[rows])
    return rows[np.argsort(turns, kind="stable")[:most]]
