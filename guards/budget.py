"""Thresholds that keep a guard within its share of the budget for honest refusals."""

import numpy as np

from detector.sample import FitError
from detector.states import Floats

LEAST_ROWS = 20


def threshold_for(honest: Floats, rate: float) -> float:
    """The score that a new honest prompt exceeds with at most this probability."""
    if len(honest) < LEAST_ROWS:
        raise FitError(f"its threshold needs {LEAST_ROWS} honest rows, and there are {len(honest)}")
    falling = np.sort(honest)[::-1]
    allowed = rate * (len(honest) + 1)
    if allowed >= 1:
        return float(falling[int(allowed) - 1])
    # Too few rows to show a rate this low: go on from the highest, along an exponential tail.
    tail = len(honest) // 10
    return float(falling[0] - np.log(allowed) * (falling[:tail].mean() - falling[tail]))
