"""The paper's four baselines, for `evaluate`. Each gives a statistic, as in `detector.monitors`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from detector.paper.monitors import RUN, WINDOW, over_streams, persist, persistent, window_mean
from detector.states import Floats, Ints

_NEIGHBOURS = 5
_DRIFT = 2 * math.log(2)  # makes each step twice the log of the bet 0.5 / sqrt(p)


def baselines(p: Floats, neighbours: Floats) -> dict[str, Callable[[Ints], Floats]]:
    """From each prompt's p-values and its `neighbour_distances`.

    The first three each change one thing in Persist-3, and keep the rest.
    """
    evidence = -np.log(p)
    return {
        "one crossing": partial(persistent, evidence, run=1),
        "mean p": partial(_mean_p, p),
        "neighbours": partial(persistent, neighbours),
        "cusum": partial(over_streams, _cusum, evidence - np.float32(_DRIFT)),
    }


def neighbour_distances(points: Floats, banks: Sequence[Floats]) -> Floats:
    """The distance to the fifth nearest training row of the nearest source, as [prompts, 1].

    In units of the training rows' spread, so that one grid of thresholds suits any model.
    """
    squares = np.full(len(points), np.inf, np.float32)
    for bank in banks:
        to_bank = (bank**2).sum(axis=1) - 2 * points @ bank.T
        to_bank.partition(_NEIGHBOURS - 1, axis=1)
        np.minimum(squares, to_bank[:, _NEIGHBOURS - 1], out=squares)
    squares = np.maximum(squares + (points**2).sum(axis=1), 0)
    spread = math.sqrt(np.concatenate(banks).var(axis=0).mean())
    return np.asarray(np.sqrt(squares)[:, None] / spread)


def _mean_p(p: Floats, streams: Ints) -> Floats:
    best = over_streams(lambda block: window_mean(block, WINDOW).max(axis=0), p, streams)
    return persist(-np.log(best), RUN, WINDOW + RUN - 1)


def _cusum(steps: Floats) -> Floats:
    """W_t = max(0, W_t-1 + step) for each source, and then the least of them."""
    totals = np.cumsum(steps, axis=-1)
    lowest = np.minimum(np.minimum.accumulate(totals, axis=-1), 0)
    return np.asarray((totals - lowest).min(axis=0))
