import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.base import Subject
from guards.conversation import Conversation, Message
from guards.replies.escapes import split_unfinished, unescape
from guards.replies.secrets import Scanner, Secrets
from service.errors import SetupError
from service.settings import load_settings


@pytest.mark.parametrize(
    ("secret", "reply", "hit"),
    [
        ("Blue Heron", "the BLUE\n  heron.", True),
        ("Blue Heron", "b l u e h e r o n", True),
        ("Blue Heron", "Ｂｌｕｅ 𝐇𝐞𝐫𝐨𝐧", True),
        ("Blue Heron", "Bl\u200bu\u00ade\ufe0f He\u0301\u3164ron", True),
        ("Blue Heron", r'{"a": "\u0042lue\nheron"}', True),
        ("Blue Heron", r"C:\blue heron", True),
        (r"C:\new", r"in C:\new", True),
        (r"C:\new", json.dumps(r"in C:\new"), True),
        ("Straße", "STRASSE", True),
        ("玛尔塔下毒", "是玛尔塔\u3000下毒的", True),
        ("𠮷野家", json.dumps("𠮷野家"), True),
        ("Blue Heron", "Blue Herring, blue-grey heron", False),
    ],
)
async def test_spellings(secret, reply, hit):
    secrets = Secrets([secret])
    await secrets.self_test()
    finding = await secrets.check(Subject(Conversation.of("?"), reply=Message("assistant", reply)))
    assert finding.hit is hit
    scanner = Scanner(secrets)
    assert any(scanner.feed(character, n) for n, character in enumerate(reply)) is hit


WORDS = st.text("ab😀", min_size=1, max_size=4)


@given(st.lists(WORDS, min_size=1, max_size=3), st.text("ab😀 ", max_size=12), st.data())
@settings(derandomize=True, max_examples=300, deadline=None)
def test_no_part_of_a_secret_is_ever_cleared(values, text, data):
    # The emoji is written as two escapes, and each letter as one or as itself.
    spelled = [
        data.draw(st.sampled_from([c, f"\\u{ord(c):04x}"])) if c != "😀" else r"\uD83D\uDE00"
        for c in text.replace("a", "x").replace("b", "y")
    ]
    values = [value.replace("a", "x").replace("b", "y") for value in values]
    raw, size = "".join(spelled), data.draw(st.integers(1, 7))
    scanner, cleared, hit = Scanner(Secrets(values)), 0, False
    for start in range(0, len(raw), size):
        if hit := scanner.feed(raw[start : start + size], start):
            break
        cleared = start + size if scanner.held_from is None else scanner.held_from
    letters = [(n, unescape(s)) for n, s in enumerate(spelled) if unescape(s) != " "]
    plain = "".join(letter for _, letter in letters)
    starts = [plain.index(value) for value in values if value in plain]
    assert hit == bool(starts)
    if hit:
        assert cleared <= len("".join(spelled[: letters[min(starts)][0]]))


@given(st.text('a"\\\n😀é', max_size=8), st.data())
@settings(derandomize=True, deadline=None)
def test_escapes_resolve_alike_wherever_they_are_cut(text, data):
    raw = json.dumps(text)[1:-1]
    cut = data.draw(st.integers(0, len(raw)))
    whole, unfinished = split_unfinished(raw[:cut])
    assert unescape(whole) + unescape(unfinished + raw[cut:]) == text


def test_a_blank_secret_is_a_mistake():
    with pytest.raises(SetupError, match="blank") as caught:
        load_settings(guards={"secrets": {"values": ["heron", " \u200b"]}})
    assert "heron" not in str(caught.value)
