"""The paper's protocol: leave one source out, over several seeds; and its sweeps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from detector.paper.detector import Persist
from detector.paper.sources import spread_layers
from detector.paper.thresholds import LONG
from detector.sample import Sample, Split
from persist3.evaluation.fold import LENGTHS, TITLES, Fold, Outcome, Statistic
from persist3.evaluation.intervals import Estimate, Tally

LEAST_SOURCES = 3  # one to hold out, and two to switch between

_WINDOWS = (3, 5, 10, 20, 40)
_RUNS = (1, 2, 3, 5, 8)
_DIMENSIONS = (4, 8, 16, 32, 64)
_LAYERS = 10

Outcomes = list[tuple[str, Outcome]]  # with the held-out source of each


@dataclass(frozen=True, slots=True)
class Summary:
    threshold: float  # the mean over folds
    fpr: Estimate
    kk: Estimate
    ku: Estimate
    delay: Estimate | None

    @classmethod
    def of(cls, outcomes: Outcomes) -> Summary:
        fpr, kk, ku, delay = Tally(), Tally(), Tally(), Tally()
        for source, outcome in outcomes:
            for tally, value in ((fpr, outcome.fpr), (kk, outcome.kk), (ku, outcome.ku)):
                tally.add(source, value, outcome.streams)
            if outcome.delay is not None:
                delay.add(source, outcome.delay, round(outcome.ku * outcome.streams))
        threshold = float(np.mean([outcome.threshold for _, outcome in outcomes]))
        return cls(threshold, fpr.bootstrap(), kk.bootstrap(), ku.bootstrap(), _optional(delay))


@dataclass(frozen=True, slots=True)
class Protocol:
    monitors: dict[str, dict[str, Summary]]  # by length of stream, then by monitor
    chosen_layers: dict[str, int]  # how many folds chose each
    separation: dict[str, float]
    r: float | None  # between separation and Persist-3's detection, over sources


def folds(
    samples: dict[int, Sample], streams: int, step: Callable[[], None]
) -> Iterator[tuple[str, Fold]]:
    """`samples` has the same rows under each seed's split."""
    for seed, sample in samples.items():
        for source in np.unique(sample.source[sample.split == Split.TEST]).tolist():
            yield source, Fold(sample, source, seed, streams)
            step()


def run_protocol(all_folds: Iterator[tuple[str, Fold]]) -> Protocol:
    main: dict[str, dict[str, Outcomes]] = {length: defaultdict(list) for length in LENGTHS}
    chosen: Counter[int] = Counter()
    separations = Tally()
    for source, fold in all_folds:
        statistics = fold.statistics(fold.layer) | fold.further_statistics()
        for length, caps in LENGTHS.items():
            for name, statistic in statistics.items():
                main[length][name].append((source, fold.judge(statistic, caps)))
        chosen[fold.layer] += 1
        threshold = main["long"][TITLES["paper"]][-1][1].threshold
        separations.add(source, fold.least_evidence() - threshold, 1)

    monitors = _summaries(main)
    separation = separations.bootstrap().by_source
    detection = monitors["long"][TITLES["paper"]].ku.by_source
    pairs = np.array([[separation[source], detection[source]] for source in separation]).T
    r = float(np.asarray(np.corrcoef(pairs))[0, 1]) if np.ptp(pairs, axis=1).all() else None
    counts = {str(layer): count for layer, count in chosen.most_common()}
    return Protocol(monitors, counts, separation, r)


def run_sweeps(
    all_folds: Iterator[tuple[str, Fold]], layers: Sequence[int]
) -> dict[str, dict[str, dict[str, Summary]]]:
    """On long streams, with the threshold set anew each time: by setting, monitor and value."""
    found: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for source, fold in all_folds:
        for setting, value, statistics in _variants(fold, layers):
            for name, statistic in statistics.items():
                found[setting][name][str(value)].append((source, fold.judge(statistic, LONG)))
    return {setting: _summaries(by_monitor) for setting, by_monitor in found.items()}


def _variants(fold: Fold, layers: Sequence[int]) -> Iterator[tuple[str, int, dict[str, Statistic]]]:
    for window in _WINDOWS:
        yield "Window W", window, {"Persist": fold.statistic(Persist(window=window), fold.layer)}
    for run in _RUNS:
        yield "Persistence L", run, {"Persist": fold.statistic(Persist(run=run), fold.layer)}
    for dimensions in _DIMENSIONS:
        yield "PCA dimensions", dimensions, fold.statistics(fold.layer, dimensions)
    for layer in spread_layers(layers, _LAYERS):
        yield "Layer", layer, fold.statistics(layer)


def _summaries(outcomes: dict[str, dict[str, Outcomes]]) -> dict[str, dict[str, Summary]]:
    return {
        outer: {inner: Summary.of(own) for inner, own in group.items()}
        for outer, group in outcomes.items()
    }


def _optional(tally: Tally) -> Estimate | None:
    return tally.bootstrap() if tally else None
