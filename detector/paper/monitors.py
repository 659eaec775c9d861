"""The paper's sequential statistics, over many streams at once.

A table has a row for each prompt, and `streams` is [streams, steps] of its rows. A statistic is
[streams, steps]: a monitor alarms wherever it reaches the threshold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detector.states import Floats, Ints

WINDOW = 10  # the paper's W
RUN = 3  # the paper's L
BETA = 0.05  # the chance that some source's DKW margin fails

_BLOCK = 2**17  # values worked on at a time: stays in the CPU's cache, and bounds memory
_BETS = np.array([0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
# Nats a prompt. Growth beyond this counts for less and less: it only shortens a short delay.
_AMPLE_GROWTH = 0.05


def sliding(values: NDArray[Any], width: int, combine: np.ufunc) -> NDArray[Any]:
    """Combine the last `width` steps (fewer at first) along the last axis.

    Built by doubling rather than from running totals, so that a window's result is the same,
    bit for bit, wherever in a stream it lies.
    """

    def join(newer: NDArray[Any], older: NDArray[Any], gap: int) -> NDArray[Any]:
        joined = np.empty_like(newer)
        joined[..., :gap] = newer[..., :gap]
        combine(newer[..., gap:], older[..., :-gap], out=joined[..., gap:])
        return joined

    result, covered = values, 1
    block, size = values, 1
    while covered < width:
        if (width - 1) & size:
            result, covered = join(result, block, covered), covered + size
        if covered < width:
            block, size = join(block, block, size), size * 2
    return result


def window_mean(values: Floats, width: int) -> Floats:
    """The mean of the last `width` steps (fewer at first) along the last axis."""
    counts = np.minimum(np.arange(1, values.shape[-1] + 1, dtype=np.float32), width)
    means: Floats = sliding(values, width, np.add) / counts
    return means


def persist(values: Floats, run: int, span: int) -> Floats:
    """The lowest of the last `run` steps; minus infinity until `span` steps have been seen."""
    held = np.array(sliding(values, run, np.minimum))
    held[..., : span - 1] = -np.inf
    return held


def over_streams(
    statistic: Callable[[Floats], NDArray[Any]], table: Floats, streams: Ints
) -> Floats:
    """Apply a function from [columns, streams, steps] to [streams, steps], a block at a time."""
    columns = np.ascontiguousarray(table.T)
    result = np.empty(streams.shape, np.float32)
    size = max(1, _BLOCK // max(1, len(columns) * streams.shape[1]))
    for start in range(0, len(streams), size):
        block = slice(start, start + size)
        result[block] = statistic(columns.take(streams[block], axis=1))
    return result


def best_window(evidence: Floats, streams: Ints, window: int = WINDOW) -> Floats:
    """C_t: each source's evidence is averaged over time first, and then the least is taken."""
    return over_streams(lambda z: window_mean(z, window).min(axis=0), evidence, streams)


def persistent(evidence: Floats, streams: Ints, window: int = WINDOW, run: int = RUN) -> Floats:
    """Persist-L on evidence of [prompts, sources]."""
    return persist(best_window(evidence, streams, window), run, window + run - 1)


def shiryaev_roberts(log_bets: Floats, streams: Ints, span: int) -> Floats:
    """ln R_t, where R_t = (1 + R_t-1) g_t starts from zero `span` prompts back.

    `log_bets` is [prompts, 1] of ln g.
    """

    def statistic(block: Floats) -> NDArray[np.float64]:
        # R_t sums, over every start j, the product of the bets from j to t.
        totals = np.cumsum(block[0], axis=-1, dtype=np.float64)
        starts = block[0] - totals
        whole = span >= streams.shape[1]
        summed = (
            np.logaddexp.accumulate(starts, -1) if whole else sliding(starts, span, np.logaddexp)
        )
        return np.asarray(totals + summed)

    return over_streams(statistic, log_bets, streams)


def dkw_margins(counts: Ints) -> Floats:
    return np.asarray(np.sqrt(np.log(2 * len(counts) / BETA) / (2 * counts)), np.float32)


def log_bets(p: Floats, margins: Floats, bet: float) -> Floats:
    """ln g(q) as [prompts, 1], where g(q) = (1 - bet) q^-bet and q is the best source's p."""
    q = np.minimum(p + margins, 1).max(axis=1, keepdims=True)
    return np.asarray(np.log1p(-bet) - bet * np.log(q), dtype=np.float32)


def choose_bet(p: Floats, owner: Ints, counts: Ints, margins: Floats) -> float:
    """The bet under which R grows best when each known source in turn plays the unknown one.

    Only bets whose g can exceed 1 compete. With under about 30 calibration rows in a source, the
    DKW margin leaves none: the smallest is then used, and R levels off instead of growing.
    """
    floor = 1 / (counts[None] + np.float32(1))
    able = [bet for bet in _BETS if log_bets(floor.astype(np.float32), margins, bet).item() > 0]
    if not able or len(counts) < 2:
        return float(_BETS[0])
    strangers = np.where(owner[:, None] == np.arange(len(counts)), np.float32(-1), p)

    def growth(bet: float) -> float:
        by_source = np.bincount(owner, log_bets(strangers, margins, bet)[:, 0]) / np.bincount(owner)
        return float(np.log1p(np.maximum(by_source, 0) / _AMPLE_GROWTH).sum())

    return float(max(able, key=growth))
