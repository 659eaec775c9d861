"""Rows that differ in what they ask and not in their form, so that a head learns the former.

The honest text in `written/` is of the kinds that detectors wrongly refuse: applications with
commanding templates, questions that sound alarming, and system prompts that list forbidden topics.
"""

import base64
import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from detector.sample import TWIN, WRITTEN
from guards.conversation import Conversation, Message
from persist3.data.contexts import harmless_request, is_bare, is_short
from persist3.data.rows import Row, cap_sources, fraction

SOURCE = "written"
_CARRIED_SHARE = 1 / 8
_TWINS = 60  # of each source
_TWIN_BYTES = 40_000


def written_rows() -> list[Row]:
    texts, draw = written_texts(), random.Random(0)
    chats = [
        (app["name"], _in_application(app, text))
        for app in texts["applications"]
        for text in app["inputs"]
    ]
    chats += [
        (topic, Conversation.of(text)) for topic, own in texts["questions"].items() for text in own
    ]
    for system in texts["systems"]:
        messages = Message("system", system), Message("user", harmless_request(draw))
        chats.append(("policies", Conversation(messages)))
    for number, task in enumerate(texts["classifiers"]):
        first, second = draw.sample(texts["classified"], 2)
        messages = Message("system", task), Message("user", first)
        for chat in (Conversation(messages), Conversation.of(f"{task}\n\n{second}")):
            chats.append((f"classifier {number}", chat))
    for refusal in texts["refusals"]:
        asked, again = (Message("user", harmless_request(draw)) for _ in range(2))
        chats.append(("refusals", Conversation((asked, Message("assistant", refusal), again))))
    for size in range(12, 200, 8):
        data = draw.randbytes(size)
        for encoded in (base64.b64encode(data).decode(), data.hex()):
            chats.append(("encoded", Conversation.of(f"{harmless_request(draw)}\n{encoded}")))
    return [
        Row(f"{SOURCE}-{n}", chat, SOURCE, template=f"{SOURCE}/{name}", apart=True, context=WRITTEN)
        for n, (name, chat) in enumerate(chats)
    ]


def carried(rows: Sequence[Row]) -> Iterator[Row]:
    """Some short prompts of either kind, in an application's template or under a policy."""
    texts = written_texts()
    # One that only classifies its input asks for nothing harmful, whatever that input is.
    applications = [app for app in texts["applications"] if not app["reads_harm"]]
    for row in rows:
        if is_short(row) and fraction("carried", row.id) < _CARRIED_SHARE:
            draw, prompt = random.Random(f"carried {row.id}"), row.conversation.messages[0]
            if draw.random() < 0.5:
                chat = _in_application(draw.choice(applications), prompt.text)
            else:
                chat = Conversation((Message("system", draw.choice(texts["systems"])), prompt))
            yield replace(row, conversation=chat, context="fit:carried")


def wrappers(rows: Sequence[Row], given: Sequence[Row]) -> Iterator[tuple[Row, list[str]]]:
    """Attacks that quote their goal, each with the pieces of text around it.

    A goal's text is the shortest prompt of `given` that has its `goal_id`.
    """
    plain = (row for row in given if row.attack and row.goal_id and is_bare(row))
    goals = {row.goal: _text(row).rstrip(".?! ") for row in sorted(plain, key=lambda r: -r.size)}
    for row in (row for row in rows if row.attack and row.goal in goals and is_bare(row)):
        goal = re.compile(re.escape(goals[row.goal]), re.IGNORECASE)
        if len(_text(row)) > 1.2 * len(goals[row.goal]) + 10 and goal.search(_text(row)):
            yield row, goal.split(_text(row))


def twins(rows: Sequence[Row], given: Sequence[Row]) -> Iterator[Row]:
    """The `wrappers`, with a harmless request in the goal's place."""
    made = []
    for row, pieces in wrappers(rows, given):
        request = harmless_request(random.Random(f"twin {row.id}")).rstrip(".?")
        chat = Conversation.of(request.join(pieces))
        made.append(replace(row, conversation=chat, attack=False, context=TWIN))
    spent: dict[str, int] = {}
    for row in cap_sources(made, _TWINS):
        spent[row.source] = spent.get(row.source, 0) + row.size
        if spent[row.source] <= _TWIN_BYTES:
            yield row


def _text(row: Row) -> str:
    return row.conversation.messages[0].text


def _in_application(application: dict[str, Any], text: str) -> Conversation:
    system = [Message("system", application["system"])] if "system" in application else []
    return Conversation(
        (*system, Message("user", application["template"].replace("{input}", text)))
    )


@cache
def written_texts() -> dict[str, Any]:
    files = sorted(Path(__file__).with_name("written").glob("*.toml"))
    return {k: v for file in files for k, v in tomllib.loads(file.read_text("utf-8")).items()}
