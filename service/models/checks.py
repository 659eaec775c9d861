"""A bundle's detector and guards for one shape of prompt, ready to use."""

import hashlib
from dataclasses import dataclass
from typing import get_args

import orjson

from detector.base import Detector, Part
from detector.catalogue import detector_part, load_detector
from detector.states import States, Taps
from guards.conversation import Shape
from guards.runner import ActiveGuard, PromptGuards, halting_guard
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.guard_models import GuardModels
from service.settings import Settings
from service.store.base import window_name


@dataclass(frozen=True, slots=True)
class PromptChecks:
    model: str
    bundle: str  # its id
    window: str  # observations can be compared only under one name
    detector: Detector
    guards: PromptGuards
    taps: Taps
    halting: ActiveGuard | None = None  # the reply head, for a reply whose tokens have scores


def open_checks(
    bundle: Bundle, settings: Settings, models: GuardModels | None = None, policy: str = ""
) -> dict[Shape, PromptChecks]:
    if policy:
        settings = settings.under(policy)
    checks, bundle_id, bundle = {}, bundle.id, bundle.for_policy(policy)
    for shape, parts in bundle.parts.items():
        part = parts.get(detector_part(settings.monitor))
        if part is None:
            raise SetupError(
                f"The bundle has no monitor `{settings.monitor}`: its sources were too few or "
                "too small for it. Choose another, or calibrate with more."
            )
        try:
            rates = settings.streams.false_alarm_rate, settings.guards.budget
            detector = load_detector(parts, settings.monitor, *rates)
            guards = PromptGuards(settings.guards, parts, models)
            halting = halting_guard(settings.guards, bundle.token_heads)
            layers = tuple(sorted({*detector.layers, *guards.layers}))
            # Arrays of the wrong size must fail here, and not on every request.
            detector.decide(detector.observe(_example(bundle)))
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise SetupError(
                f"This release cannot read the parts of the bundle {bundle_id} ({error!r}). "
                "Make a new one with `persist3 calibrate`."
            ) from error
        purpose = f"{shape} {settings.monitor}"
        window = window_name(f"{bundle.manifest.model} {purpose}", _digest(purpose, part))
        checks[shape] = PromptChecks(
            bundle.manifest.model,
            bundle_id,
            window,
            detector,
            guards,
            Taps(layers, bundle.token_heads, reply=halting is not None),
            halting,
        )
    return dict.fromkeys(get_args(Shape), checks["chat"]) if bundle.token_heads else checks


def _example(bundle: Bundle) -> States:
    """The first reference prompt, as though its last token were all of it."""
    states, heads = bundle.reference.take(slice(1)), bundle.token_heads
    return states.with_tokens([heads.token_scores(states, 0)]) if heads else states


def _digest(purpose: str, part: Part) -> str:
    """Of the detector alone, so that a bundle which only adds to the guards resets no window."""
    meta = orjson.dumps(part.meta, option=orjson.OPT_SORT_KEYS | orjson.OPT_SERIALIZE_NUMPY)
    digest = hashlib.sha256(purpose.encode() + meta)
    for name, array in sorted(part.arrays.items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()[:16]
