"""A bundle and the states of its lessons in, a bundle with the enrolled guard out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.sample import Sample, Split
from detector.states import Bools, Floats
from guards.hidden.enrolled import Enrolled, Likeness
from guards.hidden.enrolled_fit import Ridge, fit_ridge
from guards.settings import GuardSettings
from persist3.fitting.lessons import CONTROL
from persist3.fitting.memory import PART, Memory
from persist3.fitting.rates import refusals

SHARE = 0.25  # of the honest budget that the enrolled guard may use, if that much is left
ONE_SOURCE = 6  # times that rate, for any one source
EXCUSED = 0.002  # of the known attacks, that prompts marked honest may excuse
# However well the bundle's own sources score, the next kind of traffic is not among them.
_LEAST_ATTACK, _LEAST_HONEST = 0.2, 0.35
_NEVER_BELOW = 0.15
_SLACK = 1e-2  # states differ a little from one reading to the next


@dataclass(frozen=True, slots=True)
class Change:
    """What the guards did with some prompts before the lessons, and what they do now."""

    before: Bools
    after: Bools
    excused: Bools


@dataclass(frozen=True, slots=True)
class Taught:
    guard: Enrolled
    memory: Memory
    remembered: Change
    lessons: Sample
    learnt: Change
    forecast: Change  # for each lesson, from the other lessons alone

    @property
    def carried(self) -> Bools:
        """Which lessons would come out right without themselves."""
        return np.where(self.lessons.attack, self.forecast.after, self.forecast.excused)


def teach(parts: Mapping[str, Part], lessons: Sample, guards: GuardSettings) -> Taught:
    """`parts` are one shape's, as calibrated. Variants shape the score, but set no threshold."""
    memory = Memory.load(parts[PART])
    points = memory.projection.points(lessons.states)
    given, control = lessons.context == "", lessons.context == CONTROL
    marked = ~lessons.attack & ~control
    refused = refusals(lessons, parts, guards)
    misjudged = given & (refused != lessons.attack)
    training, setting = memory.split == Split.TRAIN, memory.split == Split.CALIBRATION

    def fit(own: Bools, remembered: Bools) -> Ridge:
        return fit_ridge(points, own, lessons.goal, memory.points[training & remembered])

    def likeness(ridge: Ridge, own: Bools, against: Bools, rate: float, least: float) -> Likeness:
        scores, sources = ridge.score(memory.points[against]), memory.source[against]
        levels = [_level(scores[sources == name], rate * ONE_SOURCE) for name in np.unique(sources)]
        level = max(least, _level(scores, rate), *levels)
        # What the operator ruled on comes out their way. The checks say whether that is safe.
        lowest = float(ridge.score(points[own & misjudged]).min(initial=np.inf)) - _SLACK
        return Likeness(ridge.support, ridge.weights, max(min(level, lowest), _NEVER_BELOW))

    honest_rows = setting & ~memory.attack
    left = guards.budget - float(memory.refused[honest_rows].mean())
    rate = float(np.clip(left, 0, SHARE * guards.budget))
    attacks = fit(lessons.attack, ~memory.attack)
    # Against other honest kinds too. Against attacks alone, it would excuse any prompt that is
    # unlike the known ones, as a new attack is.
    other_kinds = ~memory.refused & ~np.isin(memory.source, lessons.source)
    honest = fit(marked, memory.attack | other_kinds)
    least = _LEAST_ATTACK
    if control.any():  # they are few, so go well past the highest
        ordinary = attacks.left_out[control]
        least = max(least, float(ordinary.max() + 2 * ordinary.std()))
    guard = Enrolled(
        memory.projection,
        likeness(attacks, lessons.attack, honest_rows & ~memory.refused, rate, least),
        likeness(honest, marked, setting & memory.attack, EXCUSED, _LEAST_HONEST),
    )

    caught = attacks.left_out > guard.attacks.threshold
    excused = honest.left_out > guard.honest.threshold
    forecast = Change(refused, caught | (refused & ~excused), excused & ~caught)
    remembered = change(guard, memory.points, memory.refused)
    return Taught(guard, memory, remembered, lessons, change(guard, points, refused), forecast)


def change(guard: Enrolled, points: Floats, refused: Bools) -> Change:
    excused = guard.excuses_points(points)
    return Change(refused, (refused & ~excused) | (guard.attacks.margin(points) > 0), excused)


def _level(scores: Floats, rate: float) -> float:
    """The score that at most this share of these exceed."""
    return float(np.quantile(scores, 1 - min(rate, 1), method="higher")) if len(scores) else 0.0
