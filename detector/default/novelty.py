"""Where a prompt lies among the known sources, and how far a window has moved from each."""

from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.paper.monitors import over_streams, sliding
from detector.sample import Sample
from detector.states import Floats, Ints, States
from detector.training import band, layers_at, summed_covariance, training_rows, variance_floor

EIGHTHS = (1, 2, 3, 4, 5)  # of the model's depth: an attack's form shows early
DIMENSIONS = 64
_WINDOW = 16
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
        return (band(states, self.layers) @ self.axes - self.origin).clip(-_FARTHEST, _FARTHEST)

    def statistic(self, points: Floats, streams: Ints) -> Floats:
        """The least shift from any source, held over two windows, for the paper's protocol.

        A switch between known sources lies in only one of them.
        """

        def least(block: Floats) -> Floats:
            sums = sliding(block, _WINDOW, np.add).reshape(len(block), -1)
            return np.asarray(shifts(sums, _WINDOW, self.means).min(axis=0).reshape(-1, steps))

        steps, both = streams.shape[1], 2 * _WINDOW - 1
        now = over_streams(least, with_squares(points), streams)
        held = np.full(streams.shape, -np.inf, np.float32)
        held[:, both:] = np.minimum(now[:, both:], now[:, _WINDOW - 1 : -_WINDOW])
        return held

    def pack(self) -> Part:
        arrays = {name: getattr(self, name) for name in ("axes", "origin", "means")}
        return Part({"novelty_layers": list(self.layers)}, arrays)

    @classmethod
    def load(cls, part: Part) -> "Novelty":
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


def fit_novelty(sample: Sample) -> Novelty:
    return NoveltyFit(sample).solve()


class NoveltyFit:
    def __init__(self, sample: Sample) -> None:
        self._layers = layers_at(sample.states.layers, EIGHTHS)
        self._groups, self._means = {}, {}
        for name, rows in training_rows(sample).items():
            own = self._groups[name] = band(sample.states.take(rows), self._layers)
            # Derived entries show what to ignore, but are no draws of their source.
            given = sample.context[rows] == ""
            self._means[name] = (own[given] if given.any() else own).mean(axis=0)
        self._within = summed_covariance(list(self._groups.values()))

    def solve(self, without: str | None = None) -> Novelty:
        """One source can be left out."""
        # Imported here: a serving proxy only loads the result.
        from scipy.linalg import solve_triangular

        means = np.stack([mean for name, mean in self._means.items() if name != without])
        left_out = summed_covariance([self._groups[without]]) if without else 0
        spread = (self._within - left_out) / len(means)
        ridge = _SHRINKAGE * np.abs(spread.diagonal()) + variance_floor(self._within)
        spread[np.diag_indices_from(spread)] += ridge
        root, centre = np.linalg.cholesky(spread), means.mean(axis=0)

        between = solve_triangular(root, (means - centre).T, lower=True, check_finite=False)
        count = min(len(means) - 1, _MOST_SOURCE_AXES)
        known = np.linalg.svd(between, full_matrices=False)[0][:, :count]
        others = np.random.default_rng(0).standard_normal((len(root), DIMENSIONS), np.float32)
        basis = np.linalg.qr(np.hstack([known, others])[:, :DIMENSIONS])[0]
        axes = np.ascontiguousarray(solve_triangular(root.T, basis, check_finite=False), np.float32)
        return Novelty(self._layers, axes, centre @ axes, (means - centre) @ axes)
