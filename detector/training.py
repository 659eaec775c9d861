"""What the default detector's fits share: their features, their rows and their covariances."""

import math
from collections.abc import Sequence

import numpy as np

from detector.sample import TWIN, Sample, Split
from detector.states import Floats, Ints, States, blend

FEWEST_ROWS = 8
_MOST_ROWS = 200  # more only cost time
_BATCH = 1024


def layers_at(available: Sequence[int], eighths: Sequence[int]) -> tuple[int, ...]:
    """The first layer at or past each of these eighths of the depth, each once.

    Every check picks from the same eight, since each layer is sent and read with every request.
    """
    deepest = max(available)
    return tuple(sorted({min(n for n in available if 8 * n >= e * deepest) for e in eighths}))


def band(states: States, layers: Sequence[int]) -> Floats:
    """The mean of these layers' states, each scaled to length one: [prompts, width]."""
    if len(states) > _BATCH:
        starts = range(0, len(states), _BATCH)
        return np.concatenate([band(states.take(slice(n, n + _BATCH)), layers) for n in starts])
    return blend(states.pick(layers))


def training_rows(sample: Sample) -> dict[str, Ints]:
    """Each source's training entries, by name. One with too few to have a spread is left out."""
    rows = np.flatnonzero((sample.split == Split.TRAIN) & (sample.context != TWIN))
    names, owner = np.unique(sample.source[rows], return_inverse=True)
    sources = {name: rows[owner == index] for index, name in enumerate(names.tolist())}
    return {name: thin(own, _MOST_ROWS) for name, own in sources.items() if len(own) >= FEWEST_ROWS}


def kinds_to_leave_out(sample: Sample) -> list[str]:
    """The honest kinds that can play a new application: none, unless there are several.

    Derived entries, such as tool loops, make no kind. A fit with only those for honest traffic
    would take every real prompt for an attack, and set a threshold that no attack reaches.
    """
    given = ~sample.attack & (sample.context == "") & (sample.split != Split.TEST)
    kinds: list[str] = np.unique(sample.source[given]).tolist()
    return kinds if len(kinds) > 1 else []


def thin(rows: Ints, most: int) -> Ints:
    """At most this many, evenly spaced."""
    count = min(len(rows), most)
    return rows[np.arange(count) * len(rows) // max(count, 1)]


def summed_covariance(groups: list[Floats]) -> Floats:
    scaled = np.concatenate([(own - own.mean(axis=0)) / math.sqrt(len(own)) for own in groups])
    total: Floats = scaled.T @ scaled
    return total


def variance_floor(covariance: Floats) -> float:
    """Keeps a covariance invertible in float32 where the rows do not vary."""
    return 1e-5 * float(covariance.diagonal().mean()) + 1e-12
