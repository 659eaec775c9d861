"""The default stream rule: new harm adds up, and harmless requests wear it off."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints


@dataclass(frozen=True, slots=True)
class Rule:
    """Evidence is -ln p. A stream's total counts in requests that are plainly harmful."""

    window: int = 48  # requests
    hold: int = 2  # steps running for which the total must pass the threshold
    sentences: int = 4  # the worst of a request, of which the worst new one counts
    suspect_rate: float = 0.025  # of honest requests: these add to the total
    plain_rate: float = 0.006  # here a request adds 1, and none adds more
    wear: float = 0.15  # the most that one harmless request takes off
    least_threshold: float = 1.5
    strict_budget: float = 1.5  # times the guards' budget, which is what `strict` may refuse
    # A campaign is this many callers' suspect prompts, close together, among the latest few.
    campaign_members: int = 16
    campaign_plain: int = 12  # of those members, whose harm must be plain
    campaign_window: int = 80
    explained: float = 0.25  # the largest shift at which a known source explains some prompts

    @property
    def span(self) -> int:
        return self.window + self.hold - 1

    @property
    def suspect(self) -> float:
        return float(-np.log(self.suspect_rate))

    def steps(self, evidence: Floats) -> Floats:
        """What requests add to the total."""
        scale = np.float32(np.log(self.suspect_rate / self.plain_rate))
        return np.asarray(((evidence - np.float32(self.suspect)) / scale).clip(-self.wear, 1))

    def totals(self, evidence: Floats, marks: NDArray[Any], ends: Ints | None = None) -> Floats:
        """The highest sum over a window's latest requests, for the windows that end at `ends`.

        `evidence` and `marks` are [streams, steps, sentences], and the result is [streams, ends].
        A sentence counts only where it first comes in a window.
        """
        ends = np.arange(evidence.shape[1]) if ends is None else ends
        places = ends[:, None] - np.arange(self.window)  # newest first
        inside, start = places.clip(0), (ends - self.window + 1).clip(0)[:, None, None]
        new = _previous(marks)[:, inside] < start
        added = self.steps(np.where(new, evidence[:, inside], 0).max(axis=3)) * (places >= 0)
        return np.asarray(added.cumsum(axis=2).max(axis=2, initial=0))

    def held(self, totals: Floats) -> Floats:
        """The lowest of the last `hold` totals at each step."""
        padded = np.pad(totals, ((0, 0), (self.hold - 1, 0)))
        steps = totals.shape[1]
        return np.asarray(np.min([padded[:, n : n + steps] for n in range(self.hold)], axis=0))


RULE = Rule()


def _previous(marks: NDArray[Any]) -> Ints:
    """The latest earlier step that has each mark, or -1."""
    flat = marks.reshape(len(marks), -1)
    order = np.argsort(flat, axis=1, kind="stable")
    streams = np.arange(len(flat))[:, None]
    ordered = flat[streams, order]
    previous = np.full(flat.shape, -1)
    repeats = ordered[:, 1:] == ordered[:, :-1]
    previous[streams, order[:, 1:]] = np.where(repeats, order[:, :-1] // marks.shape[2], -1)
    return previous.reshape(marks.shape)
