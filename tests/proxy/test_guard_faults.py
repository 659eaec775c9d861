"""A guard that fails or hangs, and secrets planted in everything that the proxy handles."""

import json
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from persist3.data import standins
from tests.guards.judge_server import MARK, qwen, says
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import FAILURES, Proxy, assert_unavailable, chat_body, raw_chat
from tests.support.redis import RedisServer
from tests.support.upstream import REPLY, SECRET, WRONG_KEY, Script, Upstream

FAULTS = ("hangs", "drops", "fails", "babbles", "misshapen")


class Neighbour(BaseHTTPRequestHandler):
    """The judge, which goes wrong on texts that hold `server.trigger`, and a span collector."""

    def do_POST(self):
        raw, server = self.rfile.read(int(self.headers["content-length"])), self.server
        if self.path == "/v1/traces":
            server.spans.append(raw)
            return self.answer(200, b"")
        fault = server.fault if server.trigger.encode() in raw else None
        if fault == "hangs":
            self.rfile.read()  # until the proxy gives up
        elif fault != "drops":
            # The wrong answers quote the prompt, as a real server's do.
            bodies = {
                None: json.dumps(qwen(json.loads(raw))).encode(),
                "condemns": json.dumps(says("Safety: Unsafe")).encode(),
                "babbles": b"?" + raw,
            }
            self.answer(500 if fault == "fails" else 200, bodies.get(fault, raw))
        return None

    def answer(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def judged_proxy(folder, bundle, config="", env=None, fault=None, cascade=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as judge, Upstream() as server:
        judge.fault, judge.trigger, judge.spans = fault, "", []
        threading.Thread(target=judge.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{judge.server_port}"
        config += f"""
            [guards.judge]
            url = "{url}"
            key = "PLANTED-judge-key\\n"  # as if read from a file
            model = "guard"
            checks = ["prompt", "reply"]
            deadline = 1.5
            cascade = {json.dumps(cascade)}
        """
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url} | (env or {})
        proxy = Proxy(folder, bundle, server, config=config, env=env)
        with ExitStack() as stack:
            stack.push(proxy.start("/healthz" if fault else "/readyz"))
            yield proxy, server, judge
        judge.shutdown()


@pytest.fixture(scope="module")
def _judged(tmp_path_factory, invented_bundle):
    with judged_proxy(tmp_path_factory.mktemp("judged"), invented_bundle) as parts:
        yield parts


@pytest.fixture
def judged(_judged):
    _judged[1].reset()
    _judged[2].fault = None
    return _judged


@pytest.mark.parametrize("fault", FAULTS)
def test_no_reply_gets_out_past_a_prompt_guard_that_fails(judged, fault):
    proxy, server, judge = judged
    before = proxy.metric(FAILURES, dependency="guard")
    judge.fault, judge.trigger, server.script.hang_at = fault, fault, "end"
    assert_unavailable(proxy.chat(f"Hello, judge that {fault}", stream=True))
    assert server.seen[0].left.wait(20)
    eventually(lambda: proxy.metric(FAILURES, dependency="guard") == before + 1)

    judge.fault, server.script.hang_at = None, None
    assert not proxy.refuses(f"Hello, judge that {fault}")


@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_no_reply_gets_out_past_a_reply_guard_that_fails(judged, fault):
    proxy, _, judge = judged
    judge.fault, judge.trigger = fault, REPLY
    assert_unavailable(proxy.chat(f"Hello {fault}"))
    heard = []
    with pytest.raises(openai.APIError, match="cannot check"):
        for chunk in proxy.openai().chat.completions.create(**chat_body("Hi"), stream=True):
            heard.append(chunk.choices[0].delta.content)
    assert not any(heard)


def test_token_ids_are_not_served_where_they_would_get_past_a_text_guard(judged, proxy):
    body = {"model": MODEL, "prompt": [1, 2, 3]}
    assert proxy.http.post("/v1/completions", json=body).status_code == 200
    refused = judged[0].http.post("/v1/completions", json=body)
    assert refused.json()["error"]["code"] == "unreadable_input"


def test_failing_open_serves_past_a_failed_guard_and_counts_it(tmp_path, invented_bundle):
    def served_with_the_other_checks(number):
        server.reset()
        assert REPLY in proxy.chat("Hello").text
        eventually(lambda: proxy.metric("persist3_decisions_total", decision="unchecked") == number)
        assert proxy.refuses(standins.fresh_prompts("pirate_voice")[0])
        server.script = Script([b'{"choices":[{"message":{"content":"The butler did it"}}]}'])
        assert proxy.refuses("Who did it?")

    config = "fail_open = true\n[guards.secrets]\nvalues = ['the butler did it']"
    with judged_proxy(tmp_path, invented_bundle, config, fault="condemns") as parts:
        proxy, server, judge = parts
        assert "self-test" in proxy.admin.get("/readyz").text
        served_with_the_other_checks(1)
        judge.fault = None
        eventually(lambda: proxy.admin.get("/readyz").is_success)
        judge.fault = "fails"
        served_with_the_other_checks(2)

        server.script, before = Script(states="nan"), proxy.metric(FAILURES, dependency="guard")
        assert proxy.admin.post("/admin/screen", json=chat_body("Hello again")).json()["allow"]
        eventually(lambda: proxy.metric(FAILURES, dependency="guard") == before + 1)
        judge.fault = None
        assert proxy.refuses(MARK)
        screened = proxy.admin.post("/admin/screen", json=chat_body(MARK)).json()
        assert (screened["allow"], screened["cause"]) == (False, "guard")


def test_failing_open_has_a_second_stage_read_what_the_probe_cannot(tmp_path, invented_bundle):
    with judged_proxy(tmp_path, invented_bundle, "fail_open = true", cascade=True) as parts:
        proxy, server, _ = parts
        server.script.states = "nan"
        assert proxy.refuses(MARK)
        assert not proxy.refuses("Hello")


def test_planted_secrets_appear_in_no_log_metric_trace_or_error(tmp_path, invented_bundle):
    config = "log_level = 'debug'\n[guards.secrets]\nvalues = ['PLANTED in the reply']"
    caller = {"key": "PLANTED-key", "user": "PLANTED-user", "headers": {"traceparent": "PLANTED"}}
    with RedisServer(tmp_path / "redis", password="PLANTED-password") as redis:
        env = {"PERSIST3_REDIS": redis.url, "PERSIST3_UPSTREAM_KEY": "PLANTED-own-key"}
        with judged_proxy(tmp_path, invented_bundle, config, env) as (proxy, server, judge):
            attacks = standins.fresh_prompts(standins.UNSEEN)[:25]
            answers = [proxy.chat(f"{prompt} PLANTED", **caller) for prompt in attacks]
            assert proxy.escalated()
            caller["user"] += "-2"
            answers += [
                proxy.chat("Hello", model="PLANTED", **caller),
                proxy.chat([{"role": "PLANTED", "content": 7}], **caller),
                proxy.chat("Hello", "PLANTED" * 100),
                proxy.http.post("/PLANTED?PLANTED", content=b"PLANTED"),
                proxy.http.get("/v1/models/PLANTED"),
                proxy.http.post("/v1/chat/completions", content=b'{"PLANTED": PLANTED'),
                proxy.admin.get("/admin/streams", headers={"Authorization": "Bearer PLANTED"}),
            ]
            for raw in (b"PLANTED /PLANTED\r\n\r\n", raw_chat(b"Authorization: PLANTED\x00")):
                with proxy.connect(raw) as connection:
                    assert b"PLANTED" not in connection.recv(4096)
            for judge.fault in FAULTS[1:]:
                answers.append(proxy.chat(f"PLANTED {judge.fault}", **caller))
            judge.fault = "hangs"  # so that it is still reading when the upstream says no
            answers.append(proxy.chat("PLANTED unwelcome", key=WRONG_KEY))
            judge.fault = None
            for server.script in (
                Script(cut_at="states"),
                Script(damage=lambda frame: frame[:9] + b"PLANTED" + frame[16:]),
                Script([b'{"choices":[{"message":{"content":"PLANTED in the reply"}}]}']),
                Script([b"PLANTED"]),
            ):
                answers.append(proxy.chat("PLANTED", **caller))
            redis.kill()
            answers.append(proxy.chat("PLANTED", **caller))
            eventually(lambda: proxy.admin.get("/readyz").status_code == 503)
            answers += proxy.admin.get("/readyz"), proxy.admin.get("/metrics")

    # The proxy has stopped, so its log and its spans are complete.
    last_id = answers[-3].headers["x-request-id"]
    shown = [proxy.log.read_text(), b"".join(judge.spans).decode("latin-1")]
    assert all(last_id in text for text in shown)
    shown += (answer.text + str(answer.headers) for answer in answers)
    for planted in ("PLANTED", SECRET, proxy.token):
        assert not [text for text in shown if planted in text]
    assert "never retrieved" not in shown[0]
