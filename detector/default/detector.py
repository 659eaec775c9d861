"""The default detector: a stream alarms on harm alone. Novelty only says where that comes from."""

from dataclasses import dataclass, replace

import numpy as np

from detector.base import Alarm, Observations, Part, Reading, Reason
from detector.default.harm import Harm
from detector.default.novelty import Novelty, shifts, with_squares
from detector.default.rule import RULE
from detector.states import Bools, Floats, Ints, States

# An observation is the evidence of a prompt's worst sentences, their marks, and then its point.
EVIDENCE = np.s_[..., : RULE.sentences]
MARK = np.s_[..., RULE.sentences : 2 * RULE.sentences]
POINT = np.s_[..., 2 * RULE.sentences :]

_RECENT = 12  # prompts, from which novelty is judged
_REACH = 3  # of a campaign, in its members' mean squared distance from its centre
_SOURCES_NAMED = 3
_STREAMS_AT_ONCE = 20_000  # steps


def observe(harm: Harm, points: Floats, states: States) -> Observations:
    """In float16, which halves what a stream costs to store and to read."""
    rows = np.zeros((len(points), 2 * RULE.sentences + points.shape[1]), np.float16)
    rows[POINT] = points
    for row, own in enumerate(rows):
        evidence, marks = harm.sentences(states, row)
        own[EVIDENCE][: len(marks)] = evidence
        own[MARK].view(np.uint16)[: len(marks)] = marks
    return rows


def totals(streams: Observations, ends: Ints | None = None) -> Floats:
    """For observations of [streams, steps, size]."""
    return RULE.totals(streams[EVIDENCE].astype(np.float32), streams[MARK].view(np.uint16), ends)


def held_totals(observations: Observations, streams: Ints) -> Floats:
    """At each step of many streams, given as [streams, steps] rows."""
    harm = np.ascontiguousarray(observations[:, : 2 * RULE.sentences], np.float16)
    held = np.zeros(streams.shape, np.float32)
    worth = np.flatnonzero((harm[streams, 0] > RULE.suspect).sum(axis=1) > 1)
    size = _STREAMS_AT_ONCE // streams.shape[1] + 1
    for block in (worth[start : start + size] for start in range(0, len(worth), size)):
        held[block] = RULE.held(totals(harm[streams[block]]))
    return held


@dataclass(frozen=True)
class DefaultDetector:
    part: Part
    harm: Harm
    novelty: Novelty
    threshold: float
    strict: float  # the evidence above which a prompt is `harmful`
    span: int = RULE.span

    @classmethod
    def load(cls, part: Part, harm: Harm, rate: float, budget: float) -> DefaultDetector:
        """`rate` is the share of honest streams that may alarm within 100 requests."""
        peaks = part.arrays.get("peaks", np.zeros(1))
        threshold = max(float(np.quantile(peaks, 1 - rate)), RULE.least_threshold)
        strict = float(-np.log(RULE.strict_budget * budget))
        return cls(part, harm, Novelty.load(part), threshold, strict)

    def pack(self) -> Part:
        return self.part

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(sorted({*self.harm.layers, *self.novelty.layers}))

    @property
    def campaigns(self) -> CampaignRule:
        return CampaignRule(self)

    def observe(self, states: States) -> Observations:
        return observe(self.harm, self.novelty.observe(states), states)

    def decide(self, window: Observations) -> Reading:
        window = window[-self.span :]
        suspects = window[:, 0] > RULE.suspect
        if suspects.any():  # as a rule there is none, and this runs on every request
            ends = np.arange(max(0, len(window) - RULE.hold), len(window))
            latest = totals(window[None], ends)
        else:
            latest = np.zeros((1, 1), np.float32)
        now = float(latest[0, -1])
        if now > self.threshold and RULE.held(latest)[0, -1] > self.threshold:
            alarm = self.explain(window[suspects][-_RECENT:], totals(window[None])[0].tolist())
            return Reading(now, self.threshold, alarm, suspect=bool(suspects[-1]))
        # A suspect's text is kept, so one such prompt by itself is not yet one.
        suspect = bool(suspects[-1]) and now > 1
        unfamiliar = len(window) >= _RECENT and not suspect
        unfamiliar = unfamiliar and bool(self.shifts(window[-_RECENT:]).min() > RULE.explained)
        return Reading(now, self.threshold, unfamiliar=unfamiliar, suspect=suspect)

    def scan(self, observations: Observations, streams: Ints) -> Bools:
        return held_totals(observations, streams) > self.threshold

    def sources(self, window: Observations) -> dict[str, float]:
        suspects = window[window[:, 0] > RULE.suspect]
        return self._nearest_sources((suspects if len(suspects) > 1 else window)[-_RECENT:])[0]

    def harmful(self, observations: Observations) -> Bools:
        return np.asarray(observations[:, 0] > self.strict)

    def belongs(self, observations: Observations, cluster: list[float]) -> Bools:
        points = observations[POINT].astype(np.float32)
        if len(cluster) != points.shape[1] + 1:
            return np.zeros(len(points), bool)
        reach, *centre = cluster
        return np.asarray(np.square(points - np.array(centre, np.float32)).sum(axis=1) <= reach)

    def shifts(self, members: Observations) -> Floats:
        """From each known source."""
        sums = with_squares(members[POINT].astype(np.float32)).sum(axis=0)[:, None]
        return shifts(sums, len(members), self.novelty.means)[:, 0]

    def explain(self, members: Observations, course: list[float]) -> Alarm:
        fits, reason = self._nearest_sources(members)
        margin = course[-1] - self.threshold
        return Alarm(reason, next(iter(fits)), margin, course, self.threshold, [], fits)

    def _nearest_sources(self, members: Observations) -> tuple[dict[str, float], Reason]:
        each = self.shifts(members)
        order = np.argsort(each)[:_SOURCES_NAMED]
        fits = {self.part.meta["sources"][k]: float(np.clip(1 - each[k], 0, 1)) for k in order}
        known = self.part.arrays["attack"][order[0]] and each[order[0]] <= RULE.explained
        return fits, "known" if known else "unseen"


@dataclass(frozen=True, slots=True)
class CampaignRule:
    """Many callers whose prompts are alike, fit no honest source, and are mostly plain harm."""

    detector: DefaultDetector
    span: int = RULE.campaign_window

    def admits(self, observation: Observations) -> bool:
        return bool(observation[0] > RULE.suspect)

    def decide(self, window: Observations) -> Alarm | None:
        if len(window) < RULE.campaign_members:
            return None
        points = window[POINT].astype(np.float32)
        nearest = np.argsort(np.square(points - points[-1]).sum(axis=1))[: RULE.campaign_members]
        members, points = window[nearest], points[nearest]
        added = RULE.steps(members[:, 0].astype(np.float32))
        honest = ~self.detector.part.arrays["attack"]
        plain = (added >= 1).sum() >= RULE.campaign_plain
        if not plain or self.detector.shifts(members)[honest].min() <= RULE.explained:
            return None
        course, needed = added.cumsum().tolist(), float(RULE.campaign_plain)
        return replace(
            self.detector.explain(members, course),
            reason="campaign",
            margin=course[-1] - needed,
            threshold=needed,
            cluster=[_REACH * float(points.var(axis=0).sum()) + 1, *points.mean(axis=0).tolist()],
        )
