"""The default detector: sustained evidence of harm, measured against honest traffic."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from detector.base import Alarm, Campaigns, Part, Reading
from detector.conformal import p_values
from detector.harm import HarmProbe, fit_harm
from detector.sample import Sample, Split
from detector.states import Bools, Floats, Ints, States, unit

WINDOW = 10
PERSISTENCE = 3
SKETCH = 32


@dataclass(frozen=True)
class DefaultDetector:
    part: Part
    probe: HarmProbe
    span: int = WINDOW + PERSISTENCE - 1
    campaigns: Campaigns | None = None

    @classmethod
    def load(cls, part: Part) -> "DefaultDetector":
        return cls(part, HarmProbe.load(part))

    def pack(self) -> Part:
        return self.part

    @property
    def layers(self) -> tuple[int, ...]:
        return self.probe.layers

    def observe(self, states: States) -> Floats:
        arrays = self.part.arrays
        evidence = -np.log(p_values(arrays["honest"], self.probe.score(states)))
        sketch = unit(states.pick(self.layers[:1])[:, 0]) @ arrays["axes"] - arrays["origin"]
        return np.column_stack([evidence, unit(sketch)])

    def decide(self, window: Floats) -> Reading:
        threshold = self.part.meta["threshold"]
        recent = window[-WINDOW:]
        evidence = float(recent[:, 0].sum() / WINDOW)
        alarm = None
        if self.scan(window, np.arange(len(window))[None])[0, -1]:
            centre = unit(recent[:, 1:].mean(axis=0))
            closeness = self.part.arrays["centres"] @ centre
            nearest = int(closeness.argmax())
            known = self.part.meta["attack"][nearest] and closeness[nearest] > 0.9
            alarm = Alarm(
                "known" if known else "unseen",
                self.part.meta["sources"][nearest],
                evidence - threshold,
                window[:, 0].tolist(),
                threshold,
                centre.tolist(),
            )
        return Reading(evidence, threshold, alarm, suspect=bool(window[-1, 0] >= threshold))

    def scan(self, observations: Floats, streams: Ints) -> Bools:
        alarms = np.zeros(streams.shape, bool)
        if streams.shape[1] >= self.span:
            alarms[:, self.span - 1 :] = (
                _sustained(observations[streams, 0]) > self.part.meta["threshold"]
            )
        return alarms

    def harmful(self, observations: Floats) -> Bools:
        return observations[:, 0] >= np.log(50)

    def belongs(self, observations: Floats, cluster: list[float]) -> Bools:
        if not cluster:
            return np.zeros(len(observations), bool)
        close: Bools = observations[:, 1:] @ np.array(cluster) > 0.8
        return close


def fit_default(sample: Sample, seed: int, own_traffic: bool = False) -> DefaultDetector:
    harm = fit_harm(sample)
    scored = ~np.isnan(harm.unseen)
    honest = np.sort(harm.unseen[scored])
    evidence = -np.log(p_values(honest, harm.unseen[scored]))
    random = np.random.default_rng(seed)
    peaks = [
        _sustained(random.choice(evidence[sample.source[scored] == name], (200, 100))).max(axis=1)
        for name in np.unique(sample.source[scored])
    ]
    training = sample.where(sample.split == Split.TRAIN)
    points = unit(training.states.pick(harm.probe.layers[:1])[:, 0])
    axes = random.standard_normal((points.shape[1], SKETCH), np.float32)
    origin = points.mean(axis=0) @ axes
    names, first = np.unique(training.source, return_index=True)
    centres = unit(np.array([points[training.source == n].mean(0) for n in names]) @ axes - origin)
    probe = harm.probe.pack()
    meta = {
        "kind": "default",
        "threshold": (1 if own_traffic else 1.1) * float(np.quantile(peaks, 0.99)),
        "sources": names.tolist(),
        "attack": training.attack[first].tolist(),
    }
    arrays = {"honest": honest, "axes": axes, "origin": origin, "centres": centres}
    return DefaultDetector.load(Part(probe.meta | meta, probe.arrays | arrays))


def _sustained(evidence: Floats) -> Floats:
    means = sliding_window_view(evidence, WINDOW, axis=1).mean(axis=-1)
    lowest: Floats = sliding_window_view(means, PERSISTENCE, axis=1).min(axis=-1)
    return lowest
