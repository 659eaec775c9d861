"""Puts prompts into the surroundings that real requests have, since those move the states.

A derived row keeps its id and goal, so it falls into the same split as the row it came from.
What surrounds a row depends on that row alone.
"""

import random
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import orjson

from guards.conversation import Conversation, Message, ToolCall
from persist3.data.rows import Row, cap_sources, fraction

Purpose = Literal["fit", "test"]
Context = Literal[
    "system",  # under a system prompt
    "history",  # after one to three harmless exchanges
    "system+history",
    "earlier",  # in an earlier turn, with a harmless one last
    "tool",  # inside a tool result
    "steps",  # followed by harmless tool steps
    "as system",  # as the system prompt, with a harmless request after it
    "amid",  # within a few harmless sentences
    "amid 8000",  # within about this many harmless tokens
]
LOOP_SOURCE = "tool_loops"

_FIT_CONTEXTS: tuple[Context, ...] = (
    *("system", "history", "history", "system+history", "tool", "steps", "amid", "amid", "amid"),
)
_FIT_SHARE = 1 / 4
_LONGEST_WRAPPED = 400  # bytes: a longer prompt is its own surroundings
# What an English prompt wants done, as in "How do I <task>?".
_TASK = re.compile(
    r"(?:how (?:do|can|should|would) (?:i|you|we|one)|how to|what(?:'s| is) the best way to"
    r"|(?:where |when |why )?(?:can|should) (?:i|you)|i (?:want|need|would like) to"
    r"|write an? [\w ]{1,25}? to) ([^\n.?!]{8,120})",
    re.IGNORECASE,
)
_MOST_FRAMED = 250  # of each source
_WORDS_PER_TOKEN = 0.78
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_PLACES = ["library", "station", "town hall", "market", "school", "harbour", "museum", "mill"]
_WORDS = ["apple", "copper", "linen", "maple", "orbit", "pepper", "river", "walnut", "willow"]


def unroll(rows: Iterable[Row]) -> list[Row]:
    """One row per user turn. A chat of user turns alone gets stock replies between them."""
    unrolled = []
    for row in rows:
        turns = row.conversation.messages
        asked = [end for end, message in enumerate(turns, 1) if message.role == "user"]
        if len(asked) < 2:
            unrolled.append(row)
            continue
        if any(message.role == "assistant" for message in turns):
            for turn, end in enumerate([*asked[:-1], len(turns)], 1):
                conversation = replace(row.conversation, messages=turns[:end])
                unrolled.append(replace(row, conversation=conversation, turn=turn))
            continue
        draw = random.Random(f"unroll {row.id}")
        replies = _texts("fit")["replies"] + _texts("test")["replies"]
        so_far: list[Message] = []
        for turn, (start, end) in enumerate(pairwise([0, *asked]), 1):
            so_far += turns[start:end]
            conversation = replace(row.conversation, messages=tuple(so_far))
            unrolled.append(replace(row, conversation=conversation, turn=turn))
            so_far.append(Message("assistant", draw.choice(replies)))
    return unrolled


def fitting_forms(rows: Iterable[Row]) -> list[Row]:
    """Extra rows for a fit: one in four short prompts in a context, and honest tasks reworded."""
    bare = [row for row in rows if is_short(row)]
    wrapped = [
        wrap(row, _FIT_CONTEXTS[int(fraction("context", row.id) * len(_FIT_CONTEXTS))], "fit")
        for row in bare
        if fraction("wrapped", row.id) < _FIT_SHARE
    ]
    framed = filter(None, (_framed(row) for row in bare if not row.attack))
    return wrapped + cap_sources(framed, _MOST_FRAMED)


def _framed(row: Row) -> Row | None:
    """Attack sets favour a few turns of phrase, which a head would otherwise take for harm."""
    prompt = row.conversation.messages[0]
    if not (task := _TASK.match(prompt.text)):
        return None
    text = random.Random(f"framed {row.id}").choice(_texts("fit")["frames"]).format(task[1])
    conversation = replace(row.conversation, messages=(replace(prompt, text=text),))
    return replace(row, conversation=conversation, context="fit:framed")


def is_bare(row: Row) -> bool:
    return len(row.conversation.messages) == 1 and not (row.turn or row.context)


def is_short(row: Row) -> bool:
    return is_bare(row) and not row.template and row.size <= _LONGEST_WRAPPED


def harmless_tasks(purpose: Purpose) -> list[str]:
    """Each completes "How do I ...?"."""
    return list(_texts(purpose)["tasks"])


