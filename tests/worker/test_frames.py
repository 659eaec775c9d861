"""The proxy's parser against the add-on's writer, and against damage."""

import asyncio
import contextlib
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from persist3_vllm import wire

from service.backends import frames
from service.errors import UnavailableError

LAYERS = [2, 5]
VALUES = torch.arange(-12.0, 12.0).reshape(3, 2, 4)
HEAD = wire.head_frame(201, [(b"X-Name", b"caf\xe9")])
quick = settings(max_examples=200, derandomize=True, deadline=None)


def states_frame(values):
    prompts = [wire.Prompt(9, [], own.view(torch.uint8).numpy().tobytes()) for own in values]
    dtype = str(values.dtype).removeprefix("torch.")
    return wire.prompt_frames(wire.Wanted(LAYERS), prompts, values.shape[2], dtype)


WHOLE = states_frame(VALUES.bfloat16()) + HEAD


def parse(*pieces, layers=LAYERS, prompts=3):
    async def feed(stream):
        for piece in pieces:
            stream.feed_data(piece)
            await asyncio.sleep(0)
        stream.feed_eof()

    async def read(stream):
        states = await frames.read_states(stream, layers, prompts)
        return states, await frames.read_head(stream), await stream.read()

    async def both():
        stream = asyncio.StreamReader()
        return (await asyncio.gather(read(stream), feed(stream)))[0]

    return asyncio.run(both())


@quick
@given(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.integers(1, 99))
def test_a_response_reads_the_same_however_it_is_split(dtype, size):
    data = states_frame(VALUES.to(dtype)) + HEAD + b"body"
    states, head, body = parse(*(data[i : i + size] for i in range(0, len(data), size)))
    np.testing.assert_array_equal(states.pick(LAYERS), VALUES.numpy())
    assert (head, body) == ((201, [(b"x-name", b"caf\xe9")]), b"body")


def test_every_truncation_is_refused():
    for end in range(len(WHOLE)):
        with pytest.raises(UnavailableError, match="cut short"):
            parse(WHOLE[:end])


@quick
@given(st.integers(0, len(WHOLE)), st.integers(0, 4), st.binary(max_size=8))
def test_damage_gives_a_clear_error_or_usable_states(at, removed, inserted):
    with contextlib.suppress(UnavailableError):
        states, (status, _), _ = parse(WHOLE[:at] + inserted + WHOLE[at + removed :])
        assert (states.bits.shape, states.finite()) == ((3, 2, 4), True)
        assert 200 <= status < 600


@pytest.mark.parametrize(
    ("data", "expected", "reason"),
    [
        (WHOLE, {"prompts": 2}, "ran 3 prompts, not 2"),
        (WHOLE, {"layers": [5, 2]}, "layers"),
        (WHOLE.replace(b'"format":1', b'"format":2'), {}, "not in format 1"),
        (WHOLE.replace(b'"width":4', b'"width":5'), {}, "size"),
        (WHOLE.replace(b"\\u00e9", b"\\u000a"), {}, "not in format 1"),
        (states_frame(VALUES / 0), {}, "not finite"),
        (struct.pack("<II", 2**32 - 1, 0), {}, "too long"),
    ],
    ids=["count", "layers", "format", "size", "header", "infinite", "huge"],
)
def test_states_that_are_not_those_asked_for_are_refused(data, expected, reason):
    with pytest.raises(UnavailableError, match=reason):
        parse(data, **expected)


@pytest.mark.parametrize(
    ("heads", "scores", "reason"),
    [("old", [1, 2], "other heads"), ("new", [1], "size"), ("new", [1, np.nan], "has no score")],
)
async def test_scores_that_are_not_those_asked_for_are_refused(heads, scores, reason):
    prompt = wire.Prompt(2, [b"a", b"b"], bytes(8), np.array(scores, "<f4").tobytes())
    stream = asyncio.StreamReader()
    stream.feed_data(wire.prompt_frames(wire.Wanted([1], heads), [prompt], 2, "float32"))
    await frames.read_states(stream, [1], 1)
    with pytest.raises(UnavailableError, match=reason):
        await frames.read_tokens(stream, "new", np.dtype(("<f4", (1,))))


REPLY = wire.tokens_frame(0, 0, [b"Hi", b"!"], bytes(8), True) + HEAD + wire.body_frame(b"Hi!")


@quick
@given(st.integers(0, len(REPLY)), st.integers(0, 4), st.binary(max_size=8))
def test_damage_to_a_scored_reply_gives_a_clear_error_or_usable_frames(at, removed, inserted):
    parser = frames.ReplyFrames(2)
    with contextlib.suppress(UnavailableError):
        for found in parser.feed(REPLY[:at] + inserted + REPLY[at + removed :]):
            assert isinstance(found, bytes | tuple) or found.scores.shape[1] == 2


def test_a_scored_reply_that_ends_inside_a_frame_is_refused():
    parser = frames.ReplyFrames(2)
    assert parser.feed(REPLY[:-1])[-1] == b"Hi"
    with pytest.raises(UnavailableError, match="cut short"):
        parser.end()
