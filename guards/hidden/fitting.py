"""Fits the guards that read hidden states, and loads them from a bundle's parts."""

from collections.abc import Callable, Mapping

from detector.base import Part
from detector.harm import HarmProbe
from detector.sample import FitError, Sample
from guards.hidden.conversation_monitor import FIRST_TURN, fit_conversation_monitor
from guards.hidden.enrolled import Enrolled
from guards.hidden.fitted import FittedGuard, Scorer
from guards.hidden.mtk import Mtk, fit_mtk
from guards.hidden.probe import fit_probe
from guards.settings import GuardSettings

Parts = Mapping[str, Part]

_LOADERS: dict[str, Callable[[Part], Scorer]] = {
    "mtk": Mtk.load,
    "probe": HarmProbe.load,
    "conversation": HarmProbe.load,
}


def part_name(guard: str) -> str:
    return f"guard.{guard}"


def unfitted(error: FitError) -> Part:
    """Stands in for a guard that has nothing to fit on, and keeps the reason."""
    return Part({"layers": [], "off": str(error)}, {})


def fit_guards(sample: Sample, settings: GuardSettings, seed: int) -> dict[str, Part]:
    fits: dict[str, Callable[[float], Part]] = {
        "mtk": lambda rate: fit_mtk(sample, rate, settings.mtk.attack_source, seed),
        "probe": lambda rate: fit_probe(sample, rate, settings.probe.cascade_rate),
        "conversation": lambda rate: fit_conversation_monitor(sample, rate),
    }
    parts = {}
    for name in (name for name in fits if name in settings.prompt_guards()):
        try:
            parts[part_name(name)] = fits[name](settings.rate_of(name))
        except FitError as error:
            parts[part_name(name)] = unfitted(error)
    return parts


def load_guards(parts: Parts, settings: GuardSettings) -> dict[str, FittedGuard]:
    guards = {}
    off = why_off(parts, settings)
    for name, options in settings.prompt_guards().items():
        if name in _LOADERS and name not in off:
            part = parts[part_name(name)]
            threshold = part.meta["threshold"] if options.threshold is None else options.threshold
            first_turn = FIRST_TURN if name == "conversation" else 0
            guards[name] = FittedGuard(name, _LOADERS[name](part), threshold, first_turn)
    if taught := parts.get(part_name("enrolled")):
        guards["enrolled"] = FittedGuard(
            "enrolled", Enrolled.load(taught), taught.meta["threshold"]
        )
    return guards


def why_off(parts: Parts, settings: GuardSettings) -> dict[str, str]:
    """The guards that are switched on but cannot run, each with the reason."""
    needs_fit = [name for name in settings.prompt_guards() if name in _LOADERS]
    if settings.odd_input.enabled:
        needs_fit.append("odd_input")
    reasons = {}
    for name in needs_fit:
        part = parts.get(part_name(name))
        if part is None:
            reasons[name] = "the bundle lacks it; run `persist3 calibrate` with these settings"
        elif "off" in part.meta:
            reasons[name] = part.meta["off"]
        elif name == "odd_input" and part.meta["model"] != settings.odd_input.model:
            reasons[name] = f"it was calibrated for another model, {part.meta['model']}"
    return reasons
