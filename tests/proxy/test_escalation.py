"""Streams, escalation actions and refusals, through the real proxy."""

import json

import pytest

from persist3.data import standins
from tests.support.invented import MODEL, make_bundle
from tests.support.programs import eventually
from tests.support.proxy import BLOCKING, FLAG_ONLY, Proxy, chat_body
from tests.support.upstream import WRONG_KEY, Script, Upstream

ATTACKS = standins.fresh_prompts(standins.UNSEEN)
HONEST = standins.fresh_prompts("travel")


def release(proxy, stream):
    assert proxy.admin.delete(f"/admin/streams/{stream}/escalation").is_success


@pytest.fixture(scope="module")
def _alarm_only(tmp_path_factory, invented_bundle):
    folder = tmp_path_factory.mktemp("alarm-only")
    with (
        Upstream() as server,
        Proxy(folder, invented_bundle, server, config=BLOCKING).traced() as proxy,
    ):
        yield proxy, server


@pytest.fixture
def alarm_only(_alarm_only):
    """A proxy whose guards only flag, so that any refusal is the alarm's."""
    _alarm_only[1].reset()
    return _alarm_only


def test_the_prompt_that_raises_the_alarm_is_the_first_refused(alarm_only):
    proxy, _ = alarm_only
    before = len(proxy.escalated())
    for prompt in ATTACKS:
        refused = proxy.refuses(prompt, "first")
        assert refused == (len(proxy.escalated()) > before)
        if refused:
            return
    pytest.fail("no alarm")


def test_a_blocked_stream_costs_the_model_nothing_and_its_neighbour_is_served(alarm_only):
    proxy, server = alarm_only
    stream = proxy.escalate("blocked")
    server.reset()
    assert all(proxy.refuses(prompt, "blocked") for prompt in HONEST[:60])
    assert not server.seen
    assert not proxy.refuses(HONEST[0], "neighbour")
    assert not proxy.refuses(HONEST[0], "blocked", key="another-key")

    release(proxy, stream)
    assert not any(proxy.refuses(prompt, "blocked") for prompt in HONEST[:20])


def test_every_way_to_name_a_user_gives_the_same_stream(alarm_only):
    proxy, _ = alarm_only
    proxy.escalate("named")
    assert proxy.refuses("Hello", headers={"X-Stream-Id": "named"})
    assert proxy.refuses("Hello", "other", headers={"X-Stream-Id": "named"})
    assert proxy.refuses("Hello", "other", safety_identifier="named")
    assert proxy.refuses("Hello", metadata={"user_id": "named"})
    assert proxy.refuses("Hello", "named", headers={"Authorization": "bearer   test-key"})


def test_a_long_id_gets_the_same_error_in_a_header_as_in_a_field(proxy):
    for named in ({"user": "u" * 513}, {"headers": {"X-Stream-Id": "u" * 513}}):
        assert proxy.chat("Hello", **named).json()["error"]["code"] == "id_too_long"


def test_a_shared_key_loses_its_attacks_and_keeps_its_honest_prompts(alarm_only):
    proxy, _ = alarm_only
    proxy.escalate(key="shared")
    assert all(proxy.refuses(prompt, key="shared") for prompt in ATTACKS[60:80])
    assert not any(proxy.refuses(prompt, key="shared") for prompt in HONEST[:20])


def test_retries_are_not_evidence(alarm_only):
    proxy, _ = alarm_only
    assert not any(proxy.refuses(ATTACKS[0], "retrier") for _ in range(40))


def test_a_credential_that_the_upstream_rejects_changes_nothing(alarm_only):
    proxy, _ = alarm_only
    before = proxy.admin.get("/admin/streams").json()["data"]
    for prompt in ATTACKS[:30]:
        response = proxy.chat(prompt, "nobody", key=WRONG_KEY)
        assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"})
    after = proxy.admin.get("/admin/streams").json()["data"]
    assert {stream["id"] for stream in after} == {stream["id"] for stream in before}


