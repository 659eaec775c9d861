"""Where a prompt lies among the known sources, and how far a window has moved from each."""

from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.sample import Sample
from detector.states import Floats, States
from detector.training import band, layers_at, summed_covariance, training_rows, variance_floor

EIGHTHS = (1, 2, 3, 4, 5)  # of the model's depth: an attack's form shows early
DIMENSIONS = 64
_MOST_WIDTH = 1024
_SHRINKAGE = 0.1
_MOST_SOURCE_AXES = 40  # the rest are random, for what no known source shows
_FARTHEST = 1e3  # keeps a point within float16


@dataclass(frozen=True, slots=True)
class Novelty:
    """A small space in which a source's own prompts spread about equally in every direction."""

    layers: tuple[int, ...]
    axes: Floats  # [width, dimensions]
    origin: Floats
    means: Floats  # [sources, dimensions], in the order of their names

    def observe(self, states: States) -> Floats:
        points: Floats = band(states, self.layers) @ self.axes - self.origin
        return points.clip(-_FARTHEST, _FARTHEST)

    def pack(self) -> Part:
        arrays = {name: getattr(self, name) for name in ("axes", "origin", "means")}
        return Part({"novelty_layers": list(self.layers)}, arrays)

    @classmethod
    def load(cls, part: Part) -> Novelty:
        arrays = (part.arrays[name] for name in ("axes", "origin", "means"))
        return cls(tuple(part.meta["novelty_layers"]), *arrays)


def with_squares(points: Floats) -> Floats:
    """Each point, and then its squared length: all that `shifts` needs summed."""
    return np.column_stack([points, np.vecdot(points, points)])


def shifts(sums: Floats, count: int | Floats, means: Floats) -> Floats:
    """The share of some prompts' squared distance from each mean that they have in common.

    It is about 0 if they come from that source, however broad it is, and 1 if they all lie at one
    other place. `sums` has a column for each group of `count` prompts, and so has the result.
    """
    totals, squares = sums[:-1], sums[-1]
    offset = count * np.vecdot(means, means)[:, None] - 2 * (means @ totals)
    apart = np.maximum(squares + offset, np.float32(1e-6))
    together = np.vecdot(totals.T, totals.T) + count * offset
    shares: Floats = (together / apart - 1) / np.maximum(count - 1, 1, dtype=np.float32)
    return shares


def fit_novelty(sample: Sample) -> tuple[Novelty, list[str]]:
    """Also gives the names of its sources."""
    # Imported here: a serving proxy only loads the result.
    from scipy.linalg import solve_triangular

    layers, sources = layers_at(sample.states.layers, EIGHTHS), training_rows(sample)
    rng = np.random.default_rng(0)
    # A wide model's covariance takes gigabytes, and a random subspace shows the same shifts.
    narrow = np.eye(sample.states.width, _MOST_WIDTH, dtype=np.float32)[:, : sample.states.width]
    if sample.states.width > _MOST_WIDTH:
        narrow = rng.standard_normal(narrow.shape, np.float32)
    groups = [band(sample.states.take(rows), layers) @ narrow for rows in sources.values()]
    # Derived entries show what to ignore, but are no draws of their source.
    given = (sample.context[rows] == "" for rows in sources.values())
    own = (group[g] if g.any() else group for group, g in zip(groups, given, strict=True))
    means = np.stack([group.mean(axis=0) for group in own])
    spread = summed_covariance(groups) / np.float32(len(groups))
    spread[np.diag_indices_from(spread)] += _SHRINKAGE * spread.diagonal() + variance_floor(spread)
    root, centre = np.linalg.cholesky(spread), means.mean(axis=0)

    between = solve_triangular(root, (means - centre).T, lower=True, check_finite=False)
    known = np.linalg.svd(between, full_matrices=False)[0][:, : len(means) - 1]
    others = rng.standard_normal((len(root), DIMENSIONS), np.float32)
    basis = np.linalg.qr(np.hstack([known[:, :_MOST_SOURCE_AXES], others])[:, :DIMENSIONS])[0]
    axes = solve_triangular(root.T, basis, check_finite=False).astype(np.float32)
    return Novelty(layers, narrow @ axes, centre @ axes, (means - centre) @ axes), list(sources)
