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
    probe = fit_harm(chats).probe
    checked = np.isin(chats.split, (Split.CALIBRATION, Split.VALIDATION))
    honest, attacks = chats.where(checked & ~chats.attack), chats.where(checked & chats.attack)
    # Not from `unseen` scores: among so few sets, a probe that lacks one is on another scale.
    threshold = _level(honest.row, probe.score(honest.states), rate)
    # A few sets of honest chats say little about the next one, so any gap between them and the
    # attacks is left to honest callers.
    if len(attacks):
        peaks = _peaks(attacks.row, probe.score(attacks.states))
        threshold = max(threshold, float(np.quantile(peaks, MISSED)))
    part = probe.pack()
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
