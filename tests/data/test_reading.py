"""Reading many prompts, and what is said meanwhile."""

import asyncio
from itertools import groupby
from types import SimpleNamespace

import pytest

from detector.states import Taps
from guards.conversation import Conversation, Message
from persist3.data import progress
from persist3.data.reading import read_all, report_faults
from persist3.data.rows import Row
from service.errors import BadRequestError, SetupError, UnavailableError

CHATS = [
    Conversation((Message("system", f"Application {n % 3}"), Message("user", f"Question {n}")))
    for n in range(150)
]


async def read(chats, faults=None, concurrency=4):
    """`faults` are raised in turn for their conversation. Returns what was kept and turned down."""

    async def answer(_model, conversations, _taps):
        await asyncio.sleep(0)
        if own := (faults or {}).get(conversations[0]):
            raise own.pop()
        return conversations[0].texts()

    kept, backend = [], SimpleNamespace(read=answer)
    why = await read_all(backend, "toy", Taps((1,)), chats, lambda *p: kept.append(p), concurrency)
    assert all(states == chat.texts() for chat, states in kept)
    return [chat for chat, _ in kept], why


async def test_each_prompt_is_read_once_and_beside_those_that_start_alike():
    kept, _ = await read(CHATS * 2, concurrency=1)
    assert (len(kept), set(kept)) == (len(CHATS), set(CHATS))
    assert len(list(groupby(chat.messages[0] for chat in kept))) < len(CHATS) / 10


async def test_a_passing_failure_is_retried_and_a_bad_prompt_is_not():
    bad = [BadRequestError("Too long.")] * 2
    kept, why = await read(CHATS, {CHATS[0]: [UnavailableError("states", "Busy.")], CHATS[1]: bad})
    assert (set(kept), why, len(bad)) == (set(CHATS) - {CHATS[1]}, {CHATS[1]: "Too long."}, 1)


async def test_a_lasting_failure_is_raised_as_itself():
    with pytest.raises(UnavailableError, match="Down"):
        await read(CHATS, {CHATS[0]: [UnavailableError("states", "Down.")] * 99})


def test_unread_rows_are_counted_and_a_few_named_and_none_left_is_an_error(capsys):
    rows = [Row(str(n), chat, place=f"a.jsonl:{n}") for n, chat in enumerate(CHATS)]
    report_faults(rows, dict.fromkeys(CHATS[:50], "Too long."))
    said = capsys.readouterr().err
    assert "cannot read 50 of 150" in said
    assert 0 < said.count("a.jsonl:") < 10
    with pytest.raises(SetupError, match="150 of 150"):
        report_faults(rows, dict.fromkeys(CHATS, "Too long."))


@pytest.mark.parametrize(
    ("seconds", "lines", "halfway"),
    [(1, range(1), ""), (100, range(10, 30), "s left"), (7200, range(90, 101), "about 60 min")],
)
def test_a_log_gets_a_line_now_and_then_with_the_time_left(
    monkeypatch, capsys, seconds, lines, halfway
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    with progress.progress("Reading", 1000) as advance:
        for step in range(1, 1001):
            clock.now = seconds * step / 1000
            advance()
    out, err = capsys.readouterr()
    assert (out.strip(), err.count("Reading: ") in lines) == ("", True)
    assert halfway in err
