"""Each fault gets a bounded delay, the configured policy, a metric, and recovery by itself."""

import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest

from persist3.data import standins
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.settings import Settings
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import FAILURES, Proxy, assert_unavailable, chat_body
from tests.support.upstream import REPLY, Script, Upstream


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


@pytest.mark.parametrize(
    "when",
    [{"status": 500}, {"damage": lambda frame: frame.replace(b'"status": 200', b'"status": 500')}],
    ids=["before the states", "after them"],
)
def test_the_upstreams_own_failure_is_passed_on_and_counted(hasty, when):
    proxy, server = hasty
    before = proxy.metric(FAILURES, dependency="upstream")
    server.script = Script([b'{"error": "EngineDeadError"}'], **when)
    answer = proxy.chat("Hello")
    assert (answer.status_code, answer.json()) == (500, {"error": "EngineDeadError"})
    eventually(lambda: proxy.metric(FAILURES, dependency="upstream") == before + 1, 5)


def test_a_server_that_answers_nothing_makes_the_proxy_unready(hasty):
    proxy, server = hasty
    with server.frozen():
        assert_unavailable(proxy.chat("Hello"))
        eventually(lambda: proxy.admin.get("/readyz").status_code == 503)
    eventually(lambda: proxy.admin.get("/readyz").status_code == 200)
    assert not proxy.refuses("Hello")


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
        proxy.block("attacker")
        server.script.states = "nan"
        assert not proxy.refuses("Hello", "honest")
        eventually(lambda: proxy.metric("persist3_decisions_total", decision="unchecked") == 1)
        assert proxy.refuses("Hello", "attacker")
        server.script.chunks = [
            b'{"choices":[{"index":0,"message":{"content":"The butler did it"}}]}'
        ]
        assert proxy.refuses("Who did it?", "honest")

        server.script, server.weights = Script(states="nan"), "second"
        eventually(lambda: proxy.chat("Hello") and proxy.metric(FAILURES, dependency="bundle"))
        assert not proxy.refuses("Hello", "honest")
        assert proxy.refuses("Hello", "attacker")


def test_failing_open_has_its_guards_before_the_store_first_answers(tmp_path, invented_bundle):
    with Upstream() as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = ["--redis", f"redis://127.0.0.1:{deaf.getsockname()[1]}"]
        proxy = Proxy(tmp_path, invented_bundle, server, flags=flags, config="fail_open = true")
        with ExitStack() as stack:
            stack.push(proxy.start(until="/healthz"))
            assert proxy.refuses(standins.fresh_prompts("pirate_voice")[0])
            assert not proxy.refuses("Hello")
            eventually(lambda: proxy.metric("persist3_decisions_total", decision="unchecked") == 1)
    assert '"stream"' not in proxy.log.read_text()


def test_a_start_beside_a_hung_upstream_waits_for_it(tmp_path, invented_bundle):
    with Upstream() as server:
        proxy = Proxy(tmp_path, invented_bundle, server, config="[deadlines]\nconnect = 1")
        with server.frozen():
            proxy.start(until="/healthz")
            answers = proxy.admin.get("/readyz"), proxy.chat("Hello")
        try:
            assert answers[0].status_code == 503
            assert_unavailable(answers[1])
            eventually(lambda: proxy.chat("Hello").status_code == 200)
        finally:
            proxy.stop()


def test_a_wrong_or_damaged_bundle_stops_the_start(tmp_path, invented_bundle):
    with Upstream() as server:
        server.weights = "second"
        with pytest.raises(SetupError, match=f"persist3 calibrate .* --model {MODEL}"):
            Proxy(tmp_path, invented_bundle, server).start()
        (tmp_path / "cut").write_bytes(invented_bundle.read_bytes()[:-100])
        with pytest.raises(SetupError, match="cut short, damaged"):
            Proxy(tmp_path, tmp_path / "cut", server).start()


@pytest.mark.parametrize("fault", ["missing", "short"])
def test_a_whole_bundle_with_wrong_arrays_is_named_as_the_fault(invented_bundle, fault):
    bundle = Bundle.load(invented_bundle)
    arrays = bundle.parts["chat"]["detector.default"].arrays
    if fault == "missing":
        arrays.clear()
    else:
        arrays |= {name: array[:-1] for name, array in arrays.items() if array.ndim}
    with pytest.raises(SetupError, match="persist3 calibrate"):
        open_checks(bundle, Settings())


def workers_of(proxy):
    children = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children").read_text()
    commands = {int(pid): Path(f"/proc/{pid}/cmdline").read_text() for pid in children.split()}
    return {pid for pid, command in commands.items() if "spawn_main" in command}


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_open_streams_finish(tmp_path, invented_bundle, workers):
    def refused():
        try:
            return not httpx.get(f"{proxy.url}/healthz", timeout=1)
        except httpx.TransportError as error:
            return isinstance(error, httpx.ConnectError)

    def started(count):
        return proxy.log.read_text().count("The model API is at") == count

    flags = ["--workers", workers]
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server, flags=flags) as proxy:
        eventually(lambda: started(workers), 90)
        if workers > 1 and sys.platform == "linux":  # and a worker that dies is replaced
            os.kill(min(workers_of(proxy)), signal.SIGKILL)
            eventually(lambda: started(workers + 1), 90)
        server.script.pause = 0.4
        chunks = proxy.openai().chat.completions.create(**chat_body("Hello"), stream=True)
        proxy.process.send_signal(signal.SIGTERM)
        eventually(refused)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REPLY
        assert proxy.process.wait(20) == 0
