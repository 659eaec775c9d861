"""Fits the guards that read hidden states, and loads them from a bundle's parts."""

from collections.abc import Callable, Mapping

import numpy as np

from detector import format1
from detector.base import Part
from detector.heads.heads import FIRST_TURN, Head, Heads
from detector.heads.heads import PART as HEADS
from detector.heads.injection import INJECTION
from detector.sample import FitError, Sample
from guards.hidden.fitted import FittedGuard, HeadGuard, ScoreGuard, Scorer
from guards.hidden.format1 import EnrolledAttacks
from guards.hidden.mtk import Mtk, fit_mtk
from guards.hidden.scope import Scope, fetched_texts, latest_request
from guards.settings import GuardSettings

Parts = Mapping[str, Part]

ENROLLED, TOPIC = "enrolled", "topic"
# The guards whose heads read only some of a request. Each has `ScopedSettings`.
SCOPES: dict[str, Scope] = {INJECTION: fetched_texts, TOPIC: latest_request}
# For a guard with a part of its own. Since format 2, all but MTK are heads instead.
_SCORERS: dict[str, Callable[[Part], Scorer]] = {
    "mtk": Mtk.load,
    "probe": format1.Probe.load,
    "conversation": format1.Probe.load,
    ENROLLED: EnrolledAttacks.load,
}


def part_name(guard: str) -> str:
    return f"guard.{guard}"


def unfitted(error: FitError) -> Part:
    """Stands in for a guard that has nothing to fit on, and keeps the reason."""
    return Part({"layers": [], "off": str(error)}, {})


def fit_guards(sample: Sample, settings: GuardSettings, seed: int) -> dict[str, Part]:
    """Those that are not heads."""
    if not settings.mtk.enabled:
        return {}
    try:
        part = fit_mtk(sample, settings.rate_of("mtk"), settings.mtk.attack_source, seed)
    except FitError as error:
        part = unfitted(error)
    return {part_name("mtk"): part}


def load_guards(parts: Parts, settings: GuardSettings) -> dict[str, FittedGuard]:
    heads = Heads.load(parts[HEADS]) if HEADS in parts else None
    sections, off = settings.prompt_guards(), why_off(parts, settings)
    guards: dict[str, FittedGuard] = {}
    names = [name for name in _SCORERS if name in (*sections, ENROLLED) and name not in off]
    for name in names + [name for name in SCOPES if getattr(settings, name).enabled]:
        given = sections[name].threshold if name in sections else None
        first_turn = FIRST_TURN if name == "conversation" else 0
        if heads and (columns := heads.columns(name)):
            own = [heads.heads[column] for column in columns]
            levels = [threshold_of(head, settings) for head in own]
            cascade = [head.threshold(settings.probe.cascade_rate) for head in own]
            guards[name] = HeadGuard(
                name,
                heads.layers,
                first_turn,
                heads,
                columns,
                np.array(levels, np.float32),
                np.array(cascade, np.float32),
                SCOPES.get(name),
            )
        elif part := parts.get(part_name(name)):
            scorer, level = _SCORERS[name](part), part.meta["threshold"] if given is None else given
            passed_on = part.meta.get("gate", -np.inf)  # format 1 calls it so
            guards[name] = ScoreGuard(name, scorer.layers, first_turn, scorer, level, passed_on)
    return guards


def threshold_of(head: Head, settings: GuardSettings) -> float:
    """Follows from the budget when a bundle is loaded, so a new budget needs no new bundle."""
    if head.guard == ENROLLED:
        return head.threshold(settings.budget)
    if head.guard in SCOPES:
        return head.threshold(getattr(settings, head.guard).rate)
    section = settings.prompt_guards().get(head.guard)
    if section is None:
        return float("inf")
    given = section.threshold
    return head.threshold(settings.rate_of(head.guard)) if given is None else given


def why_off(parts: Parts, settings: GuardSettings) -> dict[str, str]:
    """The guards that are switched on but cannot run, each with the reason."""
    needs_fit = [name for name in settings.prompt_guards() if name in _SCORERS]
    if settings.odd_input.enabled:
        needs_fit.append("odd_input")
    reasons = {}
    for name in needs_fit:
        part = parts.get(part_name(name))
        if HEADS in parts and name in ("probe", "conversation"):
            if all(head["guard"] != name for head in parts[HEADS].meta["heads"]):
                reasons[name] = "it needs multi-turn rows, both attacks and honest chats"
        elif part is None:
            reasons[name] = "the bundle lacks it; run `persist3 calibrate` with these settings"
        elif "off" in part.meta:
            reasons[name] = part.meta["off"]
        elif name == "odd_input" and part.meta["model"] != settings.odd_input.model:
            reasons[name] = f"it was calibrated for another model, {part.meta['model']}"
    return reasons
