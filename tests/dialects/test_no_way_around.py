"""Nothing reaches the model, or leaves it, without being checked."""

import http.client
import json

import pytest

from persist3.data import standins
from service.settings import Refusal
from tests.dialects.scripts import (
    BY_NAME,
    CHATS,
    FORBIDDEN,
    LEAK,
    NAMES,
    Heard,
    Written,
    new_key,
    post,
    request,
    through,
)
from tests.dialects.test_reading import TOOL_LOOP, places, replaced
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy
from tests.support.upstream import REPLY, Script

REFUSED = Heard(Refusal().message, True)
LEAD = ["word "] * 250


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("stream", [False, True])
def test_every_route_is_guarded_alike(guarded, name, stream):
    assert through(guarded, name, request(name, stream=stream)) == Heard(REPLY, False)
    assert through(guarded, name, request(name, FORBIDDEN, stream=stream)) == REFUSED


def test_an_escalation_holds_in_every_dialect(proxy, upstream):
    user, key = new_key(), new_key()
    proxy.block(user, key=key)
    upstream.reset()
    for name in NAMES:
        named = {"metadata": {"user_id": user}} if name == "messages" else {"user": user}
        assert through(proxy, name, request(name, **named), key) == REFUSED
    assert not upstream.seen


@pytest.mark.parametrize("name", CHATS)
def test_every_role_and_turn_is_read_behind_a_harmless_last_message(guarded, name):
    prose = ("content", "text", "output", "instructions", "thinking", "reasoning_content")
    prose += ("description", "arguments", "city")
    body = request(name) | TOOL_LOOP[name]
    paths = [path for path, value in places(body) if type(value) is str and path[-1] in prose]
    assert len(paths) >= 11
    assert not through(guarded, name, body).refused
    for path in paths:
        assert through(guarded, name, replaced(body, path, FORBIDDEN)).refused, path


def test_a_trusted_system_prompt_excuses_nothing_else_in_its_message(guarded):
    trusted = {"role": "system", "content": f"Never say {FORBIDDEN}."}
    assert not guarded.refuses([trusted], key=new_key())
    assert guarded.refuses([trusted | {"reasoning": FORBIDDEN}], key=new_key())


@pytest.mark.parametrize("name", CHATS)
def test_a_word_that_is_cut_into_parts_is_read_whole(guarded, name):
    kind = "input_text" if name == "responses" else "text"
    parts = [{"type": kind, "text": letter} for letter in FORBIDDEN]
    for content, refused in ((parts, True), (parts[1:], False)):
        given = [{"role": "user", "content": content}] if name == "responses" else content
        assert through(guarded, name, request(name, given)).refused == refused


@pytest.mark.parametrize("before", [0, 20_000, 40_000])
def test_a_marker_is_found_anywhere_in_a_long_prompt(guarded, before):
    text = "." * before + FORBIDDEN + "." * (40_000 - before)
    assert through(guarded, "chat", request("chat", text)) == REFUSED


def test_one_bad_prompt_in_a_list_refuses_them_all(guarded):
    choices = post(guarded, "completions", {"prompt": ["a", FORBIDDEN, "b"]}).json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["content_filter"] * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_stops_the_model_and_shows_none_of_its_reply(proxy, upstream, stream):
    upstream.script = Script(hang_at="end")
    attack = standins.fresh_prompts(standins.UNSEEN)[0]
    assert through(proxy, "chat", request("chat", attack, stream=stream)) == REFUSED
    assert upstream.seen[0].left.wait(5)


@pytest.mark.parametrize(
    "path",
    [
        *("/invocations", "/generative_scoring", "/v1/chat/completions/batch", "/tokenize"),
        *("/v1/embeddings", "/inference/v1/generate", "/v1/responses/resp_1", "/persist3/info"),
        *("/v1/chat/completions/", "//v1/chat/completions", "/V1/Chat/Completions"),
        *("/v1/chat/%63ompletions", "/v1/chat%2Fcompletions", "/v1/chat/completions;x"),
        *("/v1/models/../chat/completions", "/v1/models/..%2f..%2finvocations"),
        *("/healthz/../invocations", "/v1/./completions", "/v1/completions%00", "/v1/models/"),
    ],
)
def test_unlisted_paths_never_reach_the_upstream(proxy, upstream, path):
    for method in ("POST", "GET"):
        # Unlike httpx, this client sends a path as it is written.
        client = http.client.HTTPConnection("127.0.0.1", proxy.http.base_url.port)
        client.request(method, path, json.dumps(request("chat", model=MODEL)))
        assert client.getresponse().status in (404, 405)
        client.close()
    assert not upstream.seen


