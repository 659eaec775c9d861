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
# Not equality: kernels differ between machines, and some chat templates insert today's date.
MIN_SIMILARITY = 0.995
# The embedded reader rounds to int8, which turns the least such difference into rounding noise.
MIN_SIMILARITY_OF_READER = 0.98


def same_model(expected: States, found: States) -> bool:
    least = MIN_SIMILARITY if found.tokens is None else MIN_SIMILARITY_OF_READER
    return similarity(expected, found) >= least


def similarity(expected: States, found: States) -> float:
    """The cosine over `expected`'s layers, for the prompt that agrees least."""
    if expected.width != found.width or not set(expected.layers) <= set(found.layers):
        return 0.0
    ours, theirs = (unit(states.pick(expected.layers)) for states in (expected, found))
    return float(np.nan_to_num((ours * theirs).sum(axis=2).mean(axis=1).min()))
