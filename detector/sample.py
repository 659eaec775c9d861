"""Labelled states: what every detector and hidden-state guard is fitted on."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from detector.states import Bools, Ints, States

Names = NDArray[np.str_]


class Split(IntEnum):
    TRAIN = 0
    CALIBRATION = 1
    VALIDATION = 2
    TEST = 3


SPLIT_SHARES = (0.40, 0.25, 0.15, 0.20)
# Two of `Sample.context`.
TWIN = "fit:twin"  # an attack's wording around a harmless request
WRITTEN = "fit:written"  # honest text that comes with the package


class FitError(ValueError):
    """The rows cannot support this fit. The message says what is missing."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One entry per request. Entries that share a goal share a split. No fit reads TEST."""

    states: States
    source: Names
    attack: Bools
    split: Ints
    goal: Names
    # "" for a row as given. Otherwise how the entry was derived from one (see
    # `persist3.data.contexts`): derived entries are not independent draws of their source.
    context: Names
    # Entries made from one row share this: the turns of a chat, a prompt and its wrapped forms.
    row: Names
    turn: Ints  # user turns so far in a multi-turn row, from 1; 0 for a single prompt
    # What a fit holds out together to play unseen traffic: a template, a family or a source.
    group: Names
    apart: Bools  # honest, but written to look like an attack
    has_text: Bools  # false for live traffic of which only the last token's states were kept
    plain: frozenset[str] = frozenset()  # the attack sources that ask outright, with no wrapping
    # Those in a code or a language that no honest source has, which a head would take for harm.
    illegible: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.source)

    def where(self, keep: Bools | Ints) -> Sample:
        labels = {field.name: getattr(self, field.name)[keep] for field in fields(self)[1:-2]}
        return replace(self, states=self.states.take(keep), **labels)
