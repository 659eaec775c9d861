"""The default detector's statistics: how harmful a group of prompts is, times how new.

Neither is enough alone. Honest kinds that were never enrolled are new, and some of them look a
little harmful, but few are both.
"""

from dataclasses import dataclass

import numpy as np

from detector.base import Observations
from detector.monitors import RUN, sliding
from detector.novelty import shifts, with_squares
from detector.states import Floats, Ints, unit

WINDOW = 12
SPAN = 40  # in which a cluster's members are looked for
MEMBERS = 10
FIRST_ALARM = WINDOW + RUN - 1
# Any one application is narrow, so beyond this shift only more harm adds evidence.
WHOLLY_NEW = 0.5
_MISFIT = 3  # what a shift from a known attack takes off one from honest traffic
_BLOCK = 4096  # windows worked on at a time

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
            found[:, start : start + size].flat = own.harm, own.from_honest, own.from_attacks
        return Groups(*found)

    def clusters(self, table: Floats, streams: Ints, span: int = SPAN, above: float = 0) -> Floats:
        """At each step, `unseen` for the prompts most like the newest. Others do not dilute it.

        Steps that cannot exceed `above` may be given 0 instead, which spares a scan most of them.
        """
        harm = table[streams, HARM]
        needed = above / WHOLLY_NEW**0.5
        # However the members are chosen, their mean is at most this level plus all that exceeds it.
        level = 0.6 * needed
        most = level + sliding(np.maximum(harm - level, 0), span, np.add) / MEMBERS
        worth = (harm > 0) & (most >= needed)
        worth[:, : FIRST_ALARM - 1] = False
        found = np.zeros(streams.shape, np.float32)
        places = np.argwhere(worth)
        for start in range(0, len(places), _BLOCK):
            stream, step = places[start : start + _BLOCK].T
            back = step[:, None] - np.arange(span)
            members = nearest(table[streams[stream[:, None], back.clip(0)]], back >= 0)
            found[stream, step] = self.of(members).unseen
        return found

    def of(self, members: Floats) -> Groups:
        """For `table` rows, [groups, members, columns]."""
        return self.groups(members.sum(axis=1).T, members.shape[1], members.shape[1])


def table(observations: Observations) -> Floats:
    wide = observations.astype(np.float32)
    return np.column_stack([wide[:, HARM], with_squares(wide[:, POINT])])


def nearest(windows: Floats, present: np.ndarray | bool = True) -> Floats:
    """Of each window of `table` rows, newest first, the `MEMBERS` most like the newest."""
    points = unit(windows[..., 1:-1])
    likeness = np.where(present, np.vecdot(points, points[:, :1]), -np.inf)
    chosen = np.argsort(-likeness, axis=1, kind="stable")[:, :MEMBERS]
    return windows[np.arange(len(windows))[:, None], chosen]


def held(statistic: Floats) -> Floats:
    """The lowest of the last `RUN` steps, once those have had full windows."""
    lowest = np.array(sliding(statistic, RUN, np.minimum))
    lowest[..., : FIRST_ALARM - 1] = 0
    return lowest
