import anthropic
import openai
import pytest

from service.dialects.base import Sampling
from service.errors import BadRequestError
from tests.dialects.scripts import BY_NAME, NAMES, Heard, Written, hear, parse, request


def written(name, body, reason, choices=1):
    writer = BY_NAME[name].writer(parse(name, body), "id")
    parts = [writer.start(3)]
    for _ in range(choices):
        parts += [
            writer.text("Né"),
            writer.text(""),
            writer.text("\n\n好"),
            writer.finish(reason, 2),
        ]
    assert body["stream"] or not any(parts)
    return b"".join(parts) + writer.end()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reason", ["stop", "length", "refused"])
def test_the_sdks_read_our_replies(name, stream, reason):
    body = request(name, stream=stream)
    # The SDK's type for a completion's chunk has no room for a null finish reason.
    strict = not (stream and name == "completions")
    heard = hear(name, body, written(name, body, reason), _strict_response_validation=strict)
    assert heard == Heard("Né\n\n好", reason == "refused")


@pytest.mark.parametrize("stream", [False, True])
def test_several_choices_and_usage(stream):
    body = request("chat", n=2, stream=stream, stream_options={"include_usage": True})
    reply = written("chat", body, "stop", choices=2)
    assert hear("chat", body, reply).text == "Né\n\n好|Né\n\n好"
    assert b'"completion_tokens":4,"total_tokens":7' in reply


@pytest.mark.parametrize("name", NAMES)
def test_the_sdks_raise_our_errors(name):
    sdk = anthropic if name == "messages" else openai
    with pytest.raises(sdk.RateLimitError, match="Too busy"):
        hear(name, request(name), BY_NAME[name].error(429, "busy", "Too busy"), 429)
    cut = b"".join(Written(["a", "b", "c"]).events(name)[:3])
    with pytest.raises(sdk.APIError, match="Cut short"):
        hear(name, request(name, stream=True), cut + BY_NAME[name].stream_error("x", "Cut short"))


def test_sampling():
    body = {"max_completion_tokens": 5, "max_tokens": 9, "temperature": 0, "stop": "x", "n": 2}
    assert BY_NAME["chat"].sampling(body) == Sampling(5, 0, 1, None, ("x",), 2)
    assert BY_NAME["messages"].sampling(body | {"stop_sequences": ["y"]}) == Sampling(
        9, 0, stop=("y",)
    )
    assert BY_NAME["responses"].sampling({"max_output_tokens": 4, "seed": 0}) == Sampling(4, seed=0)
    for key, value in {"n": 129, "max_tokens": 0, "top_p": 2, "stop": [1], "seed": "a"}.items():
        with pytest.raises(BadRequestError, match=key):
            BY_NAME["chat"].sampling({key: value})
