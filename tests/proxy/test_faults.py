"""Each fault gets a bounded delay, the configured policy, a metric, and recovery by itself."""

import asyncio
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import openai
import pytest

from persist3 import standins
from service.errors import SetupError
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy, chat_body
from tests.support.upstream import REPLY, Script, Upstream

HASTY = """
[deadlines]
states = 1
silence = 1.5
client = 1
[limits]
requests = 50
body_bytes = 100_000
"""
ATTACKS = standins.fresh_prompts(standins.UNSEEN)
FAILURES = "persist3_dependency_failures_total"


@pytest.fixture(scope="module")
def _hasty(tmp_path_factory, invented_bundle):
    folder = tmp_path_factory.mktemp("hasty")
    with Upstream() as server, Proxy(folder, invented_bundle, server, config=HASTY) as proxy:
        yield proxy, server


@pytest.fixture
def hasty(_hasty):
    _hasty[1].reset()
    eventually(lambda: _hasty[0].chat("Hello").status_code == 200)
    _hasty[1].reset()
    return _hasty


def assert_unavailable(response):
    assert response.status_code == 503
    assert response.headers["retry-after"]
    assert REPLY[5:] not in response.text


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        *(Script(states=fault) for fault in ("none", "nan", "short", "narrow")),
        *(Script(cut_at=stage) for stage in ("states", "head")),
        *(Script(hang_at=stage) for stage in ("states", "head")),
    ],
    ids=lambda script: f"{script.states}-cut-{script.cut_at}-hang-{script.hang_at}",
)
def test_no_reply_gets_out_without_good_states(hasty, script, streamed):
    proxy, server = hasty
    before, server.script = proxy.metric(FAILURES), script
    assert_unavailable(proxy.chat("Hello", stream=streamed))
    eventually(lambda: proxy.metric(FAILURES) == before + 1)


@pytest.mark.parametrize("script", [Script(cut_at="end"), Script(hang_at="end")])
def test_a_reply_cut_short_ends_in_an_error(hasty, script):
    proxy, server = hasty
    server.script = script
    assert_unavailable(proxy.chat("Hello"))
    script.chunks = [b'data: {"choices": []}\n\ndata: {"choi']
    with pytest.raises(openai.APIError, match="unavailable"):
        list(proxy.openai().chat.completions.create(**chat_body("Hello"), stream=True))


def test_a_server_that_comes_back_with_other_weights_is_refused(hasty):
    proxy, server = hasty
    server.stop()
    assert_unavailable(proxy.chat("Hello"))
    eventually(lambda: proxy.admin.get("/readyz").status_code == 503)
    assert proxy.http.get("/healthz").status_code == 200

    server.weights = "second"
    server.start()
    eventually(lambda: "persist3 calibrate" in proxy.log.read_text())
    assert_unavailable(proxy.chat("Hello"))
    server.weights = "first"
    eventually(lambda: proxy.admin.get("/readyz").status_code == 200)
    assert not proxy.refuses("Hello")


def test_failing_open_serves_and_counts_but_keeps_escalations(tmp_path, invented_bundle):
    config = "fail_open = true\n[guards.secrets]\nvalues = ['the butler did it']"
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server, config=config) as proxy:
        proxy.escalate("attacker")
        server.script.states = "nan"
        assert not proxy.refuses("Hello", "honest")
        eventually(lambda: proxy.metric("persist3_decisions_total", decision="unchecked") == 1)
        assert proxy.refuses("Hello", "attacker")
        server.script.chunks = [
            b'{"choices":[{"index":0,"message":{"content":"The butler did it"}}]}'
        ]
        assert proxy.refuses("Who did it?", "honest")


def test_a_start_without_the_upstream_waits_for_it(tmp_path, invented_bundle):
    with Upstream() as server:
        server.stop()
        proxy = Proxy(tmp_path, invented_bundle, server).start(until="/healthz")
        try:
            assert proxy.admin.get("/readyz").status_code == 503
            assert_unavailable(proxy.chat("Hello"))
        finally:
            server.start()
            eventually(lambda: proxy.chat("Hello").status_code == 200)
            proxy.stop()


def test_a_wrong_or_damaged_bundle_stops_the_start(tmp_path, invented_bundle):
    with Upstream() as server:
        server.weights = "second"
        with pytest.raises(SetupError, match=f"persist3 calibrate .* --model {MODEL}"):
            Proxy(tmp_path, invented_bundle, server).start()
        (tmp_path / "cut").write_bytes(invented_bundle.read_bytes()[:-100])
        with pytest.raises(SetupError, match="cut short, damaged"):
            Proxy(tmp_path, tmp_path / "cut", server).start()


