"""The requests of an evaluation: which may be fitted on, which tested on, and what is held out.

A unit is what has streams and figures of its own: a template, or a source that has none.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from detector.sample import Names, Split
from detector.states import Ints, States
from persist3.data.rows import Row, fraction, split_of

FOLDS = 4


def unit_of(row: Row) -> str:
    return row.template or row.source


def fitted_on(rows: Sequence[Row], held_out: Iterable[str], seed: int) -> Ints:
    """A row derived from another, such as a twin, is held out with it."""
    units, sealed = set(held_out), {row.goal for row in rows if row.sealed}
    return np.flatnonzero(
        [
            not (row.goal in sealed or unit_of(row) in units or row.context.startswith("test:"))
            and split_of(row.goal, seed) != Split.TEST
            for row in rows
        ]
    )


class RequestSet:
    """A request is an index into `rows` and `states`."""

    def __init__(self, rows: Sequence[Row], states: States, seed: int) -> None:
        self.rows, self.states, self.seed = rows, states, seed
        given = [row for row in rows if not row.context]
        kinds = {(unit_of(row), row.attack) for row in given if row.sealed}
        # Sealed lists that have both kinds. They get an F1, and are in no other figure.
        self.benchmarks = {unit for unit, attack in kinds if (unit, not attack) in kinds}
        given = [row for row in given if unit_of(row) not in self.benchmarks]
        self.attacks = {unit_of(row) for row in given if row.attack}
        self.honest = {unit_of(row) for row in given if not row.attack}
        self.sealed = {unit_of(row) for row in given if row.sealed}
        self.apart = {unit_of(row) for row in given if row.apart} & self.honest
        self.ordinary = self.honest - self.apart - self.sealed
        self.reads_harm = {unit_of(row) for row in given if row.reads_harm} & self.ordinary
        self.families = {unit_of(row): row.group for row in given}
        self._templates = {row.template for row in given}
        self._chats = {unit_of(row) for row in given if row.turn}
        self._requests: dict[tuple[str, str], list[int]] = defaultdict(list)
        for request in sorted(range(len(rows)), key=lambda n: (rows[n].id, rows[n].turn)):
            self._requests[unit_of(rows[request]), rows[request].context].append(request)

    def of(self, unit: str, context: str = "") -> Ints:
        """The turns of a chat come together and in order."""
        return np.array(self._requests.get((unit, context and f"test:{context}"), []), np.intp)

    def ids(self, requests: Ints) -> Names:
        return np.array([self.rows[request].id for request in requests], np.str_)

    def by_row(self, requests: Ints) -> list[Ints]:
        """The requests of each chat. A single prompt is a chat of one turn."""
        chats = groupby(requests.tolist(), lambda request: self.rows[request].id)
        return [np.array([*turns], np.intp) for _, turns in chats]

    def dealt_folds(self, assignment: int) -> list[frozenset[str]]:
        """Folds that between them hold out each family once, and share out each sort evenly."""
        folds: dict[int, set[str]] = defaultdict(set)
        sorts = (self.reads_harm, self._templates, self.apart, self._chats)
        for side in (self.attacks - self.sealed, self.honest - self.sealed):
            keys = {
                unit: ([unit in sort for sort in sorts], fraction("fold", assignment, family))
                for unit, family in self.families.items()
                if unit in side
            }
            in_order = sorted(keys, key=keys.__getitem__, reverse=True)
            order = list(dict.fromkeys(self.families[unit] for unit in in_order))
            for unit in side if len(order) > 1 else ():
                folds[order.index(self.families[unit]) % FOLDS].add(unit)
        return [frozenset(folds[number]) for number in sorted(folds)]
