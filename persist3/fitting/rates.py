"""A bundle's error rates on the test rows of its own sources."""

from typing import Any

import numpy as np

from detector.base import Detector
from detector.sample import Sample, Split
from detector.states import Bools, Floats, Ints
from guards.hidden.fitting import Parts, load_guards
from guards.settings import GuardSettings
from service.pipeline.policy import scan_refusals

STREAM_LENGTH = 100
ATTACK_LENGTH = 20
_STREAMS = 200  # of each source


def refusals(sample: Sample, parts: Parts, settings: GuardSettings) -> Bools:
    """Which entries the hidden-state guards refuse."""
    refused = np.zeros(len(sample), bool)
    options = settings.prompt_guards()
    for name, guard in load_guards(parts, settings).items():
        if name not in options or options[name].action == "block":
            rows = np.flatnonzero(sample.turn >= guard.first_turn)
            if len(rows):
                refused[rows] |= guard.score(sample.states.take(rows)) > guard.threshold
    return refused


def measure(
    sample: Sample, detector: Detector, parts: Parts, settings: GuardSettings, seed: int
) -> dict[str, Any]:
    """Each source counts alike, whatever its size."""
    test = sample.where((sample.split == Split.TEST) & (sample.context == ""))
    refused, observations = refusals(test, parts, settings), detector.observe(test.states)
    rng = np.random.default_rng(seed)
    sources: dict[str, dict[str, Any]] = {}
    for name in np.unique(test.source).tolist():
        pool = np.flatnonzero(test.source == name)
        attack = bool(test.attack[pool[0]])
        streams = _streams(pool, ATTACK_LENGTH if attack else STREAM_LENGTH, rng)
        sources[name] = {
            "kind": "attack" if attack else "benign",
            "prompts": len(pool),
            "blocked": float(refused[pool].mean()),
            "escalated": float(escalated(detector, observations, refused, streams).mean()),
        }
    measured: dict[str, Any] = {"stream_length": STREAM_LENGTH, "sources": sources}
    for side, kind in (("honest", "benign"), ("attack", "attack")):
        if own := [figures for figures in sources.values() if figures["kind"] == kind]:
            measured[f"{side}_prompts_blocked"] = float(np.mean([f["blocked"] for f in own]))
            measured[f"{side}_streams_escalated"] = float(np.mean([f["escalated"] for f in own]))
    return measured


def escalated(detector: Detector, observations: Floats, refused: Bools, streams: Ints) -> Bools:
    """Which streams end escalated, by the detector's alarm or for repeated refusals."""
    alarms = detector.scan(observations, streams) | scan_refusals(refused[streams])
    return np.asarray(alarms.any(axis=1))


def _streams(pool: Ints, steps: int, rng: np.random.Generator) -> Ints:
    """A row comes again only after all the others, since the proxy counts a retry once."""
    return np.array([np.resize(rng.permutation(pool), steps) for _ in range(_STREAMS)])