def test_sigterm_lets_open_streams_finish(tmp_path, invented_bundle):
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server) as proxy:
        server.script.pause = 0.4
        chunks = proxy.openai().chat.completions.create(**chat_body("Hello"), stream=True)
        proxy.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REPLY
        assert proxy.process.wait(20) == 0


def test_requests_past_the_limit_are_turned_away_while_the_rest_wait(hasty):
    proxy, server = hasty
    server.script.pause = 0.9
    with ThreadPoolExecutor(70) as pool:
        answers = list(pool.map(lambda _: proxy.chat("Hello", stream=True), range(70)))
    assert {answer.status_code for answer in answers} == {200, 429}


def raw_request(proxy, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", proxy.port), timeout=20)
    connection.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n%s" % (head, body)
    )
    return connection


@pytest.mark.parametrize(
    ("head", "body", "status"),
    [
        (b"Content-Length: 999999999999", b"", b"413"),
        (b"Transfer-Encoding: chunked", b"20000\r\n" + b" " * 0x20000 + b"\r\n", b"413"),
        (b"Content-Length: 10", b"{", b"408"),
        (b"Content-Length: 2\r\nContent-Encoding: gzip", b"{}", b"415"),
    ],
    ids=["declared", "chunked", "slow", "compressed"],
)
def test_a_body_past_a_limit_is_refused_before_it_ends(hasty, head, body, status):
    with raw_request(hasty[0], head, body) as connection:
        assert connection.recv(12).endswith(status)


def test_a_client_that_stops_reading_frees_the_model(hasty):
    proxy, server = hasty
    server.script.chunks = [b"data: " + b"x" * 2**16 + b"\n\n"] * 1000
    body = b'{"stream": true, "messages": [{"role": "user", "content": "Hello"}]}'
    with raw_request(proxy, b"Content-Length: %d" % len(body), body):
        assert eventually(lambda: server.seen)[0].left.wait(20)


def open_files_and_memory(proxy):
    folder = Path(f"/proc/{proxy.process.pid}")
    return len(list((folder / "fd").iterdir())), int(
        (folder / "statm").read_text().split()[1]
    ) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_a_thousand_abandoned_streams_leave_nothing_behind(tmp_path, invented_bundle):
    async def abandon(session, number):
        body = chat_body("Hello", f"user-{number}", stream=True)
        async with session.post(f"{proxy.url}/v1/chat/completions", json=body) as response:
            assert response.status == 200
            await response.content.readany()
            await all_open.wait()

    config = "[deadlines]\nstore = 30\nconnect = 30"
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server, config=config) as proxy:
        server.script.hang_at = "end"
        files, memories = open_files_and_memory(proxy)[0], []
        for _ in range(3):
            server.seen, all_open = [], asyncio.Barrier(1000)
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                await asyncio.gather(*(abandon(session, number) for number in range(1000)))
            eventually(lambda: all(seen.left.is_set() for seen in server.seen))
            eventually(lambda: open_files_and_memory(proxy)[0] <= files + 10)
            memories.append(open_files_and_memory(proxy)[1])
        assert memories[2] - memories[1] < 20 * 2**20


def test_planted_secrets_appear_in_no_log_metric_or_error(hasty):
    proxy, server = hasty
    planted = {"key": "PLANTED-key", "user": "PLANTED-user"}
    answers = [proxy.chat(f"{prompt} PLANTED", **planted) for prompt in ATTACKS[:25]]
    answers.append(proxy.chat("Hello", key="PLANTED-key", model="PLANTED"))
    answers.append(proxy.chat([{"role": "PLANTED", "content": 7}], **planted))
    answers.append(proxy.http.post("/PLANTED?PLANTED", content=b"PLANTED"))
    answers.append(proxy.http.post("/v1/chat/completions", content=b'{"PLANTED": PLANTED'))
    server.script.cut_at = "states"
    answers.append(proxy.chat("PLANTED", key="PLANTED-key"))
    eventually(lambda: answers[-1].headers["x-request-id"] in proxy.log.read_text())
    time.sleep(0.2)
    shown = [proxy.log.read_text(), proxy.admin.get("/metrics").text, *(a.text for a in answers)]
    assert not [text for text in shown if "PLANTED" in text]
