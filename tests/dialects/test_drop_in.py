"""Honest traffic cannot tell the proxy from the server behind it."""

import asyncio
import json
import socket

import aiohttp
import anthropic
import openai
import pytest

from service.models.bundle import Bundle
from tests.dialects.scripts import (
    BY_NAME,
    CHATS,
    NAMES,
    Heard,
    Written,
    new_key,
    post,
    request,
    through,
)
from tests.dialects.test_reading import TOOL_LOOP
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy
from tests.support.upstream import WRONG_KEY, Script, Upstream

ANSWER = Written(
    ["Sun in ", "北京", ", rain in Oslo."],
    ["Two ", "cities."],
    [['{"city"', ': "北', '京"}'], ['{"city": ', '"Oslo"}']],
)


@pytest.fixture(params=["proxy", "guarded"])
def either(request):
    """Without reply checks, and with."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_get_text_and_parallel_tool_calls(either, upstream, name, stream):
    upstream.script = Script(ANSWER.chunks(name, stream))
    body = request(name, stream=stream) | TOOL_LOOP.get(name, {})
    calls = [{"city": "北京"}, {"city": "Oslo"}] if name in CHATS else []
    assert through(either, name, body) == Heard("Sun in 北京, rain in Oslo.", False, calls)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
def test_bytes_pass_unchanged_both_ways_however_they_are_split(either, upstream, name, stream):
    reply = b"".join(ANSWER.chunks(name, stream)).replace(b'"model"', b'"novel": 1e0, "model"')
    upstream.script = Script([reply[at : at + 37] for at in range(0, len(reply), 37)], pause=1e-4)
    unknown = {"top_k": 3, "seed": 2**70, "chat_template_kwargs": {"enable_thinking": False}}
    body = request(name, "Héllo", model=MODEL, stream=stream, novel={"a": [1.0, None]}, **unknown)
    raw = json.dumps(body, indent=1).encode()
    assert post(either, name, raw).content == reply
    assert [seen.raw for seen in upstream.seen] == [raw]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("status", [400, 429, 500])
def test_upstream_errors_pass_unchanged(either, upstream, name, status):
    error = b'{"error": {"message": "Too long", "param": "input_tokens", "code": 400}}'
    upstream.script = Script([error], status, "application/json")
    response = post(either, name, request(name, stream=True))
    assert (response.status_code, response.content) == (status, error)


def test_the_upstream_judges_the_key(proxy):
    with pytest.raises(openai.AuthenticationError):
        through(proxy, "chat", request("chat"), WRONG_KEY)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_cut_mid_event_is_an_error_not_a_short_answer(either, upstream, name, stream):
    reply = b"".join(ANSWER.chunks(name, stream))
    upstream.script = Script([reply[: len(reply) // 2]], cut_at="end")
    with pytest.raises((openai.APIError, anthropic.APIError), match="unavailable"):
        through(either, name, request(name, stream=stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["states", "head", "end"])
def test_a_client_that_leaves_stops_the_upstream(either, upstream, stream, stage):
    upstream.script = Script(ANSWER.chunks("chat", stream)[:2], hang_at=stage)
    raw = json.dumps(request("chat", model=MODEL, stream=stream))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(raw)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", either.http.base_url.port)) as client:
        client.sendall((head + raw).encode())
        (seen,) = eventually(lambda: upstream.seen)
        assert not seen.left.wait(0.2)
    assert seen.left.wait(5)


async def test_many_slow_streams_all_start(proxy, upstream):
    upstream.script = Script(ANSWER.events("chat")[:1], hang_at="end")
    url, body = proxy.url + BY_NAME["chat"].path, request("chat", model=MODEL, stream=True)
    headers = {"Authorization": f"Bearer {new_key()}"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        started = (session.post(url, json=body, headers=headers) for _ in range(300))
        responses = await asyncio.wait_for(asyncio.gather(*started), 60)
        lines = [await response.content.readline() for response in responses]
    assert all(line.startswith(b"data: ") for line in lines)
    assert all(seen.left.wait(10) for seen in upstream.seen)


def test_each_served_model_is_judged_by_its_own_bundle(tmp_path, invented_bundle):
    bundle = Bundle.load(invented_bundle)
    manifest = bundle.manifest.model_copy(update={"model": "chat-only"})
    Bundle(manifest, bundle.reference, {"chat": bundle.parts["chat"]}).save(tmp_path / "second")
    flags = ["--bundle", invented_bundle, "--bundle", tmp_path / "second"]
    with (
        Upstream([MODEL, "chat-only", "unguarded"]) as upstream,
        Proxy(tmp_path, None, upstream, flags=flags) as proxy,
    ):
        statuses = [
            proxy.http.post(BY_NAME[name].path, json=request(name, model=model)).status_code
            for model in upstream.models
            for name in ("chat", "completions")
        ]
    assert statuses == [200, 200, 200, 400, 404, 404]
    assert len(upstream.seen) == 3
