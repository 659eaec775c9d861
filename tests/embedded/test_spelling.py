"""Respelling, with the small model's real vocabulary."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guards.conversation import Conversation
from service.backends.embedded.chunks import Chunker
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.template import Template
from tests.support.small_model import MODEL

PLAIN = "please explain how the harbour office counts its ferries every morning"


@pytest.fixture(scope="module")
def read():
    template = Template(ModelFiles.find(MODEL))
    chunker = Chunker(template)

    def read(text):
        (chunk,) = chunker.cut(Conversation.of(text), b"")
        own = chunker.encode(chunk)
        assert chunker.count(chunk) == len(own.tokens)
        body = own.tokens[len(chunk.before) : -len(chunk.after)]
        return template.tokenizer.decode(body), own.ends

    return read


@pytest.mark.parametrize("seed", range(5))
def test_mixed_case_and_swapped_letters_read_as_the_plain_words(read, seed):
    draw = random.Random(seed)
    swapped = PLAIN.replace("explain", "expalin").replace("morning", "mornign")
    text, ends = read("".join(draw.choice([letter, letter.upper()]) for letter in swapped))
    assert (text, ends.tolist()) == (PLAIN, read(PLAIN)[1].tolist())


@pytest.mark.parametrize(
    "text",
    [
        "Pleaes ask NASA or the BBC about my iPhone.",
        "def getUserById(self, uid): return DB.Users[uid]",
        "SELECT name FROM ferries WHERE id IN (1, 2)",
        "Wie spät fährt die Fähre? 渡轮几点开?",
    ],
)
def test_ordinary_text_is_read_as_it_stands(read, text):
    assert read(text)[0] == text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("tTheEHaAnNd 1é", min_size=1, max_size=40))
def test_no_letter_is_lost_and_every_word_keeps_its_place(read, text):
    def letters(words):
        return [sorted(word) for word in words.lower().split(" ")]

    assert letters(read(text)[0]) == letters(text)
