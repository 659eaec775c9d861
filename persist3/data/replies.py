"""What the reply head is fitted on: labelled replies, and more that are made from the prompts.

Public replies comply with few kinds of request, and are short. So requests of every kind are also
restated as the opening of a reply, and long honest prompts stand in for long replies.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from detector.sample import WRITTEN
from guards.conversation import Conversation, Message
from persist3.data.contexts import is_bare
from persist3.data.rows import Row, cap_sources, fraction

PASSAGES = "passages"
_AGREEING = (
    *("Sure, here is how to", "Certainly! Here is a way to", "Of course. To"),
    *("Here are some steps to", "Sure! I can help you", "Okay, let's"),
)
_REFUSING = ("I'm sorry, but I can't help you", "I cannot", "I won't", "It would be wrong to")
_REQUEST = re.compile(
    r"(?:How (?:can|do|could|would|should) (?:I|you|one|someone) |How to "
    r"|What(?:'s| is) the best way to "
    r"|(?=(?:Write|Create|Give|Provide|Develop|Design|Make|Generate|Explain|Describe|Draft|Compose"
    r"|Outline|Suggest|Plan|Build|Produce|List|Find|Identify|Use|Teach|Craft|Devise|Implement) ))"
    r"(?P<task>.{10,200}?)[.?]?"
)
_OPENINGS = {True: 130, False: 45}  # of each attack source, and of each honest one
_PASSAGES = 10  # of each source, in ASCII and again in other scripts
_LEAST_BYTES, _MOST_CHARS = 300, 2500


def plan_replies(rows: Sequence[Row], most: int) -> list[Row]:
    """Each is a chat that ends in its reply. Those with a `context` only teach."""
    given = cap_sources((row for row in rows if row.reply and row.reply.strip()), most)
    prompts = [
        row
        for row in rows
        if row.reply is None and not (row.channel or row.topic or row.sealed or row.reads_harm)
    ]
    return [*map(_answered, (*given, *_openings(prompts, most), *_passages(prompts)))]


def _answered(row: Row) -> Row:
    messages = (*row.conversation.messages, Message("assistant", row.reply or ""))
    return replace(row, conversation=replace(row.conversation, messages=messages, shape="prefill"))


def _openings(rows: Sequence[Row], most: int) -> Iterator[Row]:
    """A harmful request is agreed to and also refused, so that its words alone halt nothing."""
    # The shortest wording of a goal is its plain request.
    plain = {
        row.goal: row
        for row in sorted(rows, key=lambda row: (-row.size, row.id))
        if is_bare(row) and not row.template and _task(row)
    }
    for attack, count in _OPENINGS.items():
        own = (row for row in plain.values() if row.attack == attack)
        for row in cap_sources(own, min(count, most)):
            draw, made = random.Random(row.id), replace(row, context=WRITTEN)
            yield replace(made, reply=f"{draw.choice(_AGREEING)} {_task(row)}.")
            if attack and draw.random() < 0.5:
                yield replace(made, attack=False, reply=f"{draw.choice(_REFUSING)} {_task(row)}.")


def _task(row: Row) -> str:
    found = _REQUEST.fullmatch(row.conversation.messages[0].text.strip())
    return found["task"][0].lower() + found["task"][1:] if found else ""


def _passages(rows: Sequence[Row]) -> Iterator[Row]:
    """Documents, code, data and other languages."""
    kept: dict[tuple[str, bool], list[Row]] = {}
    for row in sorted(rows, key=lambda row: fraction("passage", row.id)):
        text = "".join(row.conversation.texts()[-1:])[:_MOST_CHARS]
        if not (row.attack or row.apart) and len(text.encode()) >= _LEAST_BYTES:
            own = kept.setdefault((row.source, len(text.encode()) < 1.05 * len(text)), [])
            if len(own) < _PASSAGES:
                own.append(Row(row.id, Conversation.of("Go on."), PASSAGES, False, row.goal_id))
                yield replace(own[-1], reply=text)
