"""One fold of the paper's protocol: every attack source is known but one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from detector.paper import detector as paper
from detector.paper.baselines import baselines, neighbour_distances
from detector.paper.detector import Monitor, ShiryaevRoberts
from detector.paper.sources import (
    DIMENSIONS,
    SourceModels,
    choose_layer,
    fit_sources,
    pools,
    source_names,
    stack,
)
from detector.paper.thresholds import LONG, SHORT, Caps, NullStreams, single_streams
from detector.sample import Sample, Split
from detector.states import Bools, Floats, Ints

Statistic = Callable[[Ints], Floats]

LENGTHS = {"long": LONG, "short": SHORT}
TITLES = {"paper": "Persist-3", "sr-dkw": "SR-DKW", "sr-raw": "SR-RAW"}
_TESTS_PER_VALIDATION = 1 / 4


@dataclass(frozen=True, slots=True)
class Outcome:
    threshold: float
    streams: int  # of each type
    fpr: float
    kk: float
    ku: float
    delay: float | None  # the mean, where detected; the first new prompt is 1


@dataclass(frozen=True, slots=True)
class _Streams:
    validation: NullStreams
    null: NullStreams
    unknown: Ints


def first_alarms(alarms: Bools) -> Ints:
    """Each stream's first alarming step, or its length if it has none."""
    return np.asarray(np.where(alarms.any(axis=1), alarms.argmax(axis=1), alarms.shape[1]))


class Fold:
    def __init__(self, sample: Sample, held_out: str, seed: int, streams: int) -> None:
        self._known = sample.where((sample.source != held_out) & (sample.split != Split.TEST))
        self._names = source_names(self._known)
        self.layer = choose_layer(self._known)

        validation = pools(sample, self._names, Split.VALIDATION)
        tests = [pool for pool in pools(sample, self._names, Split.TEST) if len(pool)]
        # Streams index these rows alone: validation first, and the held-out source last.
        rows, owner = stack([*validation, *tests, *pools(sample, [held_out], Split.TEST)])
        self._states = sample.states.take(rows)
        self._owner = owner[owner < len(validation)]
        places = [np.flatnonzero(owner == k) for k in range(owner[-1] + 1)]
        self._new = places[-1]

        def draw(caps: Caps) -> _Streams:
            rng, half = np.random.default_rng(seed), caps.steps // 2
            checks = NullStreams.draw(places[: len(validation)], caps, streams, rng)
            known, count = places[len(validation) : -1], round(streams * _TESTS_PER_VALIDATION)
            null = NullStreams.draw(known, caps, count, rng)
            before = single_streams(known, count, half, rng)
            return _Streams(checks, null, np.hstack([before, rng.choice(self._new, before.shape)]))

        self._streams = cache(draw)
        self._fits: dict[tuple[int, int], tuple[SourceModels, Floats]] = {}

    def judge(self, statistic: Statistic, caps: Caps = LONG) -> Outcome:
        """Set the threshold on validation streams, and try it on test streams."""
        streams = self._streams(caps)
        threshold = streams.validation.threshold(statistic)
        single, switching, unknown = (
            first_alarms(statistic(tests) >= threshold)
            for tests in (streams.null.single, streams.null.switching, streams.unknown)
        )
        delays = (
            unknown[(unknown >= caps.steps // 2) & (unknown < caps.steps)] - caps.steps // 2 + 1
        )
        return Outcome(
            threshold=threshold,
            streams=len(unknown),
            fpr=float(np.mean(single < caps.steps)),
            kk=float(np.sum(switching < caps.steps) / len(unknown)),
            ku=len(delays) / len(unknown),
            delay=float(delays.mean()) if len(delays) else None,
        )

    def monitors(self, layer: int, dimensions: int = DIMENSIONS) -> dict[str, Monitor]:
        models, p = self._fit(layer, dimensions)
        found = paper.paper_monitors(p[: len(self._owner)], self._owner, models.calibration.counts)
        return {TITLES[name]: monitor for name, monitor in found.items()}

    def statistic(self, monitor: Monitor, layer: int, dimensions: int = DIMENSIONS) -> Statistic:
        models, p = self._fit(layer, dimensions)
        return partial(paper.statistic, monitor, monitor.table(p, models.calibration.counts))

    def statistics(self, layer: int, dimensions: int = DIMENSIONS) -> dict[str, Statistic]:
        """The paper's three monitors."""
        monitors = self.monitors(layer, dimensions)
        return {name: self.statistic(each, layer, dimensions) for name, each in monitors.items()}

    def further_statistics(self) -> dict[str, Statistic]:
        """The 10-prompt forms and the baselines, at the chosen layer."""
        cut = {
            f"{name}, last 10": self.statistic(ShiryaevRoberts(sr.dkw, sr.bet, 10), self.layer)
            for name, sr in self.monitors(self.layer).items()
            if isinstance(sr, ShiryaevRoberts)
        }
        models, p = self._fit(self.layer, DIMENSIONS)
        training = pools(self._known, self._names, Split.TRAIN)
        banks = [models.project(self._known.states.take(pool)) for pool in training]
        return cut | baselines(p, neighbour_distances(models.project(self._states), banks))

    def least_evidence(self) -> float:
        """The held-out source's mean evidence against the known source that explains it best."""
        p = self._fit(self.layer, DIMENSIONS)[1]
        return float(-np.log(p[self._new]).mean(axis=0).max())

    def _fit(self, layer: int, dimensions: int) -> tuple[SourceModels, Floats]:
        if (layer, dimensions) not in self._fits:
            models = fit_sources(self._known, layer, dimensions)
            self._fits[layer, dimensions] = models, models.p_values(self._states)
        return self._fits[layer, dimensions]
