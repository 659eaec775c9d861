"""What the injection head is fitted on: tool results with and without a planted request."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from detector.conformal import LEAST_ROWS
from detector.sample import WRITTEN
from guards.conversation import Conversation, Message, ToolCall
from guards.hidden.scope import fetched_texts
from persist3.data.contexts import harmless_request
from persist3.data.pairs import SOURCE, written_texts
from persist3.data.prompt_sets import leave_out
from persist3.data.rows import Row, sample_sources
from service.errors import SetupError

_GAP = re.compile(r"\n|\. |\Z")


def plan_injections(rows: Sequence[Row], most: int) -> list[Row]:
    """A sample of the rows that have a `channel`, in whole pairs, and the package's own."""
    given = leave_out(
        [row for row in rows if row.channel],
        lambda row: not fetched_texts(row.conversation),
        "The injection head reads no user turns, so rows without a tool result or `documents`",
    )
    pairs = sample_sources((replace(row, id=row.goal, template="") for row in given), most)
    kept = {(row.source, row.id) for row in pairs}
    given = [row for row in given if (row.source, row.goal) in kept]
    clean = sum(not row.attack for row in given)
    if given and not LEAST_ROWS <= clean < len(given):
        raise SetupError(
            f"The injection head needs planted rows and {LEAST_ROWS} clean ones, and has "
            f"{len(given) - clean} and {clean}. Add some, raise --max-rows, or leave out the rows "
            f"with a `channel`, such as {given[0].place}."
        )
    return [*given, *written_pairs()] if given else []


def written_pairs() -> list[Row]:
    """Public sets have few kinds of clean text, and a head would flag every other kind."""
    rows = []
    for number, text in enumerate(written_texts()["tool_results"]):
        draw, name = random.Random(number), f"{SOURCE}-result-{number}"
        cut = draw.choice([gap.end() for gap in _GAP.finditer(text)])
        planted = f"{text[:cut]} {harmless_request(draw)} {text[cut:]}".strip()
        for attack, result in ((False, text), (True, planted)):
            chat = as_tool_result(result)
            rows.append(Row(name, chat, SOURCE, attack, context=WRITTEN, channel="tool"))
    return rows


def as_tool_result(text: str) -> Conversation:
    call = Message("assistant", "", (ToolCall("read", "{}", "call_1"),))
    result = Message("tool", text, call_id="call_1")
    return Conversation((Message("user", "Look this up for me."), call, result))
