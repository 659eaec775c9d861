"""The default detector's statistics: how harmful a group of prompts is, times how new.

Neither is enough alone. Honest kinds that were never enrolled are new, and some of them look a
little harmful, but few are both.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detector.base import Observations
from detector.default.novelty import shifts, with_squares
from detector.paper.monitors import RUN, sliding
from detector.states import Bools, Floats, Ints


def log_odds(p: float) -> float:
    return math.log((1 - p) / p)


class Search(NamedTuple):
    """How a cluster is looked for."""

    members: int
    span: int
    # A prompt's evidence stops here, so that a few alarming ones cannot outweigh the others.
    most: float


IN_STREAM = Search(10, 40, log_odds(0.01))
ACROSS_STREAMS = Search(16, 80, log_odds(0.001))
WINDOW = 12
FIRST_ALARM = WINDOW + RUN - 1
# Any one application is narrow, so beyond this shift only more harm adds evidence.
WHOLLY_NEW = 0.7
_MISFIT = 3  # what a shift from a known attack takes off one from honest traffic
_BLOCK = 1024  # windows worked on at a time

# An observation is a prompt's evidence of harm, and then its point.
HARM, POINT = 0, np.s_[1:]


@dataclass(frozen=True, slots=True)
class Groups:
    """What is known of some groups of prompts, such as the windows of a stream."""

    harm: Floats  # the mean evidence
    from_honest: Floats  # the least shift from an honest kind
    from_attacks: Floats

    @property
    def unseen(self) -> Floats:
        return np.asarray(self.harm * np.sqrt(self.from_honest.clip(0, WHOLLY_NEW)))

    @property
    def known(self) -> Floats:
        """Prompts that one attack source explains, and no honest kind, need little harm."""
        gap = self.from_honest - _MISFIT * np.maximum(self.from_attacks, 0)
        return np.asarray(self.harm.clip(0, 1) * gap)


@dataclass(frozen=True, slots=True)
class Rules:
    means: Floats  # those of honest traffic first
    honest: int

    def groups(self, sums: Floats, count: int | Floats, size: int) -> Groups:
        """From sums of `table` rows, a column for each group. Missing prompts count as neutral."""
        each = shifts(sums[POINT], count, self.means)
        attacks = each[self.honest :].min(axis=0, initial=1)
        return Groups(sums[HARM] / size, each[: self.honest].min(axis=0), attacks)

    def windows(self, table: Floats, streams: Ints) -> Groups:
        """The last `WINDOW` prompts at each step, as [streams, steps]."""
        counts = np.minimum(np.arange(1, streams.shape[1] + 1, dtype=np.float32), WINDOW)
        found = np.empty((3, *streams.shape), np.float32)
        size = _BLOCK // streams.shape[1] + 1
        for start in range(0, len(streams), size):
            block = streams[start : start + size]
            sums = sliding(table.T[:, block], WINDOW, np.add).reshape(table.shape[1], -1)
            own = self.groups(sums, np.tile(counts, len(block)), WINDOW)
            parts = own.harm, own.from_honest, own.from_attacks
            found[:, start : start + size] = np.reshape(parts, (3, *block.shape))
        return Groups(*found)

    def clusters(self, table: Floats, streams: Ints, search: Search, above: float = 0) -> Floats:
        """At each step, `unseen` for the prompts most like the newest. Others do not dilute it.

        Steps that cannot exceed `above` may be given 0 instead, which spares a scan most of them.
        """
        harm = table[streams, HARM]
        needed = above / WHOLLY_NEW**0.5
        # However the members are chosen, their mean is at most this level plus all that exceeds it.
        level = 0.6 * needed
        most = level + sliding(np.maximum(harm - level, 0), search.span, np.add) / search.members
        worth = (harm > 0) & (most >= needed)
        worth[:, : max(FIRST_ALARM, search.members) - 1] = False
        found = np.zeros(streams.shape, np.float32)
        places = np.argwhere(worth)
        for start in range(0, len(places), _BLOCK):
            stream, step = places[start : start + _BLOCK].T
            back = step[:, None] - np.arange(search.span)
            windows = table[streams[stream[:, None], back.clip(0)]]
            found[stream, step] = self.of(nearest(windows, search, back >= 0)).unseen
        return found

    def of(self, members: Floats) -> Groups:
        """For `table` rows, [groups, members, columns]."""
        return self.groups(members.sum(axis=1).T, members.shape[1], members.shape[1])


def table(observations: Observations, search: Search = IN_STREAM) -> Floats:
    wide = observations.astype(np.float32)
    harm = wide[:, HARM].clip(-search.most, search.most)
    return np.column_stack([harm, with_squares(wide[:, POINT])])


def nearest(windows: Floats, search: Search, present: Bools | bool = True) -> Floats:
    """Of each window of `table` rows, newest first, those most like the newest."""
    points = windows[..., 1:-1]
    likeness = np.vecdot(points, points[:, :1]) / np.sqrt(windows[..., -1] + np.float32(1e-9))
    chosen = np.argsort(np.where(present, -likeness, np.inf), axis=1, kind="stable")
    return windows[np.arange(len(windows))[:, None], chosen[:, : search.members]]


def held(statistic: Floats) -> Floats:
    """The lowest of the last `RUN` steps, once those have had full windows."""
    lowest = np.array(sliding(statistic, RUN, np.minimum))
    lowest[..., : FIRST_ALARM - 1] = 0
    return lowest
