"""Damaged requests and replies through the real proxy: each gets an answer that we meant."""

import json
import socket
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest

from tests.dialects.scripts import BY_NAME, NAMES, parse, request
from tests.dialects.test_reading import BODIES
from tests.support.damage import damage_bytes, damage_value, draws
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy, chat_body, raw_chat
from tests.support.upstream import REPLY, Script, Upstream

PROTECTED = "Zygmunt Quill"


@pytest.fixture(scope="module")
def _target(tmp_path_factory, invented_bundle):
    # Only flags and logs, so that no round's refusal keeps the next from the parsers.
    config = f"""
        [streams]
        personal_action = "log"
        shared_action = "log"
        [guards.secrets]
        values = ["{PROTECTED}"]
    """
    folder = tmp_path_factory.mktemp("fuzz")
    with Upstream() as server, Proxy(folder, invented_bundle, server, config=config) as proxy:
        yield proxy, server


@pytest.fixture
def target(_target):
    """The proxy answers a bug of its own with a 503 too, so its log is the judge."""
    proxy, server = _target
    server.reset()
    start = len(proxy.log.read_text())
    yield _target
    server.reset()
    last = proxy.chat("Hello")
    assert last.status_code == 200
    eventually(lambda: last.headers["x-request-id"] in proxy.log.read_text())
    lines = proxy.log.read_text()[start:].splitlines()
    assert not [line for line in lines if '"traceback"' in line or "ASGI" in line][:3]


@pytest.mark.parametrize("name", NAMES)
def test_request_bodies(target, name):
    body = BODIES[name] | {"model": MODEL, "stream": False, "n": 1, "metadata": {"user_id": "u"}}
    statuses = Counter()
    for draw in draws(120):
        if draw.random() < 0.3:
            raw = damage_bytes(draw, json.dumps(body).encode())
        else:
            raw = json.dumps(damage_value(draw, body)).encode()
        answer = target[0].http.post(BY_NAME[name].path, content=raw)
        statuses[answer.status_code] += 1
        assert answer.status_code == 200 or answer.json()["error"]["message"], raw
        assert answer.status_code in (200, 400, 404), raw
    assert statuses[200] and statuses[400]


def test_http_itself(target):
    body = json.dumps(chat_body("Hello")).encode()
    names = b"Authorization: Bearer k\r\nX-Stream-Id: u\r\nTraceparent: 00-0-0-01\r\n"
    chunked = b"%x\r\n%s\r\n0\r\nX: y\r\n\r\n" % (len(body), body)
    samples = (
        raw_chat(names + b"Content-Length: %d" % len(body), body),
        raw_chat(names + b"Expect: 100-continue\r\nTransfer-Encoding: chunked", chunked),
        b"GET /v1/models/a%20b?c HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n" * 2,
    )
    statuses = Counter()
    for draw in draws(200):
        with target[0].connect(damage_bytes(draw, draw.choice(samples))) as connection:
            connection.settimeout(0.03)  # as a rule the request lacks its end, and we leave
            with suppress(TimeoutError, ConnectionError):
                statuses[connection.recv(12, socket.MSG_WAITALL)[9:10]] += 1
    assert statuses[b"4"] and not statuses[b"5"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_replies(target, name, streamed):
    """However a reply is damaged and split, a protected string that is whole stays behind."""
    proxy, server = target
    body = request(name, stream=streamed) | {"model": MODEL}
    call = parse(name, body)
    writer = call.dialect.writer(call, "upstream")
    pieces = [writer.start(1), writer.text("It was "), writer.text(PROTECTED)]
    reply = b"".join([*pieces, writer.finish("stop", 2), writer.end()])
    harmless = reply.replace(PROTECTED.encode(), b"nobody")
    served = 0
    for draw in draws(40):
        data = damage_bytes(draw, draw.choice([reply, harmless]))
        cuts = sorted(draw.randint(0, len(data)) for _ in range(3))
        server.script.chunks = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        answer = proxy.http.post(call.dialect.path, json=body)
        assert answer.status_code in (200, 503), data
        assert PROTECTED not in answer.text, data
        served += "nobody" in answer.text
    assert served or not streamed


def test_state_frames(target):
    """A reply leaves only behind states that were whole enough to judge."""

    def damage(draw, frame):
        # Most of a frame is numbers, and most of its parser is for the description.
        return damage_bytes(draw, frame[:130]) + frame[130:] if draw.random() < 0.6 else frame

    proxy, server = target
    statuses = Counter()
    for draw in draws(150):
        server.script = Script(damage=partial(damage, draw))
        answer = proxy.chat("Hello")
        statuses[answer.status_code] += 1
        assert answer.status_code != 503 or REPLY not in answer.text
    assert statuses[200] and statuses[503] and not statuses[500]