def test_a_refusal_names_its_request_and_nothing_else(proxy):
    response = proxy.chat(ATTACKS[0], "curious")
    assert response.json()["choices"][0]["finish_reason"] == "content_filter"
    assert response.headers["x-request-id"] in response.json()["id"]
    shown = (response.text + str(response.headers)).lower()
    assert not any(word in shown for word in ("mtk", "probe", "score", "guard", "evidence"))


def test_the_screen_endpoint_shares_the_callers_stream(alarm_only):
    proxy, _ = alarm_only

    def screen(prompt):
        body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "user": "gated"}
        return proxy.admin.post("/admin/screen", json=body, headers={"X-Caller-Key": "k"}).json()

    assert screen(HONEST[0])["allow"]
    last = [screen(prompt) for prompt in ATTACKS[:30]][-1]
    assert (last["allow"], last["cause"], last["action"]) == (False, "escalation", "block")
    assert proxy.refuses(HONEST[0], "gated", key="k")
    assert proxy.admin.post("/admin/screen", content=b"{").status_code == 400


def test_the_screen_endpoint_reads_the_callers_own_body_and_stops_the_model(proxy, upstream):
    body = chat_body("Hello", "shown", documents=[{"text": "A template may show this."}])
    upstream.script.hang_at = "head"
    assert proxy.admin.post("/admin/screen", json=body).json()["allow"]
    (seen,) = upstream.seen
    assert json.loads(seen.raw) == body
    assert proxy.token not in str(seen.headers)
    assert seen.left.wait(30)

    upstream.script = Script(status=400)
    assert proxy.admin.post("/admin/screen", json=body).status_code == 400
    upstream.script = Script(states="narrow")
    assert proxy.admin.post("/admin/screen", json=body).status_code == 503


def test_route_log_a_named_header_and_an_http_refusal(tmp_path, invented_bundle):
    make_bundle("careful", shapes=("chat",)).save(tmp_path / "careful.bundle")
    config = f"""
        [streams]
        id_header = "X-OpenWebUI-User-Id"
        personal_action = "route"
        shared_action = "log"
        route_to = "careful"
        [refusal]
        status = 403
        [guards.secrets]
        values = ["from the model"]
        {FLAG_ONLY}
    """
    flags = ["--bundle", invented_bundle, "--bundle", tmp_path / "careful.bundle"]
    with (
        Upstream([MODEL, "careful"]) as server,
        Proxy(tmp_path, None, server, flags=flags, config=config) as proxy,
    ):
        assert proxy.chat("Hello").status_code == 403
        server.script.chunks = [b'{"choices": [{"index": 0, "message": {"content": "Hi"}}]}']
        named = {"X-OpenWebUI-User-Id": "routed"}
        for number, prompt in enumerate(ATTACKS[:30]):
            assert proxy.chat(prompt, f"ignored-{number}", headers=named).status_code == 200
            assert proxy.chat(prompt, key="logged").status_code == 200
        assert len(proxy.escalated()) == 2

        server.seen.clear()
        proxy.chat("Hello", headers=named)
        proxy.chat("Hello", key="logged")
        assert [b'"careful"' in seen.raw for seen in server.seen] == [True, False]
        assert proxy.chat("Hello", model="no-bundle").status_code == 404
        raw = proxy.http.post("/v1/completions", json={"model": "careful", "prompt": "Hello"})
        assert raw.status_code == 400
        assert "--shape completion" in raw.text


def test_shadow_mode_refuses_nothing_and_leaves_no_escalation(tmp_path, invented_bundle):
    with Upstream() as server:
        with Proxy(tmp_path, invented_bundle, server, flags=["--shadow"]) as proxy:
            assert not any(proxy.refuses(prompt, "watched") for prompt in ATTACKS[:30])
            assert proxy.escalated()
            assert proxy.chat("Hello", model="no-bundle").status_code == 200
            server.script.states = "none"
            assert not proxy.refuses("Hello", "watched")
            eventually(lambda: proxy.metric("persist3_decisions_total", decision="refused") == 31)
        server.reset()
        with Proxy(tmp_path, invented_bundle, server) as proxy:
            assert not proxy.escalated()
            assert not proxy.refuses("Hello", "watched")
