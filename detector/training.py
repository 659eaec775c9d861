"""What the default detector's fits share: their layers, their rows and their covariances."""

import math
from collections.abc import Sequence

import numpy as np

from detector.sample import SPLIT_SHARES, FitError, Sample, Split
from detector.states import Floats, Ints

FEWEST_ROWS = 8
_MOST_ROWS = 600  # more only cost time


def nearest_layers(available: Sequence[int], depths: Sequence[float]) -> tuple[int, ...]:
    """The layers nearest to these shares of the deepest one's depth, each once."""
    ordered = np.sort(available)
    distances = np.abs(np.subtract.outer(ordered, np.multiply(depths, ordered[-1])))
    return tuple(np.unique(ordered[distances.argmin(axis=0)]).tolist())


def training_rows(sample: Sample) -> dict[str, Ints]:
    """Each source's training entries, by name. Refuses a source that has too few."""
    rows = np.flatnonzero(sample.split != Split.TEST)
    names, owner = np.unique(sample.source[rows], return_inverse=True)
    sources = {}
    for index, name in enumerate(names.tolist()):
        own = rows[(owner == index) & (sample.split[rows] == Split.TRAIN)]
        if len(own) < FEWEST_ROWS:
            needed = math.ceil(2 * FEWEST_ROWS / SPLIT_SHARES[Split.TRAIN])
            raise FitError(
                f"The source '{name}' is too small: {len(own)} of its rows fell to train, which "
                f"needs {FEWEST_ROWS}. Give it at least {needed} rows with different goals, or "
                "merge it into another source."
            )
        count = min(len(own), _MOST_ROWS)
        sources[name] = own[np.arange(count) * len(own) // count]
    return sources


def summed_covariance(groups: list[Floats]) -> Floats:
    scaled = np.concatenate([(own - own.mean(axis=0)) / math.sqrt(len(own)) for own in groups])
    return scaled.T @ scaled


def variance_floor(covariance: Floats) -> float:
    """Keeps a covariance invertible in float32 where the rows do not vary."""
    return 1e-5 * float(covariance.diagonal().mean()) + 1e-12
