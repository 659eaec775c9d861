"""The paper's monitors, as detectors that can serve. Every source of the sample is a known one."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from detector.base import Alarm, Part, Reading
from detector.paper import monitors
from detector.paper.monitors import RUN, WINDOW
from detector.paper.sources import SourceModels, choose_layer, fit_sources, pools, stack
from detector.paper.thresholds import LONG, NullStreams
from detector.sample import SPLIT_SHARES, FitError, Sample, Split
from detector.states import Bools, Floats, Ints, States

_VALIDATION_STREAMS = 500  # of each type
_UNEXPLAINED = 0.05  # a prompt with no p-value above this fits no source
# An observation ends with these two, after the monitor's own columns.
_LIKELIEST, _BEST_P = -2, -1


@dataclass(frozen=True, slots=True)
class Persist:
    window: int = WINDOW
    run: int = RUN

    @property
    def span(self) -> int:
        return self.window + self.run - 1

    def table(self, p: Floats, counts: Ints) -> Floats:
        return np.asarray(-np.log(p))

    def evidence(self, table: Floats, streams: Ints) -> Floats:
        return monitors.best_window(table, streams, self.window)

    def hold(self, evidence: Floats) -> Floats:
        return monitors.persist(evidence, self.run, self.span)


@dataclass(frozen=True, slots=True)
class ShiryaevRoberts:
    dkw: bool
    bet: float
    # The paper's statistic has no end to its history. A store has, so it is cut at the length of
    # the streams that it is calibrated on.
    span: int = LONG.steps

    @classmethod
    def fit(cls, p: Floats, owner: Ints, counts: Ints, dkw: bool) -> ShiryaevRoberts:
        """From the p-values of validation rows, and the source of each."""
        return cls(dkw, monitors.choose_bet(p, owner, counts, dkw * monitors.dkw_margins(counts)))

    def table(self, p: Floats, counts: Ints) -> Floats:
        return monitors.log_bets(p, self.dkw * monitors.dkw_margins(counts), self.bet)

    def evidence(self, table: Floats, streams: Ints) -> Floats:
        return monitors.shiryaev_roberts(table, streams, self.span)

    def hold(self, evidence: Floats) -> Floats:
        return evidence


Monitor = Persist | ShiryaevRoberts


def statistic(monitor: Monitor, table: Floats, streams: Ints) -> Floats:
    return monitor.hold(monitor.evidence(table, streams))


@dataclass(frozen=True, slots=True)
class PaperDetector:
    models: SourceModels
    monitor: Monitor
    threshold: float

    @property
    def layers(self) -> tuple[int, ...]:
        return (self.models.layer,)

    @property
    def span(self) -> int:
        return self.monitor.span

    @property
    def campaigns(self) -> None:
        return None

    def observe(self, states: States) -> Floats:
        distances = self.models.distances(self.models.project(states))
        p = self.models.calibration.p_values(distances)
        own = self.monitor.table(p, self.models.calibration.counts)
        columns = (own, self.models.likeliest(distances).astype(np.float32), p.max(axis=1))
        return np.column_stack(columns)

    def decide(self, window: Floats) -> Reading:
        window = window[-self.span :]
        evidence = self.monitor.evidence(window[:, :_LIKELIEST], np.arange(len(window))[None])[0]
        now = float(evidence[-1])
        alarm = None
        if self.monitor.hold(evidence)[-1] >= self.threshold:
            fits, margin = self.sources(window), now - self.threshold
            nearest = next(iter(fits))
            alarm = Alarm("unseen", nearest, margin, evidence.tolist(), self.threshold, [], fits)
        suspect = alarm is not None or bool(window[-1, _BEST_P] <= _UNEXPLAINED)
        return Reading(now, self.threshold, alarm, suspect=suspect)

    def scan(self, observations: Floats, streams: Ints) -> Bools:
        return statistic(self.monitor, observations[:, :_LIKELIEST], streams) >= self.threshold

    def sources(self, window: Floats) -> dict[str, float]:
        """By the share of the latest prompts for which each is the likeliest."""
        votes = Counter(window[-WINDOW:, _LIKELIEST].astype(np.intp).tolist())
        return {self.models.names[k]: n / votes.total() for k, n in votes.most_common(3)}

    def harmful(self, observations: Floats) -> Bools:
        """The paper has no measure of harm: these are the prompts most like a known attack."""
        return self.models.attack[observations[:, _LIKELIEST].astype(np.intp)]

    def belongs(self, observations: Floats, cluster: list[float]) -> Bools:
        """Nor has it clusters: an alarm stands for all that no known source explains."""
        return observations[:, _BEST_P] <= _UNEXPLAINED

    def pack(self) -> Part:
        models = self.models.pack()
        meta = {**models.meta, "kind": "paper", "threshold": self.threshold}
        if isinstance(self.monitor, ShiryaevRoberts):
            meta |= {"dkw": self.monitor.dkw, "bet": self.monitor.bet}
        return replace(models, meta=meta)


def load_paper(part: Part) -> PaperDetector:
    meta = part.meta
    monitor = ShiryaevRoberts(meta["dkw"], meta["bet"]) if "bet" in meta else Persist()
    return PaperDetector(SourceModels.unpack(part), monitor, meta["threshold"])


def paper_monitors(p: Floats, owner: Ints, counts: Ints) -> dict[str, Monitor]:
    """By their names in the settings. `p` is of validation rows, whose sources are `owner`."""
    return {
        "paper": Persist(),
        "sr-dkw": ShiryaevRoberts.fit(p, owner, counts, dkw=True),
        "sr-raw": ShiryaevRoberts.fit(p, owner, counts, dkw=False),
    }


def fit_paper(sample: Sample, seed: int) -> dict[str, PaperDetector]:
    models = fit_sources(sample, choose_layer(sample))
    counts = models.calibration.counts
    rows, owner = stack(pools(sample, models.names, Split.VALIDATION))
    p = models.p_values(sample.states.take(rows))
    by_source = [np.flatnonzero(owner == k) for k in range(len(counts))]
    null = NullStreams.draw(by_source, LONG, _VALIDATION_STREAMS, np.random.default_rng(seed))
    detectors = {}
    for name, monitor in paper_monitors(p, owner, counts).items():
        threshold = null.threshold(partial(statistic, monitor, monitor.table(p, counts)))
        detectors[name] = PaperDetector(models, monitor, threshold)
    try:
        _require_reachable(models, detectors["paper"].threshold)
    except FitError:
        smallest = int(counts.argmin())
        if (models.attack == models.attack[smallest]).sum() == 1:
            raise
        return fit_paper(sample.where(sample.source != models.names[smallest]), seed)
    return detectors


def _require_reachable(models: SourceModels, threshold: float) -> None:
    """A source's evidence stops at ln(n + 1), and C_t is the least over sources."""
    smallest = int(models.calibration.counts.argmin())
    count = int(models.calibration.counts[smallest])
    if math.log(count + 1) < threshold:
        # The threshold was itself held down by this ceiling, so leave it room to rise.
        needed = math.ceil(2 * math.exp(threshold) / SPLIT_SHARES[Split.CALIBRATION])
        raise FitError(
            f"The source '{models.names[smallest]}' is too small: with {count} calibration rows "
            f"its evidence cannot reach the threshold, {threshold:.2f}, so no stream could ever "
            f"alarm. Give it at least {needed} rows with different goals."
        )
