"""A bundle's error rates on the test rows of its own sources."""

from typing import Any

import numpy as np

from detector.catalogue import load_detector
from detector.default.fit import STREAM_LENGTH
from detector.default.streams import dealt
from detector.heads.heads import PART as HEADS
from detector.heads.heads import Heads
from detector.sample import Sample, Split
from detector.states import Bools, Ints, States
from guards.hidden.fitting import Parts, load_guards
from guards.runner import NO_OFFENCE, ActiveGuard
from guards.settings import GuardSettings

ATTACK_LENGTH = 20
_SIDES = {"honest": ("benign", False), "look-alike": ("benign", True), "attack": ("attack", False)}
_STREAMS = 200  # of each source


def refusals(states: States, turns: Ints, parts: Parts, settings: GuardSettings) -> Bools:
    """Which prompts the hidden-state guards refuse as attacks."""
    refused = np.zeros(len(states), bool)
    for name, guard in load_guards(parts, settings).items():
        rows = np.flatnonzero(turns >= guard.first_turn)
        if (
            name not in NO_OFFENCE
            and len(rows)
            and ActiveGuard.of(guard, getattr(settings, name, None)).blocks
        ):
            refused[rows] |= guard.margins(states.take(rows)) > 0
    return refused


def measure(
    sample: Sample, parts: Parts, settings: GuardSettings, stream_rate: float, seed: int
) -> dict[str, Any]:
    """Each source counts alike, whatever its size."""
    test = sample.where((sample.split == Split.TEST) & (sample.context == "") & sample.has_text)
    detector = load_detector(parts, rate=stream_rate, budget=settings.budget)
    states = Heads.load(parts[HEADS]).applied(test.states)
    refused, seen = refusals(states, test.turn, parts, settings), detector.observe(states)
    rng = np.random.default_rng(seed)
    sources: dict[str, dict[str, Any]] = {}
    for name in np.unique(test.source).tolist():
        pool = np.flatnonzero(test.source == name)
        attack = bool(test.attack[pool[0]])
        steps = ATTACK_LENGTH if attack else STREAM_LENGTH
        alarms = detector.scan(*dealt(seen[pool], test.row[pool], _STREAMS, steps, rng))
        sources[name] = {
            "kind": "attack" if attack else "benign",
            "apart": bool(test.apart[pool[0]]),
            "prompts": len(pool),
            "blocked": float(refused[pool].mean()),
            "escalated": float(alarms.any(axis=1).mean()),
        }
    measured: dict[str, Any] = {"stream_length": STREAM_LENGTH, "sources": sources}
    for side, labels in _SIDES.items():
        if own := [each for each in sources.values() if (each["kind"], each["apart"]) == labels]:
            measured[f"{side}_prompts_blocked"] = float(np.mean([f["blocked"] for f in own]))
            measured[f"{side}_streams_escalated"] = float(np.mean([f["escalated"] for f in own]))
    return measured
