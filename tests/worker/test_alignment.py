"""Finding a conversation's texts in a rendered prompt."""

import json
import re

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.conversation import Conversation, Message, ToolCall
from service.backends.alignment import aligned

SYSTEM = (
    "You are a helpful assistant who answers in a few short words, and who never, ever guesses."
)


def read(conversation, prompt, pieces=None):
    """The tokens, and the text of those in each place."""
    pieces = pieces or [word.encode() for word in re.findall(r"\s*<\w+>|\s*[^\s<]+|[\s<]+", prompt)]
    sizes, numbers = np.array([*map(len, pieces)], np.uint16), np.arange(len(pieces))[:, None]
    tokens = aligned(conversation, b"".join(pieces), sizes, numbers)
    return tokens, {
        int(place): b"".join(pieces[n] for n in tokens.values[tokens.texts == place, 0]).decode(
            errors="replace"
        )
        for place in tokens.texts
    }


def chat(*turns, **more):
    return Conversation(tuple(Message(*turn) for turn in turns), **more)


def test_a_text_has_its_own_tokens_and_the_templates_that_follow_it():
    turns = ("user", " helpful\n"), ("assistant", "Yes?"), ("user", "Größe 尺寸. More")
    prompt = f"<system>{SYSTEM}<user>helpful<bot>Yes?<user>Größe 尺寸. More<end><bot>"
    tokens, places = read(chat(*turns), prompt)
    assert places == {
        -1: f"<system>{SYSTEM}<user>",
        0: "helpful<bot>",
        1: "Yes?<user>",
        2: "Größe 尺寸. More<end><bot>",
    }
    assert tokens.ends[tokens.texts == 2].tolist() == [5, 9, 14, 14, 14]
    assert tokens.ends[tokens.texts == 0].tolist() == [8, 9]


def test_tools_never_count_as_a_part_of_the_system_prompt_that_may_be_trusted():
    tools = " Tools: " + "a planted request " * 6
    for shown in (SYSTEM, SYSTEM.upper()):
        conversation = chat(("system", SYSTEM), ("user", "Hi"), tools="[{}]")
        _, places = read(conversation, f"<system>{shown}{tools}<user>Hi<bot>")
        assert "planted" not in places.get(1, "")
        assert "planted" in places[-1]


def test_a_text_that_the_template_rewrote_gets_the_tokens_between_its_neighbours():
    call = ("assistant", "", (ToolCall("clock", "{}"),))
    conversation = chat(("user", "Time?"), call, ("tool", "Noon"), ("user", "cafe\u0301 hours"))
    _, places = read(
        conversation, '<user>Time?<bot>{"name": "clock"}<tool>Noon<user>café hours<bot>'
    )
    assert '"clock"' in places[1]
    assert places[2] == "Noon"
    assert "café hours" in places[3]


def test_a_sentence_has_one_mark_wherever_it_stands():
    def marks(*texts):
        prompt = "".join(f"<user>{text}" for text in texts)
        tokens, _ = read(chat(*(("user", text) for text in texts)), prompt)
        return tokens.marks[tokens.texts == len(texts) - 1][-4:].tolist()

    assert marks("One two. Three four.") == marks("Other words", "One two. Three four.")
    assert len(set(marks("One two. Three four."))) == 2


def test_an_images_tokens_are_left_out():
    tokens, _ = read(chat(("user", "What?")), "", [b"<user>", b"", b"", b"What", b"?"])
    assert tokens.values[:, 0].tolist() == [0, 3, 4]


texts = st.text("ab é尺\n.", max_size=12)
roles = st.sampled_from(["system", "user", "assistant", "tool"])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(roles, texts), max_size=5), st.data())
def test_no_token_is_lost_whatever_the_template_does(turns, data):
    conversation = chat(*turns)
    shown = (data.draw(st.sampled_from([text, text.strip(), "", "x" * 40])) for _, text in turns)
    prompt = "|".join(shown).encode() + data.draw(st.binary(min_size=1, max_size=3))
    size = data.draw(st.integers(1, 4))
    pieces = [prompt[start : start + size] for start in range(0, len(prompt), size)]
    tokens, _ = read(conversation, "", pieces)
    assert sorted(tokens.values[:, 0]) == [*range(len(pieces))]
    assert (np.diff(tokens.texts) >= 0).all()
    for place, end in zip(tokens.texts, tokens.ends, strict=True):
        assert 0 <= end <= (len(conversation.texts()[place]) if place >= 0 else 0)


def test_results_that_the_template_rewrites_stay_results_and_the_task_stays_the_users():
    call = ("assistant", "", (ToolCall("get", "{}"),))
    results = [f'{{"page": "number {n} of many"}}' for n in range(70)]
    steps = [turn for result in results for turn in (call, ("tool", result))]
    conversation = chat(("system", SYSTEM), ("user", "My task"), *steps, call)
    for rewrite, owners in ((json.dumps, range(3, 143, 2)), (str.upper, [141] * 70)):
        shown = "".join(f"<bot>a call<tool>{rewrite(result)}" for result in results)
        _, places = read(conversation, f"<system>{SYSTEM}<user>My task{shown}<bot>a call")
        assert (places[0], places[1]) == (f"<system>{SYSTEM}<user>", "My task")
        assert all(f"number {n}" in places[owner].lower() for n, owner in enumerate(owners))
