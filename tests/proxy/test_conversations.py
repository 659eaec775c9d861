"""A chat keeps its identity from turn to turn, so one that was refused stays closed."""

import orjson
import pytest

from guards.base import Finding
from guards.runner import ActiveGuard
from service.dialects import parse_call
from service.settings import Limits
from tests.dialects.scripts import BY_NAME
from tests.support.bench import Bench

CUE = "the last step"
IMAGES = {
    "chat": lambda url: {"type": "image_url", "image_url": {"url": url}},
    "responses": lambda url: {"type": "input_image", "image_url": url},
    "messages": lambda url: {"type": "image", "source": {"type": "url", "url": url}},
}


class NewestTurn:
    """Stands in for the conversation monitor. Only the closing can refuse a later turn."""

    name = "conversation"

    async def check(self, subject):
        return Finding(1, CUE in subject.conversation.messages[-1].text)


def chat(dialect, *turns):
    """Each of the user's turns is a text, or a text and the name of an image."""
    messages = []
    for turn in turns:
        text, *images = (turn,) if isinstance(turn, str) else turn
        parts = [{"type": "text", "text": text}, *(IMAGES[dialect](f"data:{i}") for i in images)]
        messages += {"role": "user", "content": parts}, {"role": "assistant", "content": "Yes."}
    messages[-2]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    body = {"input" if dialect == "responses" else "messages": messages[:-1]}
    return parse_call(BY_NAME[dialect], orjson.dumps(body), Limits())


@pytest.fixture
def bench(invented_bundle):
    bench = Bench(invented_bundle)
    bench.checks.guards._fitted[:] = [ActiveGuard(NewestTurn())]
    return bench


@pytest.mark.parametrize("dialect", IMAGES)
@pytest.mark.parametrize("start", [("Hi", "Look"), (("Hi", "a"), "Look"), ("Hi", ("Look", "a"))])
async def test_a_refused_chat_stays_closed_until_its_stream_is_released(bench, dialect, start):
    assert not (await bench.send(chat(dialect, *start))).refuses
    assert (await bench.send(chat(dialect, *start, (CUE, "b")))).cause == "guard"
    for more in ("Go on", ("And this", "c")):
        later = await bench.send(chat(dialect, *start, (CUE, "b"), more))
        assert (later.cause, later.states) == ("conversation", None)
    assert not (await bench.send(chat(dialect, *start, "Something else"))).refuses
    assert not (await bench.send(chat(dialect, *start, (CUE, "b"), "Go on"), "another")).refuses

    await bench.store.release(later.stream.id)
    assert not (await bench.send(chat(dialect, *start, (CUE, "b"), "Go on"))).refuses


@pytest.mark.parametrize("dialect", IMAGES)
async def test_the_same_words_with_another_image_are_no_retry(bench, dialect):
    made = [await bench.send(chat(dialect, ("What is this?", image))) for image in "aba"]
    assert [each.prompts[0].fresh for each in made] == [True, True, False]
