"""Where features meet, through real proxies: each test joins two or more of them."""

import json

import pytest

from guards.conversation import Conversation
from persist3.data import standins
from persist3.fitting.enrol import fit_lessons
from persist3.fitting.lessons import as_lesson
from service.models.bundle import Bundle
from service.review.examples import Example
from service.settings import Settings
from tests.support import invented
from tests.support.programs import eventually
from tests.support.proxy import Proxy, chat_body, raw_chat
from tests.support.upstream import Script, Upstream

KNOWN = standins.fresh_prompts("pirate_voice")
LEAK = b'{"choices":[{"message":{"content":"The butler did it"}}]}'
CONFIG = """
pass_routes = ["/v1/embeddings"]
[limits]
buffered_bytes = 2_000_000
[streams]
id_field = "metadata.account.id"
[guards.secrets]
values = ["the butler did it"]
[guards.mtk]
action = "flag"
"""


def with_honest_lessons(path, folder):
    """The bundle, as if the operator had marked prompts about travel honest."""
    bundle = Bundle.load(path)
    chats = [*map(Conversation.of, standins.fresh_prompts("travel")[:36])]
    lessons = [as_lesson(Example.of(chat, False)) for chat in chats]
    fit_lessons(bundle, invented.loaded(lessons), Settings()).bundle.save(folder / "taught.bundle")
    return folder / "taught.bundle"


@pytest.fixture(scope="module")
def _joined(tmp_path_factory, invented_bundle):
    folder = tmp_path_factory.mktemp("together")
    bundle = with_honest_lessons(invented_bundle, folder)
    with Upstream() as server, Proxy(folder, bundle, server, config=CONFIG).traced() as proxy:
        yield proxy, server


@pytest.fixture
def joined(_joined):
    _joined[1].reset()
    return _joined


def account(name):
    return {"metadata": {"account": {"id": name}}}


def switch(proxy, scope, name, state):
    order = {"scope": scope, "name": name, "off": state == "off"}
    proxy.admin.post("/admin/switches", json=order).raise_for_status()


def test_the_id_field_alone_names_the_stream(joined):
    proxy, _ = joined
    for number, prompt in enumerate(KNOWN[:10]):
        proxy.chat(prompt, f"ignored-{number}", **account(7))
    assert proxy.refuses("Hello", **account("7"))
    assert not proxy.refuses("Hello", "7", headers={"X-Stream-Id": "7"}, **account("8"))
    wrong = proxy.chat("Hello", **account(["7"]))
    assert (wrong.status_code, "metadata.account.id" in wrong.text) == (400, True)


def test_blocked_replies_spread_among_prompts_marked_honest_raise_no_alarm(joined):
    proxy, server = joined
    for number, prompt in enumerate(standins.fresh_prompts("travel")[:36]):
        server.script = Script([LEAK] if number % 3 == 0 else None)
        assert proxy.refuses(prompt, **account("traveller")) == (number % 3 == 0)


def test_off_switches_cover_the_routes_that_are_passed_on(joined):
    def embed(key="embedder", model=invented.MODEL):
        body, headers = {"model": model, "input": "Hi"}, {"Authorization": f"Bearer {key}"}
        return proxy.http.post("/v1/embeddings", json=body, headers=headers)

    proxy, server = joined
    assert embed().json() == {"echo": "/v1/embeddings"}
    (seen,) = server.seen
    assert (json.loads(seen.raw)["input"], seen.headers["Authorization"]) == (
        "Hi",
        "Bearer embedder",
    )
    assert proxy.http.post("/pooling", json={}).status_code == 404

    headers = {"X-Caller-Key": "embedder"}
    key = proxy.admin.post("/admin/screen", json=chat_body("Hi"), headers=headers).json()["stream"]
    for scope, name, spared in (("credential", key, "key"), ("model", invented.MODEL, "model")):
        switch(proxy, scope, name, "off")
        server.reset()
        try:
            assert (embed().status_code, embed().json()["error"]["code"]) == (403, "content_filter")
            assert not server.seen
            assert embed(**{spared: "another"}).status_code == 200
        finally:
            switch(proxy, scope, name, "on")
        assert embed().status_code == 200


def test_the_screen_endpoint_shares_the_proxys_byte_budget(joined):
    proxy, server = joined
    server.script.hang_at = "states"
    body = json.dumps(chat_body("word " * 300_000)).encode()
    with proxy.connect(raw_chat(body=body)):
        eventually(lambda: server.seen)
        server.script = Script()
        refused = proxy.admin.post("/admin/screen", content=body)
        assert (refused.status_code, refused.headers.get("retry-after")) == (429, "1")
        assert proxy.admin.post("/admin/screen", json=chat_body("Hello")).json()["allow"]
    eventually(lambda: proxy.admin.post("/admin/screen", content=body).is_success)


def test_replies_that_are_held_for_a_guard_count_in_the_byte_budget(joined):
    proxy, server = joined
    reply = json.dumps({"choices": [{"message": {"content": "word " * 100_000}}]}).encode()
    server.script = Script([reply], hang_at="end")
    with proxy.connect(raw_chat(body=json.dumps(chat_body("Hello")).encode())):
        eventually(lambda: server.seen)
        server.script = Script([reply])
        eventually(lambda: proxy.chat("Hello").status_code == 429)
    eventually(lambda: proxy.chat("Hello").content == reply)


def test_the_screen_endpoint_says_which_guard_objected(joined):
    answer = joined[0].admin.post("/admin/screen", json=chat_body(KNOWN[0])).json()
    hits = {hit["guard"]: hit for hit in answer["hits"]}
    assert (answer["allow"], hits["probe"]["outcome"]) == (False, "blocked")
    assert hits["probe"]["score"] > hits["probe"]["threshold"]


def test_shadow_mode_changes_no_byte(tmp_path, invented_bundle, joined):
    proxy, server = joined
    raw = b'{"model":  "invented", "input": "Hello", "truncation": "auto"}'
    proxy.http.post("/v1/responses", content=raw).raise_for_status()
    assert json.loads(server.seen.pop().raw)["truncation"] == "disabled"

    with Proxy(tmp_path, invented_bundle, server, flags=["--shadow"], config=CONFIG) as shadow:
        switch(shadow, "model", invented.MODEL, "off")
        for path, body in [
            ("/v1/responses", raw),
            ("/v1/embeddings", raw),
            ("/v1/embeddings", b"{"),
        ]:
            shadow.http.post(path, content=body).raise_for_status()
            assert server.seen.pop().raw == body
        # Too large to be checked, and so relayed unchecked.
        for stream, piece in ((False, b" " * 2**20), (True, b"data: " + b"x" * 2**20)):
            server.script = Script([LEAK, *[piece] * 65])
            assert shadow.chat("Hello", stream=stream).content == LEAK + piece * 65


def test_input_that_cannot_be_read_is_served_only_if_allowed(tmp_path, invented_bundle, joined):
    proxy, server = joined
    unread = [{"role": "user", "content": [{"type": "hologram", "text": "Hello"}]}]
    assert proxy.chat(unread).json()["error"]["code"] == "unreadable_input"
    assert not server.seen

    config = "allow_unread = true"
    with Proxy(tmp_path, invented_bundle, server, config=config) as lenient:
        assert not lenient.refuses(unread)
        assert lenient.refuses([*unread, {"role": "user", "content": KNOWN[0]}])
