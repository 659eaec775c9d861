"""How harmful one prompt looks: a linear probe along what the attack sources have in common."""

from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.sample import FitError, Sample, Split
from detector.states import Floats, Ints, States, unit
from detector.training import nearest_layers, summed_covariance, training_rows, variance_floor

DEPTHS = (0.4, 0.5, 0.6, 0.73, 0.87, 1.0)  # of the layers read, as shares of the model's depth
# What the probe learns to ignore, beside the spread within an honest kind. Differences between
# kinds weigh most, since a stream of one kind never averages its difference away.
_BETWEEN_KINDS = 5
_WITHIN_ATTACKS = 0.3


@dataclass(frozen=True, slots=True)
class HarmProbe:
    layers: tuple[int, ...]
    weights: Floats  # [layers, width]
    offset: float

    def score(self, states: States) -> Floats:
        """About 0 for honest prompts, and 1 for the attacks that it was fitted on."""
        values = states.pick(self.layers)
        lengths = np.sqrt(np.vecdot(values, values)) + np.float32(1e-12)
        scores: Floats = (np.vecdot(values, self.weights) / lengths).sum(axis=1)
        return scores - np.float32(self.offset)

    def pack(self) -> Part:
        return Part({"layers": list(self.layers), "offset": self.offset}, {"weights": self.weights})

    @classmethod
    def load(cls, part: Part) -> "HarmProbe":
        return cls(tuple(part.meta["layers"]), part.arrays["weights"], part.meta["offset"])


@dataclass(frozen=True, slots=True)
class HarmFit:
    probe: HarmProbe
    # Each entry's score under a probe that never saw its source. NaN for attacks and for TEST.
    # With one honest source there is none to leave out, and its training entries are NaN too.
    unseen: Floats


def fit_harm(sample: Sample) -> HarmFit:
    """The mean of one discriminant per layer. Their errors differ, so the mean errs less."""
    layers = nearest_layers(sample.states.layers, DEPTHS)
    sources = training_rows(sample).values()
    kinds = [own for own in sources if not sample.attack[own[0]]]
    attacks = [own for own in sources if sample.attack[own[0]]]
    if not kinds or not attacks:
        raise FitError(f"There is no source of the kind '{'attack' if kinds else 'benign'}'.")
    usable = (sample.split != Split.TEST) & ((sample.split != Split.TRAIN) | (len(kinds) > 1))
    scored = [np.flatnonzero(usable & (sample.source == sample.source[own[0]])) for own in kinds]
    unseen = np.full(len(sample), np.nan, np.float32)
    unseen[np.concatenate(scored)] = 0

    weights, offset = [], 0.0
    for layer in layers:

        def vectors(rows: Ints, layer: int = layer) -> Floats:
            return unit(sample.states.take(rows).pick([layer])[:, 0])

        discriminant = _Discriminant(list(map(vectors, kinds)), list(map(vectors, attacks)))
        direction, origin = discriminant.solve()
        weights.append(direction / len(layers))
        offset += origin / len(layers)
        for kind, rows in enumerate(scored):
            direction, origin = discriminant.solve(without=kind if len(kinds) > 1 else None)
            unseen[rows] += (vectors(rows) @ direction - origin) / len(layers)
    return HarmFit(HarmProbe(layers, np.stack(weights), offset), unseen)


class _Discriminant:
    """Fisher's discriminant at one layer. Every source counts the same, whatever its size."""

    def __init__(self, kinds: list[Floats], attacks: list[Floats]) -> None:
        self._kinds = kinds
        self._kind_means = np.stack([kind.mean(axis=0) for kind in kinds])
        self._attack_means = np.stack([attack.mean(axis=0) for attack in attacks])
        self._within_kinds = summed_covariance(kinds)
        self._within_attacks = summed_covariance(attacks) * (_WITHIN_ATTACKS / len(attacks))
        # The fewer rows for each dimension, the less their covariance is to be trusted.
        self._ridge = 0.02 + 0.1 * kinds[0].shape[1] / sum(map(len, kinds))

    def solve(self, without: int | None = None) -> tuple[Floats, float]:
        """The weights, and the honest mean's score. One honest kind can be left out."""
        # Imported here: a serving proxy only loads probes.
        from scipy.linalg import cho_factor, cho_solve

        means, within = self._kind_means, self._within_kinds
        if without is not None:
            means = np.delete(means, without, axis=0)
            within = within - summed_covariance([self._kinds[without]])
        centre = means.mean(axis=0)
        spread = (within + _BETWEEN_KINDS * (means - centre).T @ (means - centre)) / len(means)
        ridge = self._ridge * np.abs(spread.diagonal()) + variance_floor(self._within_kinds)
        spread += self._within_attacks
        spread[np.diag_indices_from(spread)] += ridge

        shifts = self._attack_means - centre
        factor = cho_factor(spread.T, overwrite_a=True, check_finite=False)
        directions = cho_solve(factor, shifts.T, check_finite=False)
        products = shifts @ directions
        shares = _shares(products)
        weights = directions @ shares / max(shares @ products @ shares, 1e-12)
        return weights.astype(np.float32), float(centre @ weights)


def _shares(products: Floats) -> Floats:
    """Weigh each attack source by how far its direction agrees with most of the others'.

    A source that differs from honest traffic only in form, such as by its language, would
    otherwise teach the probe that this form is harmful.
    """
    lengths = np.sqrt(np.maximum(products.diagonal(), 1e-12))
    agreement = np.maximum(np.median(products / np.outer(lengths, lengths), axis=1), 1e-3) ** 2
    shares: Floats = agreement / agreement.sum()
    return shares
