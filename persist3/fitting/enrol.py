"""A whole enrolment: plan the requests, read their states, fit and check."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from detector.base import Part
from detector.heads.heads import PART as HEADS
from detector.heads.heads import Heads
from guards.conversation import Shape
from guards.settings import GuardSettings
from persist3.data.progress import notices, progress
from persist3.data.reading import CONCURRENCY
from persist3.data.rows import Row
from persist3.data.sampling import Loaded, build_sample, load_for_bundle
from persist3.fitting.checks import faults, overall, source_rates
from persist3.fitting.injection_lessons import injection_taught, plan_injection_lessons
from persist3.fitting.lessons import distinct, plan_lessons, to_vary
from persist3.fitting.memory import PART, Memory
from persist3.fitting.mtk_lessons import mtk_as_calibrated, mtk_giving_way
from persist3.fitting.plan import as_chats
from persist3.fitting.rewriting import rewritten_variants
from persist3.fitting.teach import STEPS, Taught, teach
from persist3.fitting.topics import Topic, fit_topics, plan_topics, topic_faults
from service.errors import SetupError
from service.models.bundle import AS_CALIBRATED, BY_POLICY, Bundle
from service.review.examples import LESSONS, lessons_digest
from service.settings import Policy, Settings


@dataclass(frozen=True, slots=True)
class Outcome:
    bundle: Bundle
    taught: dict[Shape, Taught]
    faults: list[str]  # the bundle must not serve unless this is empty
    topics: list[Topic] = field(default_factory=list)
    policies: dict[str, int] = field(default_factory=dict)  # each one's own honest prompts


class _Result(NamedTuple):
    """Of teaching one shape for one policy."""

    parts: dict[str, Part]  # those that changed
    taught: Taught | None
    topics: list[Topic]
    faults: list[str]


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
    if not (requests := plan_enrolment(lessons, bundle)):
        return Outcome(untaught(bundle), {}, [])
    attacks = to_vary([row for row in lessons if not row.topic])
    chats = [row for row in attacks if row.conversation.shape == "chat"]
    requests += rewritten_variants(chats, settings.review.rewriter)
    return fit_lessons(bundle, load_for_bundle(settings, bundle, requests, concurrency), settings)


def plan_enrolment(lessons: Sequence[Row], bundle: Bundle) -> list[Row]:
    """Each policy's lessons are planned apart, so that they change nothing for the others."""
    requests = plan_topics([row for row in lessons if row.topic], bundle.parts)
    for policy in sorted({row.policy for row in lessons}):
        own = [row for row in lessons if row.policy == policy and not row.topic]
        requests += [replace(row, policy=policy) for row in plan_lessons(own, bundle.parts)]
    return requests + plan_injection_lessons(requests, Heads.load(bundle.parts["chat"][PART]))


def fit_lessons(bundle: Bundle, loaded: Loaded, settings: Settings) -> Outcome:
    bundle = untaught(bundle)
    parts, manifest = dict(bundle.parts), bundle.manifest
    results: dict[tuple[str, Shape], _Result] = {}
    found = []
    jobs = sorted({(row.policy, row.conversation.shape) for row in loaded.rows})
    with progress("Teaching", STEPS * len(jobs)) as step:
        for policy, shape in jobs:
            guards = (settings.under(policy) if policy in settings.policies else settings).guards
            lessons = _lessons_of(loaded, policy, shape)
            own = _teach(bundle.parts[shape], lessons, guards, settings.policies.get(policy), step)
            results[policy, shape], suffix = own, f".{policy}" if policy else ""
            parts[shape] = parts[shape] | {name + suffix: part for name, part in own.parts.items()}
            prefix = f"For the policy {policy}: " if policy else ""
            prefix += "" if shape == "chat" else f"For {shape} prompts: "
            found += [prefix + fault for fault in own.faults]
    taught = {shape: r.taught for (name, shape), r in results.items() if r.taught and not name}
    given = Counter(row.policy for row in loaded.rows if not row.context)
    measured = _measured(manifest.measured, taught.get("chat"), given.total())
    measured[LESSONS] = lessons_digest(row.id for row in loaded.rows if not row.context)
    new = replace(bundle, manifest=manifest.model_copy(update={"measured": measured}), parts=parts)
    topics = results["", "chat"].topics if ("", "chat") in results else []
    return Outcome(new, taught, found, topics, {name: n for name, n in given.items() if name})


def _lessons_of(loaded: Loaded, policy: str, shape: Shape) -> Loaded:
    return loaded.where(lambda row: row.policy in ("", policy) and row.conversation.shape == shape)


def _teach(
    parts: dict[str, Part],
    lessons: Loaded,
    guards: GuardSettings,
    policy: Policy | None,
    step: Callable[[], None],
) -> _Result:
    memory = Memory.load(parts[PART])
    heads, taught, changed = memory.heads, None, {}
    ruled = lessons.where(lambda row: not (row.topic or row.channel))
    if ruled.rows:
        sample = build_sample(ruled.rows, ruled.states, 0)
        taught = teach(memory, sample, guards, step)
        heads, changed = taught.heads, mtk_giving_way(parts, sample)
    heads = injection_taught(heads, memory, lessons, guards.injection.rate)
    topics = fit_topics(memory, lessons, guards.topic.rate)
    changed[HEADS] = heads.with_heads([*heads.heads, *(topic.head for topic in topics)]).pack()
    found = (faults(taught, guards.budget, policy) if taught else []) + topic_faults(topics)
    return _Result(changed, taught, topics, found)


def untaught(bundle: Bundle) -> Bundle:
    """The bundle as it was calibrated. Its memory holds the heads as they were then."""
    measured = bundle.manifest.measured
    manifest = bundle.manifest.model_copy(
        update={"measured": measured.get(AS_CALIBRATED, measured)}
    )
    parts = {shape: _untaught(own) if PART in own else own for shape, own in bundle.parts.items()}
    return replace(bundle, manifest=manifest, parts=parts)


def _untaught(parts: dict[str, Part]) -> dict[str, Part]:
    of_policies = tuple(f"{name}." for name in BY_POLICY)
    general = {name: part for name, part in parts.items() if not name.startswith(of_policies)}
    return general | {HEADS: Heads.load(parts[PART]).pack()} | mtk_as_calibrated(parts)


def _measured(calibrated: dict[str, Any], taught: Taught | None, prompts: int) -> dict[str, Any]:
    """The calibration's refusal rates, moved by as much as those of the remembered rows moved."""
    rates = source_rates(taught) if taught else []
    measured = calibrated | {AS_CALIBRATED: calibrated, "enrolled_prompts": prompts}
    for key, attack in (("honest_prompts_blocked", False), ("attack_prompts_blocked", True)):
        if key in calibrated:
            before, after = overall(rates, attack)
            measured[key] = min(max(calibrated[key] + after - before, 0), 1)
    return measured
