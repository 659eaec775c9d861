"""A probe for attacks that are spread over several turns.

The last token's states have read the whole history, so one score covers the turns so far.
"""

import numpy as np

from detector.base import Part
from detector.harm import fit_harm
from detector.sample import FitError, Sample
from guards.budget import threshold_for

FIRST_TURN = 2  # a single prompt is for the other guards


def fit_conversation_monitor(sample: Sample, rate: float) -> Part:
    chats = sample.where(sample.turn >= FIRST_TURN)
    if chats.attack.all() or not chats.attack.any():
        raise FitError("it needs multi-turn rows, both attacks and honest chats")
    fit = fit_harm(chats)
    scored = ~np.isnan(fit.unseen)
    # One flagged turn stops a chat, so the rate is one of chats.
    names, chat = np.unique(chats.row[scored], return_inverse=True)
    peaks = np.full(len(names), -np.inf, np.float32)
    np.maximum.at(peaks, chat, fit.unseen[scored])
    part = fit.probe.pack()
    return Part(part.meta | {"threshold": threshold_for(peaks, rate)}, part.arrays)
