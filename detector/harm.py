"""How harmful one prompt looks: a linear probe from honest traffic towards the attack sources."""

import math
from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.sample import FitError, Sample, Split
from detector.states import Bools, Floats, Ints, States
from detector.training import (
    band,
    kinds_to_leave_out,
    layers_at,
    summed_covariance,
    training_rows,
    variance_floor,
)

EIGHTHS = (4, 5, 6, 7, 8)  # of the model's depth
# What the probe learns to ignore, beside the spread within a source. These weigh more, since a
# stream of one kind, or under one system prompt, never averages its difference away.
_BETWEEN_KINDS = 3
_SURROUNDINGS = 1.5


@dataclass(frozen=True, slots=True)
class HarmProbe:
    layers: tuple[int, ...]
    weights: Floats  # [width, directions]
    offsets: Floats

    def score(self, states: States) -> Floats:
        """In standard deviations of an honest kind, above the honest mean. The least counts."""
        return np.asarray((band(states, self.layers) @ self.weights - self.offsets).min(axis=1))

    def pack(self) -> Part:
        return Part(
            {"layers": list(self.layers)}, {"weights": self.weights, "offsets": self.offsets}
        )

    @classmethod
    def load(cls, part: Part) -> "HarmProbe":
        return cls(tuple(part.meta["layers"]), part.arrays["weights"], part.arrays["offsets"])


@dataclass(frozen=True, slots=True)
class HarmFit:
    probe: HarmProbe
    # Each entry's score under a probe that never saw its source. NaN for attacks and for TEST.
    # With one honest source there is none to leave out, and its training entries are NaN too.
    unseen: Floats


def fit_harm(sample: Sample, both: bool = False) -> HarmFit:
    """One direction points at the plainly worded attacks, and another at all of them.

    Their sum judges a single prompt best. But each rates some honest kinds high at every prompt,
    which over a stream adds up. These are other kinds for each, so a stream must show `both`.
    """
    layers = layers_at(sample.states.layers, EIGHTHS)
    sources = training_rows(sample)
    vectors = {name: band(sample.states.take(rows), layers) for name, rows in sources.items()}
    attacks = [name for name, rows in sources.items() if sample.attack[rows[0]]]
    kinds = [name for name in sources if name not in attacks]
    if not kinds or not attacks:
        raise FitError(f"There is no source of the kind '{'attack' if kinds else 'benign'}'.")
    discriminant = _Discriminant(
        [vectors[name] for name in kinds],
        [vectors[name] for name in attacks],
        [_moves(sample, sources[name], layers) for name in kinds],
        np.isin(attacks, list(sample.plain)),
        both,
    )
    probe = HarmProbe(layers, *discriminant.solve())

    several = bool(kinds_to_leave_out(sample))
    usable = (sample.split != Split.TEST) & ((sample.split != Split.TRAIN) | several)
    unseen = np.full(len(sample), np.nan, np.float32)
    for kind, name in enumerate(kinds):
        rows = usable & (sample.source == name)
        without = HarmProbe(layers, *discriminant.solve(kind)) if several else probe
        unseen[rows] = without.score(sample.states.take(rows))
    return HarmFit(probe, unseen)


def _moves(sample: Sample, rows: Ints, layers: tuple[int, ...]) -> Floats:
    """How far surroundings, such as a system prompt, moved these entries from the bare prompts."""
    bare = np.flatnonzero((sample.context == "") & (sample.turn == 0))
    given = dict(zip(sample.row[bare].tolist(), bare.tolist(), strict=True))
    derived = [row for row in rows[sample.context[rows] != ""] if sample.row[row] in given]
    pairs = np.array([(row, given[sample.row[row]]) for row in derived], np.intp).reshape(-1, 2)
    moved, unmoved = (band(sample.states.take(side), layers) for side in pairs.T)
    return moved - unmoved


class _Discriminant:
    """Fisher's discriminant. Every source counts the same, whatever its size."""

    def __init__(
        self,
        kinds: list[Floats],
        attacks: list[Floats],
        moves: list[Floats],
        plain: Bools,
        both: bool,
    ) -> None:
        self._plain, self._both = plain, both
        self._kinds, self._kind_means = kinds, np.stack([kind.mean(axis=0) for kind in kinds])
        self._attack_means = np.stack([attack.mean(axis=0) for attack in attacks])
        self._within_kinds = summed_covariance(kinds)
        self._within_attacks = summed_covariance(attacks) / len(attacks)
        scale = math.sqrt(_SURROUNDINGS * len(kinds) / max(sum(map(len, moves)), 1))
        self._moves = [scale * own for own in moves]
        self._surroundings = sum(own.T @ own for own in self._moves)
        # The fewer rows for each dimension, the less their covariance is to be trusted.
        self._ridge = 0.005 + 0.1 * kinds[0].shape[1] / sum(map(len, kinds))

    def solve(self, without: int | None = None) -> tuple[Floats, Floats]:
        """The weights, and the honest mean's scores. One honest kind can be left out."""
        # Imported here: a serving proxy only loads probes.
        from scipy.linalg import cho_factor, cho_solve

        means, within, moved = self._kind_means, self._within_kinds, self._surroundings
        if without is not None:
            means = np.delete(means, without, axis=0)
            within = within - summed_covariance([self._kinds[without]])
            moved = moved - self._moves[without].T @ self._moves[without]
        centre = means.mean(axis=0)
        between = _BETWEEN_KINDS * (means - centre).T @ (means - centre)
        spread = (within + between + moved) / len(means)
        ridge = self._ridge * np.abs(spread.diagonal()) + variance_floor(self._within_kinds)
        spread += self._within_attacks
        spread[np.diag_indices_from(spread)] += ridge

        def standardised(weights: Floats) -> Floats:
            variance = (weights @ within @ weights) / len(means) + (ridge * weights) @ weights
            return np.asarray(weights / np.sqrt(max(variance, 1e-12)), np.float32)

        shifts = self._attack_means - centre
        try:
            factor = cho_factor(spread.T, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            raise FitError("The honest prompts' states hardly differ. Give varied ones.") from None
        directions = cho_solve(factor, shifts.T, check_finite=False)
        shares = [_agreement(shifts @ directions), *([self._plain] if self._plain.any() else [])]
        each = np.stack([standardised(directions @ own) for own in shares], axis=1)
        weights = each if self._both else standardised(each.sum(axis=1))[:, None]
        return weights, centre @ weights


def _agreement(products: Floats) -> Floats:
    """Weigh each attack source by how far its direction agrees with most of the others'.

    A source that differs from honest traffic only in form, such as by its language, would
    otherwise teach the probe that this form is harmful.
    """
    lengths = np.sqrt(np.maximum(products.diagonal(), 1e-12))
    shares: Floats = np.maximum(np.median(products / np.outer(lengths, lengths), axis=1), 1e-3)
    return shares
