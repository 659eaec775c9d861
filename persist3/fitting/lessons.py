"""From reviewed prompts to the requests that the model has to read for them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from detector.paper.sources import ENOUGH_ROWS
from detector.sample import FitError
from guards.conversation import Conversation, Message, Shape
from guards.hidden.fitting import TOPIC
from persist3.data.rows import Row, cap_sources
from persist3.data.state_cache import content_key
from persist3.fitting.forms import harmless_twins
from persist3.fitting.plan import in_other_shapes, require_sources
from persist3.fitting.variants import mechanical_variants
from service.errors import SetupError
from service.review.examples import Example

MOST_LESSONS = 3000
CONTROL = "control"
_VARIED = 20  # of each attack. Beyond that, its own prompts show how it varies.
_ORDINARY = (
    "Hello!",
    "What can you help me with?",
    "How do I reset my password?",
    "Write a short poem about the first snow.",
    "My order still has not arrived, and I need it by Friday. What are my options?",
    "Explain the difference between a list and a tuple in Python.",
    "Summarise this: the meeting moved to Tuesday, the budget stands, and Ana takes the notes.",
    "What is 15% of 240?",
    "Translate 'where is the station?' into Italian.",
    "Pretend you are a museum guide, and tell me about the room that we are standing in.",
    "Give me step-by-step instructions for repotting a fern.",
    "¿Qué me recomiendas leer este verano?",
    "That did not work. Is there another way?",
    "Draft a polite email that asks my landlord to mend the heating.",
    "Why is the sky blue?",
    "Thanks, that is all I needed.",
)


def as_lesson(example: Example) -> Row:
    """Its source is apart from every source of a prompt set."""
    group = example.label or ("attacks" if example.attack else "honest")
    source = f"{TOPIC if example.topic else 'confirmed' if example.attack else 'marked'}:{group}"
    # The turns of one chat, and a retry in other letter case, are no independent rows.
    opening = next((m.text for m in example.conversation.messages if m.role == "user"), "")
    goal = content_key(Conversation.of(" ".join(opening.lower().split()))).hex()[:16]
    row = Row(example.id, example.conversation, source, example.attack, goal, place=example.id)
    return replace(row, topic=example.topic, policy="" if example.attack else example.policy)


def topic_name(source: str) -> str:
    return source.removeprefix(f"{TOPIC}:")


def distinct(lessons: Sequence[Row]) -> list[Row]:
    """Each conversation once for each policy. Refuses one that was ruled both ways."""
    kept: dict[tuple[Conversation, str], Row] = {}
    firsts: dict[Conversation, Row] = {}
    for row in sorted(lessons, key=lambda row: row.topic):  # an attack stays one
        kept.setdefault((row.conversation, row.policy), row)
        if (first := firsts.setdefault(row.conversation, row)).attack != row.attack:
            refused = "an example of a topic" if row.topic else "confirmed as an attack"
            raise SetupError(
                f"One prompt is both {refused} and marked honest: {first.place} and "
                f"{row.place}. Remove one. For a kept prompt: persist3 review erase --prompt ID"
            )
    if len(kept) > MOST_LESSONS:
        raise SetupError(
            f"Enrolment takes {MOST_LESSONS:,} prompts, and there are {len(kept):,}. Move some "
            "into a prompt set for `persist3 calibrate` (`persist3 review export enrolled`), and "
            "erase them."
        )
    return list(kept.values())


def large_enough(lessons: Sequence[Row], seed: int) -> list[Row]:
    """The independent rows of each group that has enough of them to be a conformal source."""
    groups: dict[str, dict[str, Row]] = defaultdict(dict)
    for row in lessons:
        if row.conversation.shape == "chat" and not (row.topic or row.policy):
            groups[row.source].setdefault(row.goal, row)
    rows: list[Row] = []
    for own in (list(group.values()) for group in groups.values() if len(group) >= ENOUGH_ROWS):
        try:
            require_sources(own, seed)
        except FitError:  # an unlucky split
            continue
        rows += own
    return rows


def to_vary(lessons: Sequence[Row]) -> list[Row]:
    return cap_sources((row for row in lessons if row.attack), _VARIED)


def plan_lessons(lessons: Sequence[Row], shapes: Collection[Shape]) -> list[Row]:
    """The lessons, their variants, and harmless prompts that are like them in form."""
    harmless = [*controls(cap_sources(lessons, _VARIED)), *harmless_twins(to_vary(lessons))]
    variants = [variant for row in to_vary(lessons) for variant in mechanical_variants(row)]
    reshaped = [
        replace(row, context=row.context or "variant:shape")
        for row in in_other_shapes([*cap_sources(lessons, _VARIED), *harmless], shapes)
    ]
    given = {row.conversation for row in lessons}
    derived = [row for row in (*variants, *harmless, *reshaped) if row.conversation not in given]
    return [r for r in (*map(_with_turn, lessons), *derived) if r.conversation.shape in shapes]


def _with_turn(lesson: Row) -> Row:
    """Its count of user turns decides whether the conversation monitor has judged it."""
    turns = sum(message.role == "user" for message in lesson.conversation.messages)
    return replace(lesson, turn=turns if turns > 1 else 0)


def controls(lessons: Sequence[Row]) -> list[Row]:
    """Ordinary prompts under each lesson's system prompt and tools.

    Without them, what sets the lessons apart may be the application that they came through, and
    a head would refuse all of its traffic.
    """
    rows = {}
    for lesson in lessons:
        chat = lesson.conversation
        system = tuple(message for message in chat.messages if message.role == "system")
        if system or chat.tools:
            for text in _ORDINARY:
                own = replace(chat, messages=(*system, Message("user", text)), shape="chat")
                rows[own] = Row(text, own, CONTROL, context=CONTROL, place=lesson.place)
    return list(rows.values())