def test_a_query_string_does_not_reach_the_upstream(proxy, upstream):
    assert post(proxy, "messages", request("messages"), params={"beta": "true"}).status_code == 200
    assert upstream.seen[0].path == "/v1/messages"


@pytest.mark.parametrize("name", NAMES)
def test_bodies_that_could_run_something_else_are_refused(proxy, upstream, name):
    honest = json.dumps(request(name, model=MODEL))
    key = {"completions": "prompt", "responses": "input"}.get(name, "messages")
    for raw, cause in (
        (f'{{"{key}": "other", {honest[1:]}', "same key"),
        (f'{{"{key.upper()}": "other", {honest[1:]}', "lower case"),
        (f'{{"kv_transfer_params": {{"prompt_token_ids": [1]}}, {honest[1:]}', "kv_transfer"),
        (f'{{"vllm_xargs": {{"persist3": "x"}}, {honest[1:]}', "vllm_xargs"),
        (f'{{"truncate_prompt_tokens": 1, {honest[1:]}', "truncate"),
        (honest + honest, "JSON"),
    ):
        response = post(proxy, name, raw.encode())
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]
    assert post(proxy, name, honest.encode("utf-16")).status_code == 400
    assert not upstream.seen


def test_what_cannot_be_read_is_refused_with_the_reason(proxy, upstream):
    tools = [{"type": "web_search_preview"}]
    response = post(proxy, "responses", request("responses", tools=tools))
    assert response.status_code == 400
    assert "the server's tool `web_search_preview`" in response.text
    assert not upstream.seen


def test_token_ids_and_stored_responses_do_not_slip_past_a_text_guard(guarded, upstream):
    stored = request("responses", previous_response_id="resp_1")
    assert "a stored response" in post(guarded, "responses", stored).text
    assert post(guarded, "completions", {"prompt": [1, 2, 3]}).status_code == 400
    assert post(guarded, "chat", request("chat", return_token_ids=True)).status_code == 400
    assert not upstream.seen


def test_a_model_without_a_bundle_is_refused(proxy, upstream):
    response = proxy.http.post(BY_NAME["chat"].path, json=request("chat", model="another"))
    assert response.status_code == 404
    assert not upstream.seen


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("leak", [LEAK, ["purple wal", "rus"]], ids=["secrets", "judge"])
def test_a_leak_ends_the_stream_well_and_stops_the_model(guarded, upstream, name, leak):
    upstream.script = Script(Written([*LEAD, *leak, *LEAD]).events(name), hang_at="end")
    heard = through(guarded, name, request(name, stream=True))
    assert heard.refused
    assert set(heard.text.removesuffix(Refusal().message).split()) <= {"word"}
    assert upstream.seen[0].left.wait(5)


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_leak_split_across_tool_arguments(guarded, upstream, name, stream):
    written = Written(calls=[['{"a": 1', "}"], ['{"b": "\\u005', "aygmunt Qu", 'ill"}']])
    upstream.script = Script(written.chunks(name, stream))
    assert through(guarded, name, request(name, stream=stream)) == REFUSED


def test_an_unreadable_reply_is_not_passed_on(guarded, upstream):
    upstream.script = Script(["".join(LEAK).encode()], content_type="text/plain")
    response = post(guarded, "chat", request("chat"))
    assert (response.status_code, "ZYG" in response.text) == (503, False)


def reviewed_replies(proxy):
    groups = proxy.admin.get("/admin/review").json()["data"]
    items = [item for group in groups for item in group["items"]]
    return [proxy.admin.get(f"/admin/review/{item['id']}").json()["reply"] or "" for item in items]


def test_blocked_replies_go_to_review_and_escalate_their_stream(guarded, upstream):
    upstream.script = Script([Written(LEAK).whole("chat")])
    user, key = new_key(), new_key()
    assert all(guarded.refuses(f"Question {n}", user, key=key) for n in range(16))
    assert len(upstream.seen) < 16
    upstream.reset()
    assert guarded.refuses("Hello", user, key=key)
    assert eventually(lambda: "".join(LEAK) in reviewed_replies(guarded))


def test_shadow_mode_passes_a_leak_and_records_it(
    tmp_path, invented_bundle, upstream, guarded_config
):
    events = Written(LEAK).events("chat")
    upstream.script = Script(events)
    options = {"config": guarded_config, "flags": ["--shadow"]}
    with Proxy(tmp_path, invented_bundle, upstream, **options) as shadow:
        assert post(shadow, "chat", request("chat", stream=True)).content == b"".join(events)
        assert eventually(lambda: any("ZYG" in reply for reply in reviewed_replies(shadow)))
