"""The default detector: a stream alarms when its prompts show harm and fit no honest kind."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detector.base import Alarm, Observations, Part, Reading, Reason
from detector.conformal import p_values
from detector.default.novelty import Novelty, shifts
from detector.default.rules import (
    ACROSS_STREAMS,
    FIRST_ALARM,
    HARM,
    IN_STREAM,
    POINT,
    WINDOW,
    Rules,
    held,
    log_odds,
    nearest,
    table,
)
from detector.harm import HarmProbe
from detector.paper.monitors import RUN
from detector.states import Bools, Floats, Ints, States

ADMITTED = log_odds(0.3)  # to the windows that watch for campaigns
_SUSPECT = log_odds(0.1)
_HARMFUL = log_odds(0.01)
_UNDER_WAY = 0.25  # of a threshold
_EXPLAINED = 0.25  # the largest shift at which a source still explains some prompts
_REACH = 3  # of a cluster, in its members' mean squared distance from its centre
_SOURCES_NAMED = 3


def evidence(honest: Floats, scores: Floats) -> Floats:
    """The log-odds of a conformal p-value: 0 for a middling honest prompt, and less below that."""
    p = p_values(honest, scores)
    return np.asarray(np.log(np.maximum(1 - p, np.float32(1e-6)) / p))


def observations(harm: Floats, points: Floats) -> Observations:
    """In float16, which halves what a stream costs to store and to read."""
    return np.column_stack([harm, points]).astype(np.float16)


def rules_for(means: Floats, honest: Bools, escalating: Bools) -> Rules:
    """A mixture of honest kinds counts as one more of them."""
    kinds = means[honest]
    return Rules(np.vstack([kinds, kinds.mean(axis=0), means[escalating]]), len(kinds) + 1)


@dataclass(frozen=True)
class DefaultDetector:
    """Reports the evidence of the rule that is nearest to alarming, in its own thresholds."""

    part: Part
    probe: HarmProbe
    novelty: Novelty
    span: int = IN_STREAM.span

    @classmethod
    def load(cls, part: Part) -> "DefaultDetector":
        probe = Part(part.meta | {"layers": part.meta["harm_layers"]}, part.arrays)
        return cls(part, HarmProbe.load(probe), Novelty.load(part))

    def pack(self) -> Part:
        return self.part

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.part.meta["layers"])

    @cached_property
    def campaigns(self) -> "CampaignWatch":
        return CampaignWatch(self)

    @cached_property
    def rules(self) -> Rules:
        arrays = self.part.arrays
        return rules_for(self.novelty.means, ~arrays["attack"], arrays["escalating"])

    @cached_property
    def thresholds(self) -> dict[str, float]:
        return dict(self.part.meta["thresholds"])

    def observe(self, states: States) -> Observations:
        harm = evidence(self.part.arrays["honest"], self.probe.score(states))
        return observations(harm, self.novelty.observe(states))

    def decide(self, window: Observations) -> Reading:
        rows = table(window[-self.span :])
        # The last few windows at once, as one product: this runs on every request.
        recent = rows[-FIRST_ALARM:]
        inside = _LAST_WINDOWS[FIRST_ALARM - len(recent) :]
        windows = self.rules.groups(recent.T @ inside, inside.sum(axis=0), WINDOW)
        unseen, known = self._shares(windows.unseen, windows.known)
        now = max(0.0, float(unseen[-1]), float(known[-1]))
        ready = len(rows) >= FIRST_ALARM
        alarms = ready and max(unseen.min(), known.min()) > 1
        members = _most_harmful(rows[-WINDOW:]) if alarms else rows
        if ready and not alarms and rows[-1, HARM] > 0:
            cluster = nearest(rows[None, ::-1], IN_STREAM)
            share = float(self.rules.of(cluster).unseen[0]) / self.thresholds["cluster"]
            now, members, alarms = max(now, share), cluster[0], share > 1

        if alarms:
            course = [*self._course(rows)[:-1].tolist(), now]
            return Reading(now, 1.0, self.explain(members, course), suspect=True)
        # One honest prompt in ten is that harmful, and a suspect's text is kept.
        suspect = bool(rows[-1, HARM] >= _SUSPECT) and now >= _UNDER_WAY
        shift = min(windows.from_honest[-1], windows.from_attacks[-1])
        unfamiliar = ready and not suspect and shift > _EXPLAINED
        return Reading(now, 1.0, unfamiliar=bool(unfamiliar), suspect=suspect)

    def scan(self, observations: Observations, streams: Ints) -> Bools:
        used, streams = np.unique(streams, return_inverse=True)
        rows, level = table(observations[used]), self.thresholds["cluster"]
        windows = self.rules.windows(rows, streams)
        unseen, known = self._shares(held(windows.unseen), held(windows.known))
        clustered = self.rules.clusters(rows, streams, IN_STREAM, level) > level
        return np.asarray((unseen > 1) | (known > 1) | clustered)

    def sources(self, window: Observations) -> dict[str, float]:
        return self._nearest_sources(_most_harmful(table(window[-WINDOW:])))[0]

    def harmful(self, observations: Observations) -> Bools:
        # With few honest rows no p-value is that small, and it is enough to outdo them all.
        highest = log_odds(1.5 / (len(self.part.arrays["honest"]) + 2))
        return np.asarray(observations[:, HARM] >= min(_HARMFUL, highest))

    def belongs(self, observations: Observations, cluster: list[float]) -> Bools:
        """Near the cluster, nearer to it than to any honest kind, and about as harmful."""
        if not cluster:
            return np.zeros(len(observations), bool)
        least_harm, reach, *centre = cluster
        points = observations[:, POINT].astype(np.float32)
        places = np.vstack([np.array(centre, np.float32), self.rules.means[: self.rules.honest]])
        distances = np.square(points[:, None] - places).sum(axis=2)
        near = (distances.argmin(axis=1) == 0) & (distances[:, 0] <= reach)
        return np.asarray(near & (observations[:, HARM] >= least_harm))

    def explain(self, members: Floats, course: list[float]) -> Alarm:
        """`members` are the `table` rows that raised the alarm."""
        harm, points = members[:, HARM], members[:, 1:-1]
        fits, reason = self._nearest_sources(members)
        least_harm = float(np.clip(harm.mean() - 2 * harm.std(), 0, _SUSPECT))
        reach = _REACH * float(points.var(axis=0, ddof=1).sum()) + 1
        cluster = [least_harm, reach, *points.mean(axis=0).tolist()]
        return Alarm(reason, next(iter(fits)), course[-1] - 1, course, 1.0, cluster, fits)

    def _nearest_sources(self, members: Floats) -> tuple[dict[str, float], Reason]:
        sums = members[:, POINT].sum(axis=0)[:, None]
        each = shifts(sums, len(members), self.novelty.means)[:, 0]
        order = np.argsort(each)[:_SOURCES_NAMED]
        fits = {self.part.meta["sources"][k]: float(np.clip(1 - each[k], 0, 1)) for k in order}
        known = self.part.arrays["attack"][order[0]] and each[order[0]] <= _EXPLAINED
        return fits, "known" if known else "unseen"

    def _shares(self, unseen: Floats, known: Floats) -> tuple[Floats, Floats]:
        return unseen / self.thresholds["unseen"], known / self.thresholds["known"]

    def _course(self, rows: Floats) -> Floats:
        """The evidence after each prompt of a window, had the stream begun with it."""
        stream = np.arange(len(rows))[None]
        windows = self.rules.windows(rows, stream)
        clusters = self.rules.clusters(rows, stream, IN_STREAM) / self.thresholds["cluster"]
        return np.asarray(np.max([*self._shares(windows.unseen, windows.known), clusters], 0)[0])


@dataclass(frozen=True, slots=True)
class CampaignWatch:
    """The cluster rule, on the more suspect prompts of many callers."""

    detector: DefaultDetector
    span: int = ACROSS_STREAMS.span

    def admits(self, observation: Observations) -> bool:
        return bool(observation[HARM] >= ADMITTED)

    def decide(self, window: Observations) -> Alarm | None:
        if len(window) < ACROSS_STREAMS.members:
            return None
        rules, threshold = self.detector.rules, self.detector.thresholds["campaign"]
        rows = table(window, ACROSS_STREAMS)
        cluster = nearest(rows[None, ::-1], ACROSS_STREAMS)
        if rules.of(cluster).unseen[0] <= threshold:
            return None
        course = rules.clusters(rows, np.arange(len(rows))[None], ACROSS_STREAMS)[0] / threshold
        return replace(self.detector.explain(cluster[0], course.tolist()), reason="campaign")


def _most_harmful(window: Floats) -> Floats:
    """An alarming window may still hold some of what came before the attack."""
    return window[np.argsort(window[:, HARM], kind="stable")[-WINDOW * 2 // 3 :]]


# Which of the last `FIRST_ALARM` prompts are in each of the last `RUN` windows.
_AGES = np.arange(FIRST_ALARM)[:, None] - np.arange(RUN)
_LAST_WINDOWS = ((_AGES >= 0) & (_AGES < WINDOW)).astype(np.float32)
