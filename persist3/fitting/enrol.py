"""A whole enrolment: plan the requests, read their states, fit and check."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from detector.heads.heads import PART as HEADS
from detector.heads.heads import Heads
from guards.conversation import Shape
from persist3.data.progress import notices, progress
from persist3.data.reading import CONCURRENCY
from persist3.data.rows import Row
from persist3.data.sampling import Loaded, load_for_bundle
from persist3.fitting.bundle import samples_by_shape
from persist3.fitting.checks import faults, overall, source_rates
from persist3.fitting.lessons import distinct, plan_lessons, to_vary
from persist3.fitting.memory import PART, Memory
from persist3.fitting.mtk_lessons import mtk_as_calibrated, mtk_giving_way
from persist3.fitting.plan import as_chats
from persist3.fitting.rewriting import rewritten_variants
from persist3.fitting.teach import STEPS, Taught, teach
from service.errors import SetupError
from service.models.bundle import Bundle
from service.settings import Settings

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
            f"The bundle {bundle.id} is from an earlier release, and has no heads to teach. Make "
            "a new one with `persist3 calibrate`, which also learns the enrolled prompts."
        )
    lessons = distinct(as_chats(lessons) if bundle.token_heads else lessons)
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
    samples = samples_by_shape(loaded, 0)
    with progress("Teaching", STEPS * len(samples)) as step:
        for shape, lessons in samples.items():
            memory = Memory.load(parts[shape][PART])
            taught[shape] = own = teach(memory, lessons, settings.guards, step)
            parts[shape] = parts[shape] | {HEADS: own.heads.pack()}
            parts[shape] |= mtk_giving_way(parts[shape], lessons)
            prefix = "" if shape == "chat" else f"For {shape} prompts: "
            found += [prefix + fault for fault in faults(own, settings.guards.budget)]
    manifest = manifest.model_copy(update={"measured": _measured(manifest.measured, taught)})
    return Outcome(replace(bundle, manifest=manifest, parts=parts), taught, found)


def untaught(bundle: Bundle) -> Bundle:
    """The bundle as it was calibrated. Its memory holds the heads as they were then."""
    measured = bundle.manifest.measured
    manifest = bundle.manifest.model_copy(
        update={"measured": measured.get(_AS_CALIBRATED, measured)}
    )
    parts = {
        shape: own | {HEADS: Heads.load(own[PART]).pack()} | mtk_as_calibrated(own)
        if PART in own
        else own
        for shape, own in bundle.parts.items()
    }
    return replace(bundle, manifest=manifest, parts=parts)


def _measured(calibrated: dict[str, Any], taught: dict[Shape, Taught]) -> dict[str, Any]:
    """The calibration's refusal rates, moved by as much as those of the remembered rows moved."""
    rates = source_rates(taught["chat"]) if "chat" in taught else []
    measured = calibrated | {
        _AS_CALIBRATED: calibrated,
        "enrolled_prompts": sum(int((own.lessons.context == "").sum()) for own in taught.values()),
    }
    for key, attack in (("honest_prompts_blocked", False), ("attack_prompts_blocked", True)):
        if key in calibrated:
            before, after = overall(rates, attack)
            measured[key] = min(max(calibrated[key] + after - before, 0), 1)
    return measured
