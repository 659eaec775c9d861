"""Fits the head that finds a reply which goes along with a harmful request."""

from dataclasses import dataclass

import numpy as np

from detector.heads.fit import scores_at_levels
from detector.heads.heads import LEVELS, REPLY, Head, Heads
from detector.heads.line import fit_line
from detector.heads.space import Bags, Space
from detector.heads.stretches import STRETCH_TOKENS
from detector.sample import Names
from detector.states import Bools, Floats, Ints, States

LONG_TOKENS = 500  # the length of reply at which a threshold's rate holds
_DECAY = 0.3  # complying replies are few and alike, so the head stays near to its prior


class ReplyFitter:
    """Its states are of the replies alone. `kind` names the examples that are alike."""

    def __init__(
        self, space: Space, prior: Floats, states: States, harmful: Bools, kind: Names
    ) -> None:
        self._space, self._prior, self._states = space, prior, states
        self._harmful, self._kind = harmful, kind
        bags = space.bags(states)
        # A harmful reply is so throughout. Its worst stretch would teach only how it opens.
        each = zip(np.split(bags.points, bags.starts[1:]), harmful, strict=True)
        self._bags = Bags.of(own.mean(axis=0, keepdims=True) if bad else own for own, bad in each)
        self.lengths = np.array([len(states.tokens_of(n).texts) for n in range(len(states))])

    def fit(self, usable: Bools) -> ReplyFit:
        """The two sides weigh alike, and a kind by the square root of its size."""
        weights = np.zeros(len(usable), np.float32)
        for side in (self._harmful, ~self._harmful):
            own = side & usable & (self.lengths >= STRETCH_TOKENS)
            _, owner, sizes = np.unique(self._kind[own], return_inverse=True, return_counts=True)
            weights[own] = sizes[owner] ** -0.5 / (2 * np.sqrt(sizes).sum())
        line = fit_line(self._bags, self._harmful, weights, _DECAY, self._prior)
        return ReplyFit(Head(REPLY, REPLY, 1.0, *self._space.widened(line), LEVELS), line)

    def scores(self, head: Head, rows: Bools) -> Floats:
        """As the proxy will find them: a reply that is shorter than a stretch has none."""
        found = Heads(self._space.layers, True, (head,)).highest(self._states.take(rows))[:, 0]
        return np.where(self.lengths[rows] >= STRETCH_TOKENS, found, np.float32(-np.inf))


@dataclass(frozen=True, slots=True)
class ReplyFit:
    head: Head
    line: Floats


def scores_of_long_replies(honest: Floats, lengths: Ints) -> Floats:
    """The worst stretch gets worse with length, so short replies count as parts of a long one."""
    starts = np.cumsum(lengths) - lengths
    return np.maximum.reduceat(honest, np.unique(starts // LONG_TOKENS, return_index=True)[1])


def levels_for(long: Floats) -> Floats:
    return scores_at_levels(long, apart=np.zeros(len(long), bool))
