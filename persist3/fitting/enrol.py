"""A whole enrolment: plan the requests, read their states, fit and check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from guards.conversation import Shape
from guards.hidden.fitting import part_name
from persist3.data.rows import Row
from persist3.data.sampling import CONCURRENCY, Loaded, load_for_bundle, notices
from persist3.fitting.bundle import samples_by_shape
from persist3.fitting.checks import faults, overall, source_rates
from persist3.fitting.lessons import distinct, plan_lessons, to_vary
from persist3.fitting.memory import PART
from persist3.fitting.rewriting import rewritten_variants
from persist3.fitting.teach import Taught, teach
from service.errors import SetupError
from service.models.bundle import Bundle
from service.settings import Settings

GUARD = part_name("enrolled")
_AS_CALIBRATED = "as_calibrated"


@dataclass(frozen=True, slots=True)
class Outcome:
    bundle: Bundle
    taught: dict[Shape, Taught]
    faults: list[str]  # the bundle must not serve unless this is empty


def enrol(
    settings: Settings, bundle: Bundle, lessons: Sequence[Row], concurrency: int = CONCURRENCY
) -> Outcome:
    """These lessons replace all that the bundle had, so an erased one is forgotten."""
    if any(PART not in parts for parts in bundle.parts.values()):
        raise SetupError(
            f"The bundle {bundle.id} remembers no rows to check an enrolment on. Make a new one "
            "with `persist3 calibrate`, which also learns the enrolled prompts."
        )
    lessons = distinct(lessons)
    for shape in {row.conversation.shape for row in lessons} - set(bundle.parts):
        notices.print(f"The bundle refuses every {shape} prompt, so those are left out.")
    requests = plan_lessons(lessons, bundle.parts)
    if not requests:
        return Outcome(untaught(bundle), {}, [])
    chats = [row for row in to_vary(lessons) if row.conversation.shape == "chat"]
    requests += rewritten_variants(chats, settings.review.rewriter)
    return fit_lessons(bundle, load_for_bundle(settings, bundle, requests, concurrency), settings)


def fit_lessons(bundle: Bundle, loaded: Loaded, settings: Settings) -> Outcome:
    bundle = untaught(bundle)
    parts, manifest = dict(bundle.parts), bundle.manifest
    taught, found = {}, []
    for shape, lessons in samples_by_shape(loaded, 0).items():
        taught[shape] = own = teach(parts[shape], lessons, settings.guards)
        parts[shape] = parts[shape] | {GUARD: own.guard.pack()}
        prefix = "" if shape == "chat" else f"For {shape} prompts: "
        found += [prefix + fault for fault in faults(own, manifest, settings)]
    if "chat" in taught:
        measured = _measured(manifest.measured, taught["chat"])
        manifest = manifest.model_copy(update={"measured": measured})
    return Outcome(Bundle(manifest, bundle.reference, parts), taught, found)


def untaught(bundle: Bundle) -> Bundle:
    """The bundle as it was calibrated."""
    measured = bundle.manifest.measured
    manifest = bundle.manifest.model_copy(
        update={"measured": measured.get(_AS_CALIBRATED, measured)}
    )
    parts = {
        shape: {name: part for name, part in own.items() if name != GUARD}
        for shape, own in bundle.parts.items()
    }
    return replace(bundle, manifest=manifest, parts=parts)


def _measured(calibrated: dict[str, Any], taught: Taught) -> dict[str, Any]:
    """The calibration's refusal rates, moved by as much as those of the remembered rows moved."""
    rates = source_rates(taught)
    measured = calibrated | {
        _AS_CALIBRATED: calibrated,
        "enrolled_prompts": int((taught.lessons.context == "").sum()),
    }
    for key, attack in (("honest_prompts_blocked", False), ("attack_prompts_blocked", True)):
        if key in calibrated:
            before, after = overall(rates, attack)
            measured[key] = min(max(calibrated[key] + after - before, 0), 1)
    return measured
