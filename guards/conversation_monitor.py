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
    scored = ~np.isnan(fit.unseen)
    honest = _peaks(chats.row[scored], fit.unseen[scored])
    # The rate is of prompts, and a chat has several.
    threshold = threshold_for(honest, min(rate * scored.sum() / max(len(honest), 1), 0.5))
    # A few sets of honest chats say little about the next one, so any gap between them and the
    # attacks is left to honest callers.
    attacks = chats.where(
        chats.attack & np.isin(chats.split, (Split.CALIBRATION, Split.VALIDATION))
    )
    if len(attacks):
        peaks = _peaks(attacks.row, fit.probe.score(attacks.states))
        threshold = max(threshold, float(np.quantile(peaks, MISSED)))
    part = fit.probe.pack()
    return Part(part.meta | {"threshold": threshold}, part.arrays)


def _peaks(rows: Names, scores: Floats) -> Floats:
    """Each chat's highest score: one flagged turn stops a chat, so rates are of chats."""
    names, chat = np.unique(rows, return_inverse=True)
    peaks = np.full(len(names), -np.inf, np.float32)
    np.maximum.at(peaks, chat, scores)
    return peaks
