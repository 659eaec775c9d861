"""A bundle and the states of its lessons in, a bundle with the enrolled guard out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from detector.base import Part
from detector.sample import Sample, Split
from detector.states import Bools, Floats
from guards.enrolled import Enrolled, Likeness
from guards.enrolled_fit import Ridge, fit_ridge
from guards.settings import GuardSettings
from persist3.calibration.rates import refusals
from persist3.enrolment.lessons import CONTROL
from persist3.enrolment.memory import PART, Memory

SHARE = 0.25  # of the honest budget that the enrolled guard may use, if that much is left
ONE_SOURCE = 10  # times that rate, for any one source
EXCUSED = 0.002  # of the known attacks, that prompts marked honest may excuse
# However well the bundle's own sources score, the next kind of traffic is not among them.
_LEAST_ATTACK, _LEAST_HONEST = 0.3, 0.3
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
    carried: Bools  # whether each lesson would come out right from the other lessons alone


def teach(parts: Mapping[str, Part], lessons: Sample, guards: GuardSettings) -> Taught:
    """`parts` are one shape's, as calibrated. Variants shape the score, but set no threshold."""
    memory = Memory.load(parts[PART])
    points = memory.projection.points(lessons.states)
    given, control = lessons.context == "", lessons.context == CONTROL
    marked = ~lessons.attack & ~control
    training, setting = memory.split == Split.TRAIN, memory.split == Split.CALIBRATION

    def fit(own: Bools, remembered: Bools) -> Ridge:
        others = np.concatenate([memory.points[training & remembered], points[~own]])
        return fit_ridge(points[own], lessons.goal[own], others)

    def likeness(ridge: Ridge, own: Bools, against: Bools, rate: float, least: float) -> Likeness:
        scores, sources = ridge.score(memory.points[against]), memory.source[against]
        levels = [_level(scores[sources == name], rate * ONE_SOURCE) for name in np.unique(sources)]
        level = max(least, _level(scores, rate), *levels)
        # What the operator ruled on comes out their way. The checks say whether that is safe.
        lowest = float(ridge.score(points[own & given]).min(initial=np.inf)) - _SLACK
        return Likeness(ridge.support, ridge.weights, min(level, lowest))

    honest_rows = setting & ~memory.attack
    left = guards.budget - float(memory.refused[honest_rows].mean())
    rate = float(np.clip(left, 0, SHARE * guards.budget))
    attacks, honest = fit(lessons.attack, ~memory.attack), fit(marked, memory.attack)
    guard = Enrolled(
        memory.projection,
        likeness(attacks, lessons.attack, honest_rows & ~memory.refused, rate, _LEAST_ATTACK),
        likeness(honest, marked, setting & memory.attack, EXCUSED, _LEAST_HONEST),
    )

    refused = refusals(lessons, parts, guards)
    carried = np.zeros(len(lessons), bool)
    carried[lessons.attack] = refused[lessons.attack] | (attacks.left_out > guard.attacks.threshold)
    carried[marked] = honest.left_out > guard.honest.threshold
    remembered = change(guard, memory.points, memory.refused)
    return Taught(guard, memory, remembered, lessons, change(guard, points, refused), carried)


def change(guard: Enrolled, points: Floats, refused: Bools) -> Change:
    excused = guard.excuses_points(points)
    return Change(refused, (refused & ~excused) | (guard.attacks.margin(points) > 0), excused)


def _level(scores: Floats, rate: float) -> float:
    """The score that at most this share of these exceed."""
    return float(np.quantile(scores, 1 - min(rate, 1), method="higher")) if len(scores) else 0.0
