"""Teaches a bundle's heads. Confirmed attacks get a head for each label, and prompts marked honest
are negatives for every head."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from detector.default.rule import RULE
from detector.heads.fit import scores_at_levels
from detector.heads.heads import FIRST_TURN, REPLY, Head, Heads
from detector.heads.line import fit_line
from detector.heads.space import Bags
from detector.sample import Sample, Split
from detector.states import Bools, Floats
from guards.hidden.fitting import ENROLLED, SCOPES, threshold_of
from guards.settings import GuardSettings
from persist3.fitting.forms import HARMLESS, TRIED
from persist3.fitting.lessons import CONTROL
from persist3.fitting.memory import Memory

SHARE = 0.2  # of the honest budget, which enrolled heads may use on top of it
# The fit moves from the calibrated heads no further than it must, so these are tried in turn.
DECAYS = (0.02, 0.005, 0.001, 0.0002)
_HELD_LEVEL = 0.98  # of remembered honest rows: a head that learns keeps this quantile in place
_ORDINARY = 0.1  # the p-value that marked prompts are moved to, so that others like them pass too
_NOT_TAUGHT = (*SCOPES, REPLY)  # a ruling on a prompt says nothing of what these read
_FORECAST_FOLDS = 3
STEPS = 1 + _FORECAST_FOLDS


class Change(NamedTuple):
    """Which of some prompts the heads refused before the lessons, and which they refuse now."""

    before: Bools
    after: Bools


@dataclass(frozen=True, slots=True)
class Taught:
    heads: Heads
    memory: Memory
    remembered: Change
    lessons: Sample
    learnt: Change
    harmless: Bools  # the derived entries that should be served
    carried: Bools  # the lessons that come out right when they are left out


class _Line(NamedTuple):
    head: Head
    line: Floats


def teach(
    memory: Memory, lessons: Sample, settings: GuardSettings, step: Callable[[], None]
) -> Taught:
    teacher = _Teacher(memory, lessons, settings)
    before = [_Line(*each) for each in zip(memory.heads.heads, memory.lines, strict=True)]
    after = teacher.learn(before, np.ones(len(lessons), bool))
    step()
    folds = np.array([zlib.crc32(goal.encode()) % _FORECAST_FOLDS for goal in lessons.goal])
    carried = np.zeros(len(lessons), bool)
    for fold in np.unique(folds[lessons.context == ""]):
        others = (folds != fold) | (lessons.context == CONTROL)
        right = teacher.refuses(teacher.learn(before, others)) == lessons.attack
        carried[folds == fold] = right[folds == fold]
        step()
    return Taught(
        memory.heads.with_heads([own.head for own in after]),
        memory,
        Change(teacher.refuses_remembered(before), teacher.refuses_remembered(after)),
        lessons,
        Change(teacher.refuses(before), teacher.refuses(after)),
        teacher.harmless,
        carried,
    )


class _Teacher:
    def __init__(self, memory: Memory, lessons: Sample, settings: GuardSettings) -> None:
        self._memory, self._lessons, self._settings = memory, lessons, settings
        self._bags = Bags.joined([memory.bags, memory.space.bags(lessons.states)])
        self._given = lessons.context == ""
        self._honest = ~memory.attack & (memory.split == Split.TRAIN)
        self._levelling = ~memory.attack & (memory.split == Split.CALIBRATION)
        # Where a lesson's harm lies in what it shares with the others, its twin is not harmless.
        harm = memory.heads.heads[0]
        innocent = harm.evidence(self._scores(harm)) <= RULE.suspect
        derived = np.isin(lessons.context, (CONTROL, HARMLESS, TRIED))
        self.harmless: Bools = derived & innocent
        self._marked = ~lessons.attack & ~derived

    def learn(self, calibrated: list[_Line], usable: Bools) -> list[_Line]:
        lessons = self._lessons
        lines = [
            own if own.head.guard in _NOT_TAUGHT else self._unlearn(own, self._marked & usable)
            for own in calibrated
        ]
        labels = np.unique(lessons.source[lessons.attack & usable]).tolist()
        negative = usable & (self._marked | (self.harmless & (lessons.context != TRIED)))
        for label in labels:
            positive = usable & lessons.attack & (lessons.source == label)
            name = label.removeprefix("confirmed:")
            lines.append(self._new(name, SHARE / len(labels), lines[0], positive, negative))
        return lines

    def refuses(self, lines: list[_Line]) -> Bools:
        refused = np.zeros(len(self._lessons), bool)
        for head in (head for head, _ in lines if head.guard not in _NOT_TAUGHT):
            applies = self._lessons.turn >= FIRST_TURN * (head.guard == "conversation")
            refused |= applies & (self._scores(head) > self._threshold(head))
        return refused

    def refuses_remembered(self, lines: list[_Line]) -> Bools:
        hits = [
            self._remembered(line) > self._threshold(head)
            for head, line in lines
            if head.guard not in ("conversation", *_NOT_TAUGHT)  # the memory has no turns or roles
        ]
        return np.asarray(np.any(hits, axis=0))

    def _unlearn(self, own: _Line, marked: Bools) -> _Line:
        """Move a calibrated head until it finds nothing in the prompts that were marked honest."""
        head, memory = own.head, self._memory
        level = head.threshold(RULE.suspect_rate)
        wanted = marked & self._given
        if not (self._scores(head)[wanted] > level).any():
            return own
        scores, centred = self._remembered(own.line), _lowered(own.line, level)
        caught = memory.attack & (memory.split == Split.TRAIN) & (scores > level)
        held = np.quantile(scores[self._levelling], _HELD_LEVEL)
        for decay in DECAYS:
            line = self._fit(centred, decay, caught, np.zeros_like(marked), marked)
            now = np.quantile(self._remembered(line)[self._levelling], _HELD_LEVEL)
            own = self._with_line(head, _lowered(line, float(now - held)))
            if (self._scores(own.head)[wanted] <= head.threshold(_ORDINARY)).all():
                break
        return own

    def _new(self, name: str, share: float, harm: _Line, positive: Bools, negative: Bools) -> _Line:
        """It starts as the harm head, so that it learns the harm in this form and not the form."""
        budget, nobody = self._settings.budget, np.zeros_like(self._honest)
        for decay in DECAYS:
            line = self._fit(harm.line, decay, nobody, positive, negative)
            honest = self._remembered(line)[self._levelling]
            table = scores_at_levels(honest, self._memory.apart[self._levelling])
            head = self._with_line(Head(name, ENROLLED, share, line, 0, table), line).head
            scores = self._scores(head)
            highest = scores[negative].max(initial=-np.inf)
            rise = max(0, -head.threshold(budget), highest - head.threshold(RULE.suspect_rate))
            head = replace(head, scores=table + np.float32(rise))
            if (scores[positive & self._given] > head.threshold(budget)).all():
                break
        return _Line(head, line)

    def _fit(
        self, prior: Floats, decay: float, caught: Bools, positive: Bools, negative: Bools
    ) -> Floats:
        """`caught` is of remembered rows, and the others of lessons."""
        none_remembered, no_lessons = np.zeros_like(caught), np.zeros_like(positive)
        wanted = np.concatenate([caught, positive])
        sides = [
            np.concatenate([self._honest, no_lessons]),
            np.concatenate([none_remembered, negative]),
        ]
        sides = [side for side in sides if side.any()]
        weights = wanted / max(2 * wanted.sum(), 1) + sum(s / s.sum() for s in sides) / 2 / len(
            sides
        )
        return fit_line(self._bags, wanted, weights.astype(np.float32), decay, prior)

    def _with_line(self, head: Head, line: Floats) -> _Line:
        weights, offset = self._memory.space.widened(line)
        return _Line(replace(head, weights=weights, offset=offset), line)

    def _scores(self, head: Head) -> Floats:
        """Of the lessons, from every stretch, as the proxy will score them."""
        return self._memory.heads.with_heads([head]).highest(self._lessons.states)[:, 0]

    def _remembered(self, line: Floats) -> Floats:
        return np.asarray(self._memory.bags.highest(line[:-1]) + line[-1])

    def _threshold(self, head: Head) -> float:
        return threshold_of(head, self._settings)


def _lowered(line: Floats, by: float) -> Floats:
    return np.append(line[:-1], line[-1] - np.float32(by))
