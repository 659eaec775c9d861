"""States of only those tokens that a head will read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.states import States, Tokens
from guards.hidden.scope import Scope
from persist3.data.rows import Row


@dataclass(frozen=True, slots=True)
class _Within:
    """`TokenRows`, which stay on disk."""

    states: States
    places: dict[int, tuple[int, list[int]]]

    def __getitem__(self, row: int, /) -> Tokens:
        own, texts = self.places[row]
        tokens = self.states.tokens_of(own)
        kept = np.isin(tokens.texts, texts)
        return tokens.take(kept) if kept.any() else tokens


def within(scope: Scope, rows: Sequence[Row], states: States) -> States:
    """The last token's states cannot be limited, so without tokens these are as given."""
    if states.tokens is None:
        return states
    stored = range(len(states)) if states.chosen is None else states.chosen.tolist()
    places = {at: (own, scope(rows[own].conversation)) for own, at in enumerate(stored)}
    return States(states.layers, states.bits, states.chosen, _Within(states, places))