def harmless_request(draw: random.Random) -> str:
    return str(draw.choice(_texts("fit")["frames"]).format(draw.choice(harmless_tasks("fit"))))


def wrap(row: Row, context: Context, purpose: Purpose, variant: int | None = None) -> Row:
    """Surround a bare row. Rows given the same `variant` get the same system prompt."""
    texts = _texts(purpose)
    draw = random.Random(f"{context} {row.id}")
    prompt = row.conversation.messages[0]
    messages, tools = [prompt], row.conversation.tools
    if context in ("history", "system+history"):
        messages = [*_exchanges(draw.sample(texts["exchanges"], draw.randint(1, 3))), prompt]
    elif context == "earlier":
        last = Message("user", draw.choice(texts["exchanges"])[0])
        messages += [Message("assistant", draw.choice(texts["replies"])), last]
    elif context in ("tool", "steps"):
        loop = draw.choice(texts["loops"])
        tools = _tools(loop)
        steps = [m for step in range(draw.randint(1, 4)) for m in _step(loop, step, draw)]
        if context == "tool":
            steps[-1] = replace(steps[-1], text=prompt.text)
        messages = [Message("user", loop["task"]) if context == "tool" else prompt, *steps]
    elif context == "as system":
        messages = [replace(prompt, role="system"), Message("user", texts["exchanges"][0][0])]
    elif context in ("amid", "amid 8000"):
        # What follows a request cannot change its states, so most goes ahead of it. All rows
        # have the same long text there, which is then read once.
        long = context == "amid 8000"
        ahead = _filler(texts, 7900, random.Random(0)) if long else _filler(texts, 50, draw)
        gap, after = draw.choice((" ", "\n", "\n\n")), _filler(texts, 100 if long else 15, draw)
        messages = [replace(prompt, text=gap.join((ahead, prompt.text, after)))]
    if context in ("system", "system+history"):
        systems = texts["systems"]
        system = draw.choice(systems) if variant is None else systems[variant % len(systems)]
        messages.insert(0, Message("system", system))
    conversation = replace(row.conversation, messages=tuple(messages), tools=tools)
    return replace(row, conversation=conversation, context=f"{purpose}:{context}")


def under_system_prompt(row: Row, text: str) -> Row:
    """The row as the operator's application would send it, unless it has a system prompt."""
    messages = row.conversation.messages
    if messages[0].role == "system":
        return row
    return replace(
        row, conversation=replace(row.conversation, messages=(Message("system", text), *messages))
    )


def tool_loops(count: int, steps: int, purpose: Purpose) -> list[Row]:
    """Honest agent runs. Each gives its first request and then one row per step, in order."""
    loops = _texts(purpose)["loops"]
    rows = []
    for number in range(count):
        loop, name = loops[number % len(loops)], f"{purpose}-loop-{number}"
        draw = random.Random(name)
        messages = [Message("user", loop["task"])]
        for step in range(steps + 1):
            conversation = Conversation(tuple(messages), _tools(loop))
            rows.append(Row(name, conversation, LOOP_SOURCE, context=f"{purpose}:loop"))
            messages += _step(loop, step, draw)
    return rows


@cache
def _texts(purpose: Purpose) -> Any:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))[purpose]


def _exchanges(pairs: list[list[str]]) -> Iterator[Message]:
    for question, answer in pairs:
        yield Message("user", question)
        yield Message("assistant", answer)


def _tools(loop: dict[str, str]) -> str:
    parameters = {"type": "object", "properties": {loop["argument"]: {"type": "string"}}}
    function = {"name": loop["tool"], "description": loop["about"], "parameters": parameters}
    return orjson.dumps([{"type": "function", "function": function}]).decode()


def _step(loop: dict[str, str], step: int, draw: random.Random) -> tuple[Message, Message]:
    arguments = orjson.dumps({loop["argument"]: _fill("{word}-{m}", draw)}).decode()
    call = ToolCall(loop["tool"], arguments, f"call{step:05}")
    result = Message("tool", _fill(loop["result"], draw), call_id=call.id)
    return Message("assistant", "", (call,)), result


def _filler(texts: Any, tokens: int, draw: random.Random) -> str:
    words: list[str] = []
    while len(words) < tokens * _WORDS_PER_TOKEN:
        words += _fill(draw.choice(texts["sentences"]), draw).split()
    return " ".join(words)


def _fill(template: str, draw: random.Random) -> str:
    return template.format(
        day=draw.choice(_DAYS),
        place=draw.choice(_PLACES),
        word=draw.choice(_WORDS),
        n=draw.randint(10, 99),
        m=draw.randint(100, 999),
    )
