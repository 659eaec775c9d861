"""MTK's isolation forest, as complete binary trees in flat arrays.

Unlike scikit-learn's, a cut lies midway between two neighbouring values of the whole sample,
not of the node's own rows. So cuts can be drawn before any row is routed.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints

TREES = 256
DEPTH = 9
LEAVES = 2**DEPTH

Ranks = NDArray[np.uint16]


@dataclass(frozen=True, slots=True)
class Forest:
    """A tree's root is its node 1, and node n has the children 2n and 2n + 1."""

    features: NDArray[np.uint8]  # [trees, nodes]
    cuts: Ranks  # [trees, nodes]: larger values go right
    lengths: NDArray[np.float16]  # [trees, leaves]: path lengths, where 1 is typical

    @classmethod
    def fit(cls, rows: Ranks, rng: np.random.Generator) -> Forest:
        features = rng.integers(rows.shape[1], size=(TREES, LEAVES), dtype=np.uint8)
        cuts = np.empty(features.shape, np.uint16)
        for feature, column in enumerate(rows.T):
            values = np.unique(column)
            middles = values[:-1] + np.diff(values) // 2 if len(values) > 1 else values
            chosen = features == feature
            cuts[chosen] = rng.choice(middles, int(chosen.sum()))

        reached = _leaves(features, cuts, rows)
        sizes = np.bincount(reached.ravel(), minlength=features.size).reshape(TREES, LEAVES)
        lengths = DEPTH - 1 + _typical_length(sizes)
        # A path really ends at its first node with at most one row, so upper levels overwrite.
        for depth in range(DEPTH - 1, 0, -1):
            sizes = sizes[:, ::2] + sizes[:, 1::2]
            lengths[np.repeat(sizes <= 1, LEAVES >> depth, axis=1)] = depth - 1
        return cls(features, cuts, (lengths / _typical_length(len(rows))).astype(np.float16))

    def score(self, rows: Ranks) -> Floats:
        """From 0 to 1. Higher means that fewer cuts set the row apart."""
        lengths = self.lengths.take(_leaves(self.features, self.cuts, rows))
        scores: Floats = np.exp2(-lengths.mean(axis=1, dtype=np.float32))
        return scores


def _leaves(features: NDArray[np.uint8], cuts: Ranks, rows: Ranks) -> Ints:
    """The leaf that each row reaches in each tree, as an index into a flat [trees, leaves]."""
    trees = np.arange(0, features.size, LEAVES)
    starts = np.arange(0, rows.size, rows.shape[1])[:, None]
    nodes = np.ones((len(rows), len(trees)), np.intp)
    for _ in range(DEPTH):
        flat = trees + nodes
        nodes += nodes
        nodes += rows.take(starts + features.take(flat)) > cuts.take(flat)
    nodes += trees - LEAVES
    return nodes


def _typical_length(rows: NDArray[Any] | int) -> NDArray[np.float64]:
    """The mean depth of a row in a random tree over this many rows."""
    many = np.maximum(rows, 3)
    estimate = 2 * (np.log(many - 1) + np.euler_gamma) - 2 * (many - 1) / many
    return np.where(rows > 2, estimate, rows == 2)
