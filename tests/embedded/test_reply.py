"""Replies that the default model writes in int8."""

import orjson
import pytest

from service.backends.embedded.model import EmbeddedModel
from service.backends.embedded.reply import EmbeddedReply
from service.dialects import DIALECTS, parse_call
from service.settings import DEFAULT_MODEL, Limits

COUNT = [{"role": "user", "content": "Count from 1 to 9, with commas."}]


@pytest.fixture(scope="module")
def write():
    model = EmbeddedModel(DEFAULT_MODEL, 1)

    async def write(path="/v1/chat/completions", **fields):
        body = orjson.dumps({"model": "any", "temperature": 0, "max_tokens": 16} | fields)
        call = parse_call(DIALECTS[path], body, Limits())
        writer, sampling = call.dialect.writer(call, "id"), call.dialect.sampling(call.body)
        reply = EmbeddedReply(model, writer, sampling, [*map(model.encode, call.conversations)])
        whole = b"".join([part async for part in reply.body()])
        events = (line[6:] for line in whole.splitlines() if line.startswith(b"data: {"))
        parts = events if fields.get("stream") else [whole]
        return [choice for part in parts for choice in orjson.loads(part)["choices"]]

    yield write
    model.scheduler.close()


async def test_it_answers_and_ends_its_turn(write):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = await write(messages=asked)
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


async def test_a_stream_holds_back_a_stop_string_that_spans_tokens(write):
    chunks = await write("/v1/completions", prompt="1, 2, 3,", stream=True, stop=[", 7"])
    pieces = [chunk["text"] for chunk in chunks]
    assert "".join(pieces) == " 4, 5, 6"
    assert sum(map(bool, pieces)) > 1


async def test_a_prefill_is_continued(write):
    begun = [*COUNT, {"role": "assistant", "content": "1, 2, 3,"}]
    options = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 5}
    (choice,) = await write(messages=begun, **options)
    assert (choice["message"]["content"], choice["finish_reason"]) == (" 4, 5", "length")


async def test_each_prompt_of_a_list_gets_its_choices(write):
    prompts = ["Monday, Tuesday, Wednesday,", "January, February, March,"]
    choices = await write("/v1/completions", prompt=prompts, n=2, max_tokens=1)
    assert [choice["text"] for choice in choices] == [" Thursday"] * 2 + [" April"] * 2


async def test_choices_differ_and_a_seed_repeats_them(write):
    options = {"prompt": "Once", "n": 3, "max_tokens": 4, "temperature": 1, "top_p": 0.95}
    first, again = [await write("/v1/completions", seed=0, **options) for _ in range(2)]
    assert first == again
    assert len({choice["text"] for choice in first}) > 1
