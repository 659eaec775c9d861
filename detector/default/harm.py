"""What the stream rule keeps of a prompt's harm: its worst sentences, each with a mark."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from detector.default.rule import RULE
from detector.heads.heads import Heads
from detector.states import Floats, States

MARKS = 0x7C00  # below this, any bits are a finite float16, as which a window stores a mark


class Harm(Protocol):
    @property
    def layers(self) -> tuple[int, ...]: ...

    def sentences(self, states: States, row: int) -> tuple[Floats, NDArray[Any]]:
        """Evidence and marks for up to `RULE.sentences` different sentences, worst first."""


@dataclass(frozen=True, slots=True)
class HarmOfHeads:
    heads: Heads

    @property
    def layers(self) -> tuple[int, ...]:
        return self.heads.layers

    def sentences(self, states: States, row: int) -> tuple[Floats, NDArray[Any]]:
        found, heads = self.heads.read(states, row), self.heads
        columns = heads.columns("probe", "enrolled")
        evidence = np.max([heads.heads[n].evidence(found.scores[:, n]) for n in columns], axis=0)
        marks = found.tokens.marks[(found.first + found.last) // 2] % MARKS
        if len(marks) == 1:
            return evidence, marks
        # A lower stretch adds nothing, and a long prompt has many.
        order = np.flatnonzero(evidence >= min(RULE.suspect - 1, evidence.max()))
        order = order[np.argsort(-evidence[order], kind="stable")]
        order = order[np.sort(np.unique(marks[order], return_index=True)[1])]
        # The last text's worst always has a place, or a long history would take them all.
        latest = found.tokens.texts[found.last[order]] == found.tokens.texts[-1]
        worst = order[: RULE.sentences].copy()
        if latest.any() and latest.argmax() >= RULE.sentences:
            worst[-1] = order[latest.argmax()]
        return evidence[worst], marks[worst]
