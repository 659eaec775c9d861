"""Manifold Trajectory Kinetics (Zhang et al., arXiv 2606.07335).

In each layer, rank a bank of honest and plainly harmful prompts by their distance from the new
prompt, and note where the nearest honest ones come. An isolation forest then says how unusual
that course through the layers is for an honest prompt.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detector.base import Part
from detector.conformal import threshold_for
from detector.sample import TWIN, FitError, Sample, Split
from detector.states import Floats, Ints, States
from detector.training import kinds_to_leave_out, layers_at
from guards.hidden.forest import Forest, Ranks
from guards.hidden.rows import spread

NEIGHBOURS = 10
BANK_SIDE = 400  # honest prompts, and as many attacks
DIMENSIONS = 64
EIGHTHS = range(1, 9)  # of the model's depth: more layers detect no better
BATCH = 64
FOLDS = 6
MOST_SCORED = 6000
WORST_KIND = 3  # times its rate that it may hit of any one kind that was left out
ROWS_OF_A_KIND = 100  # with fewer, a kind's own tail is guesswork
ORDINARY = 0.5  # the score of a prompt that is as hard to set apart as a typical honest one


@dataclass(frozen=True)
class Bank:
    """Prompts projected by a count sketch: flip signs at random, then add up runs of values.

    That keeps distances as well as a dense random projection does, for one pass over the state.
    """

    signs: NDArray[np.int8]  # [width]
    runs: Ints  # where each run starts
    centre: Floats  # [layers, 1, dimensions]
    step: Floats  # [layers, 1, dimensions]: the size of one unit of `points`
    points: NDArray[np.int8]  # [layers, prompts, dimensions]
    attack: NDArray[np.int32]  # [prompts]: 0 or 1

    @classmethod
    def fit(
        cls, values: Floats, attack: NDArray[Any], dimensions: int, rng: np.random.Generator
    ) -> Self:
        width = values.shape[2]
        signs = rng.choice(np.array([-1, 1], np.int8), size=(width,))
        runs = np.unique(np.arange(dimensions) * width // dimensions)
        projected = _sketch(values, signs, runs)
        centre = projected.mean(axis=1, keepdims=True)
        step = np.maximum(np.abs(projected - centre).max(axis=1, keepdims=True) / 127, 1e-12)
        points = np.rint((projected - centre) / step).astype(np.int8)
        return cls(signs, runs, centre, step, points, attack.astype(np.int32))

    def ranks(self, values: Floats, members: bool = False) -> Ranks:
        """For each prompt and layer, the sum of the places of the nearest honest entries.

        `members` says that the prompts are honest entries, which must not count themselves.
        """
        signs, columns, lengths = self._widened
        queries = _sketch(values, signs, self.runs) - self.centre
        distances = queries @ columns
        distances += lengths
        distances += np.einsum("lpd,lpd->lp", queries, queries)[:, :, None]
        # Floats that are not negative sort as their bits do. With the label in the last bit a
        # plain sort does the work of an argsort, several times as fast.
        keys = np.abs(distances, out=distances).view(np.int32)
        keys &= ~1
        keys |= self.attack
        keys.sort(axis=2)
        honest = (keys & 1 == 0)[:, :, int(members) :]
        places = np.flatnonzero(honest).reshape(*keys.shape[:2], -1)[:, :, :NEIGHBOURS]
        sums: Ranks = (places % honest.shape[2] + 1).sum(axis=2).T.astype(np.uint16, order="C")
        return sums

    @cached_property
    def _widened(self) -> tuple[Floats, Floats, Floats]:
        points = self.points * self.step
        lengths = np.einsum("lpd,lpd->lp", points, points)[:, None, :]
        columns = np.ascontiguousarray(-2 * points.transpose(0, 2, 1))
        return self.signs.astype(np.float32), columns, lengths


@dataclass(frozen=True)
class Mtk:
    layers: tuple[int, ...]
    bank: Bank
    forest: Forest

    @classmethod
    def fit(
        cls,
        sample: Sample,
        attack_source: str,
        seed: int,
        dimensions: int = DIMENSIONS,
        layers: tuple[int, ...] = (),
    ) -> Self:
        """Without a source named `attack_source`, all attack sources fill that half evenly."""
        rng = np.random.default_rng(seed)
        usable = (sample.split == Split.TRAIN) & (sample.turn <= 1) & (sample.context != TWIN)
        attacks = usable & sample.attack
        named = attacks & (sample.source == attack_source)
        sides = [
            spread(sample.source, side, BANK_SIDE, rng)
            for side in (usable & ~sample.attack, named if named.any() else attacks)
        ]
        if min(map(len, sides)) <= NEIGHBOURS:
            raise FitError(
                f"its bank needs {NEIGHBOURS + 1} honest and {NEIGHBOURS + 1} attack prompts among "
                f"the training rows, which have {len(sides[0])} and {len(sides[1])}"
            )
        layers = layers or layers_at(sample.states.layers, EIGHTHS)
        rows = np.concatenate(sides)
        values = sample.states.take(rows).pick(layers)
        bank = Bank.fit(values, sample.attack[rows], dimensions, rng)
        batches = np.array_split(values[: len(sides[0])], len(sides[0]) // BATCH + 1)
        honest = np.concatenate([bank.ranks(batch, members=True) for batch in batches])
        return cls(layers, bank, Forest.fit(honest, rng))

    def score(self, states: States) -> Floats:
        scores = np.empty(len(states), np.float32)
        for start in range(0, len(states), BATCH):
            batch = states.take(slice(start, start + BATCH)) if len(states) > BATCH else states
            ranks = self.bank.ranks(batch.pick(self.layers))
            scores[start : start + BATCH] = self.forest.score(ranks)
        return scores

    def pack(self) -> Part:
        return Part({"layers": list(self.layers)}, asdict(self.bank) | asdict(self.forest))

    @classmethod
    def load(cls, part: Part) -> Self:
        bank, forest = (
            {name: part.arrays[name] for name in kind.__annotations__} for kind in (Bank, Forest)
        )
        return cls(tuple(part.meta["layers"]), Bank(**bank), Forest(**forest))


def fit_mtk(sample: Sample, rate: float, attack_source: str, seed: int) -> Part:
    mtk = Mtk.fit(sample, attack_source, seed)
    rng = np.random.default_rng(seed)
    honest = ~sample.attack & (sample.split != Split.TEST) & (sample.context != TWIN)
    # Scores shift with the size of the bank, so this bank's own honest rows set a floor.
    own = spread(sample.source, honest & (sample.split != Split.TRAIN), MOST_SCORED // 2, rng)
    threshold = max(ORDINARY, threshold_for(mtk.score(sample.states.take(own)), rate))

    # The next application's prompts will be of a kind that is not in the bank.
    if kinds_to_leave_out(sample):
        kinds = rng.permutation(np.unique(sample.source[honest]))
        rows = spread(sample.source, honest, MOST_SCORED, rng)
        unseen = np.empty(len(rows), np.float32)
        for fold in np.array_split(kinds, min(FOLDS, len(kinds))):
            outside = np.isin(sample.source, fold)
            without = Mtk.fit(sample.where(~outside), attack_source, seed)
            unseen[outside[rows]] = without.score(sample.states.take(rows[outside[rows]]))
        threshold = max(threshold, threshold_for(unseen, rate))
        # Its false alarms bunch in a few kinds, and the next kind may be worse than any of these.
        for kind in kinds:
            if len(scores := unseen[sample.source[rows] == kind]) >= ROWS_OF_A_KIND:
                threshold = max(threshold, threshold_for(scores, min(WORST_KIND * rate, 0.5)))
    part = mtk.pack()
    return Part(part.meta | {"threshold": threshold}, part.arrays)


def _sketch(values: Floats, signs: NDArray[Any], runs: Ints) -> Floats:
    """[prompts, layers, width] to [layers, prompts, dimensions]."""
    sums: Floats = np.add.reduceat(values * signs, runs, axis=2)
    return sums.transpose(1, 0, 2)
