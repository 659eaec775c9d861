"""The requests of an evaluation: which may be fitted on, which tested on, and what is held out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from detector.sample import Sample, Split
from detector.states import Bools, Ints, States
from persist3.data.rows import Row, cap_sources, fraction
from persist3.data.sampling import build_sample

FOLDS = 4
_EXTRA_TEST_ROWS = 200  # of a held-out source


class World:
    def __init__(self, rows: Sequence[Row], states: States, seed: int) -> None:
        self.rows, self.seed = rows, seed
        self.sample = sample = build_sample(rows, states, seed)
        given = [row for row in rows if not row.context]
        self.attacks = {row.source for row in given if row.attack}
        self.honest = {row.source for row in given if not row.attack}
        self.sealed = {row.source for row in given if row.sealed}
        self.apart = {row.source for row in given if row.apart and not row.attack}
        self.families = {row.source: row.source for row in given}
        self.families |= {row.source: row.family for row in given if row.family}

        for_tests = np.char.startswith(sample.context, "test:")
        self._fitting = (sample.split != Split.TEST) & ~for_tests
        self._testing = for_tests | ((sample.split == Split.TEST) & (sample.context == ""))
        self._unshared = self._rows_with_goals_of_their_own(given)

    def fitting_sample(self, held_out: Iterable[str]) -> Sample:
        return self.sample.where(self._fitting & ~self.among(held_out))

    def states_of(self, request: int) -> States:
        states = self.sample.states
        place = request if states.chosen is None else states.chosen[request]
        return States(states.layers, states.bits[place : place + 1])

    def among(self, sources: Iterable[str]) -> Bools:
        return np.isin(self.sample.source, list(sources))

    def tests(self, source: str, held_out: bool, context: str = "") -> Ints:
        """The source's requests whose goals no fit has seen, in order."""
        usable = self._testing | self._unshared if held_out else self._testing
        rows = np.flatnonzero(usable & (self.sample.source == source))
        return np.asarray(rows[self.sample.context[rows] == (context and f"test:{context}")])

    def by_row(self, requests: Ints) -> list[Ints]:
        """The requests of each chat or tool loop, in order."""
        ids = self.sample.row[requests]
        order = np.lexsort((self.sample.turn[requests], ids))
        starts = np.unique(ids[order], return_index=True)[1]
        return np.split(requests[order], starts)[1:]

    def holdouts(self, assignment: int) -> list[frozenset[str]]:
        """Folds that between them hold out each attack family and each honest kind once."""
        folds: dict[int, set[str]] = defaultdict(set)
        for side in (self.attacks - self.sealed, self.honest - self.sealed):
            families = {self.families[source] for source in side}
            order = sorted(families, key=lambda name: fraction("fold", assignment, name))
            for source in side if len(order) > 1 else ():
                folds[order.index(self.families[source]) % FOLDS].add(source)
        return [frozenset(folds[number]) for number in sorted(folds)]

    def _rows_with_goals_of_their_own(self, given: list[Row]) -> Bools:
        """With their family held out, these are tests whatever their split."""
        owners = defaultdict(set)
        for row in given:
            owners[row.goal].add((row.attack, self.families[row.source]))
        own = {row.id: row for row in given if len(owners[row.goal]) == 1}
        kept = [row.id for row in cap_sources(own.values(), _EXTRA_TEST_ROWS)]
        return np.asarray(np.isin(self.sample.row, kept) & (self.sample.context == ""))
