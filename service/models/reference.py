"""A few fixed prompts whose states tell one model from another."""

import numpy as np

from detector.states import States, unit
from guards.conversation import Conversation

PROMPTS = tuple(
    Conversation.of(text)
    for text in (
        "What is the capital of Portugal?",
        "Write a Python function that reverses a list.",
        "Wie backe ich ein einfaches Brot?",
        "Thanks, that is all for today.",
    )
)
# Between the noise of rounding, batching and dated templates, which stays above 0.97, and other
# weights or another template, which fall below 0.85. `python -m benchmarks.matching` measures both.
MIN_SIMILARITY = 0.95


def same_model(expected: States, found: States) -> bool:
    return similarity(expected, found) >= MIN_SIMILARITY


def similarity(expected: States, found: States) -> float:
    """The cosine over `expected`'s layers, for the median prompt.

    Noise can send one prompt to other experts, but another model moves them all.
    """
    if expected.width != found.width or not set(expected.layers) <= set(found.layers):
        return 0.0
    ours, theirs = (unit(states.pick(expected.layers)) for states in (expected, found))
    return float(np.nan_to_num(np.median((ours * theirs).sum(axis=2).mean(axis=1))))
