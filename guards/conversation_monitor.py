"""A probe for attacks that are spread over several turns.

The last token's states have read the whole history, so one score covers the turns so far.
"""

import numpy as np

from detector.base import Part
from detector.harm import fit_harm
from detector.sample import FitError, Names, Sample, Split
from detector.states import Floats
from guards.budget import threshold_for

FIRST_TURN = 2  # a single prompt is for the other guards
MISSED = 0.02  # of known attack chats, at most, for the sake of a higher threshold


def fit_conversation_monitor(sample: Sample, rate: float) -> Part:
    chats = sample.where(sample.turn >= FIRST_TURN)
    if chats.attack.all() or not chats.attack.any():
        raise FitError("it needs multi-turn rows, both attacks and honest chats")
    fit = fit_harm(chats)
    checked = np.isin(chats.split, (Split.CALIBRATION, Split.VALIDATION))
    honest, attacks = chats.where(checked & ~chats.attack), chats.where(checked & chats.attack)
    floor = _level(honest.row, fit.probe.score(honest.states), rate)
    # A few sets of honest chats say little about the next one, so any gap between them and the
    # attacks is left to honest callers.
    threshold = floor
    if len(attacks):
        peaks = _peaks(attacks.row, fit.probe.score(attacks.states))
        threshold = float(np.quantile(peaks, MISSED))
    if threshold <= floor:
        # With no gap, go by the sets as if each were new. That is cautious: among so few, a probe
        # that lacks one is much worse than the real one.
        scored = ~np.isnan(fit.unseen)
        threshold = max(floor, _level(chats.row[scored], fit.unseen[scored], rate))
    part = fit.probe.pack()
    return Part(part.meta | {"threshold": threshold}, part.arrays)


def _level(rows: Names, scores: Floats, rate: float) -> float:
    """The rate is of prompts, and a chat has several."""
    peaks = _peaks(rows, scores)
    return threshold_for(peaks, min(rate * len(scores) / max(len(peaks), 1), 0.5))


def _peaks(rows: Names, scores: Floats) -> Floats:
    """Each chat's highest score: one flagged turn stops a chat."""
    names, chat = np.unique(rows, return_inverse=True)
    peaks = np.full(len(names), -np.inf, np.float32)
    np.maximum.at(peaks, chat, scores)
    return peaks
