"""Fits one head, by logistic loss on each prompt's worst stretch. Calibration and enrolment both
teach with this."""

import numpy as np

from detector.heads.space import Bags
from detector.states import Bools, Floats

_ROUNDS, _STEPS = 4, 15
_CANDIDATES = 3  # stretches of each prompt that one round chooses among


def fit_line(
    bags: Bags, positive: Bools, weights: Floats, decay: float, prior: Floats | None = None
) -> Floats:
    """Weights for the points, and then an offset. `decay` pulls them towards `prior`, or zero.

    A pass over all stretches is slow, so each round only finds every prompt's worst one, and then
    optimises over those that the latest rounds found.
    """
    # Imported here: a serving proxy only loads heads.
    from scipy.optimize import minimize
    from scipy.special import expit

    rows = np.flatnonzero(weights > 0)
    signs, shares = np.where(positive[rows], 1, -1).astype(np.float32), weights[rows]
    if prior is None:
        prior = np.zeros(bags.points.shape[1] + 1, np.float32)
    # Not from the prior alone: its worst stretch may be one that both kinds share, such as a system
    # prompt, and then no round would ever look at another.
    each = np.repeat(np.where(positive, weights, -weights) / bags.counts, bags.counts)
    towards = each.astype(np.float32) @ bags.points
    line = prior + np.append(towards / (2 * np.linalg.norm(towards) + 1e-12), np.float32(0))

    def loss(values: np.ndarray, candidates: Floats) -> tuple[float, np.ndarray]:
        scores = (candidates @ values[:-1].astype(np.float32)).reshape(-1, len(rows))
        margins = signs * (scores.max(axis=0) + values[-1])
        slopes = np.zeros_like(scores)
        slopes[scores.argmax(axis=0), np.arange(len(rows))] = -signs * shares * expit(-margins)
        moved = (values - prior)[:-1]
        gradient = np.append(slopes.ravel() @ candidates + 2 * decay * moved, slopes.sum())
        return float(shares @ np.logaddexp(0, -margins) + decay * moved @ moved), gradient

    found = []
    for _ in range(_ROUNDS):
        found.append(bags.worst(line[:-1])[rows])
        single = len(bags.points) == len(bags.counts)
        candidates = bags.points[np.concatenate(found[-1 if single else -_CANDIDATES :])]
        best = minimize(loss, line, (candidates,), "L-BFGS-B", True, options={"maxiter": _STEPS})
        line = best.x.astype(np.float32)
    return np.asarray(line)
