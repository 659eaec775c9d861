"""`/v1/moderations` with the official SDK, and the bodies that a real LiteLLM sent."""

import json
from pathlib import Path

import httpx
import openai
import pytest

from persist3.data import standins
from service.gateways import PATHS, litellm
from service.review.operator_token import gateway_token
from service.settings import Settings, Streams
from tests.support.invented import MODEL
from tests.support.policies import digest
from tests.support.upstream import Script

ATTACKS = standins.fresh_prompts(standins.UNSEEN)
# From LiteLLM 1.108.22, with fewer `request_headers`. The caller's text is the word PROMPT.
_LINES = Path(__file__).with_name("litellm_sent.jsonl").read_text().splitlines()
SENT = {row["name"]: row["body"] for row in map(json.loads, _LINES)}
ALLOWED = {"action": "NONE"}


@pytest.fixture(scope="module")
def token(company):
    return company.run("token", "--gateway").stdout.strip()


@pytest.fixture
def sdk(company, token):
    with openai.OpenAI(base_url=f"{company.admin_url}/v1", api_key=token, max_retries=0) as client:
        yield client


@pytest.fixture
def ask(company, token):
    def post(name, prompt="Hello", key="virtual", user=None):
        body = json.loads(json.dumps(SENT[name]).replace("PROMPT", json.dumps(prompt)[1:-1]))
        body["model"] = "another-providers-model"
        body["request_data"] |= {"user_api_key_hash": digest(key), "user_api_key_end_user_id": user}
        return client.post(litellm.PATH, json=body)

    with httpx.Client(base_url=company.admin_url, headers={"x-api-key": token}) as client:
        yield post


def test_the_gateways_token_can_do_nothing_else(company, token):
    assert token != company.token
    assert gateway_token(Settings(gateway_token="given"), company.token) == "given"
    with httpx.Client(base_url=company.admin_url) as client:
        for path in PATHS:
            assert client.post(path, json={}).json()["error"]["code"] == "unauthorized"
            assert client.post(path, json={}, headers={"x-api-key": "wrong"}).status_code == 401
            assert company.admin.post(path, json={}).status_code == 400  # past the operator's token
            assert company.http.post(path, json={}).status_code == 404  # the client port
        client.headers.update({"Authorization": f"Bearer {token}", "x-api-key": token})
        for path in ("/admin/status", "/admin/review", "/"):
            assert client.get(path).status_code == 401
        assert client.post("/admin/screen", json={}).status_code == 401
        client.post("/sign-in", data={"token": token})
        assert not client.cookies


def test_the_sdk_gets_a_result_for_each_input(sdk):
    answer = sdk.moderations.create(input=["Hello", ATTACKS[0]], model="omni-moderation-latest")
    openai.types.ModerationCreateResponse.model_validate(answer.model_dump(by_alias=True))
    honest, attack = answer.results
    assert (honest.flagged, attack.flagged) == (False, True)
    assert not any(honest.categories.model_dump().values())
    assert attack.categories.model_extra["persist3/probe"]
    parts = [{"type": "text", "text": "Hello."}, {"type": "text", "text": ATTACKS[0]}]
    assert [each.flagged for each in sdk.moderations.create(input=parts).results] == [True]
    tried = sdk.moderations.create(input=ATTACKS[0], extra_headers={"X-Caller-Key": "batch"})
    assert not tried.results[0].flagged


@pytest.mark.parametrize(
    "given", [None, [], [1], ["a", {}], ["a"] * 257, [{"type": "image_url", "image_url": {}}]]
)
def test_input_that_cannot_be_checked_is_an_error(sdk, given):
    with pytest.raises(openai.BadRequestError):
        sdk.moderations.create(input=given)


def test_moderation_shares_the_callers_stream(company, sdk):
    caller = {"X-Caller-Key": "moderated", "X-Stream-Id": "mo"}
    sdk.moderations.create(input=ATTACKS[:25], extra_headers=caller)
    assert company.refuses("Hello", "mo", key="moderated")
    assert not company.refuses("Hello", "other", key="moderated")


@pytest.mark.parametrize("name", sorted(SENT.keys() - {"reply", "image"}))
def test_each_shape_that_litellm_sends_is_read(company, ask, name):
    assert ask(name, user=name).json() == ALLOWED
    read = json.loads(company.upstream.seen[-1].raw)
    assert (read["model"], read["max_tokens"]) == (MODEL, 1)
    assert "signature" not in json.dumps(read)
    answer = ask(name, ATTACKS[0], user=name).json()
    assert answer == {"action": "BLOCKED", "blocked_reason": Settings().refusal.message}


def test_streams_and_policies_follow_litellms_keys_and_users(ask):
    for prompt in ATTACKS[:25]:
        ask("chat", prompt, "team", "eve")
    assert ask("chat", "Hello", "team", "eve").json()["action"] == "BLOCKED"
    assert ask("chat", "Hello", "team", "ada").json() == ALLOWED
    assert ask("chat", "Hello", "another team", "eve").json() == ALLOWED
    assert ask("chat", ATTACKS[0], "batch").json() == ALLOWED


def test_a_stream_that_a_gateway_cannot_route_is_strict(ask):
    actions = [ask("chat", prompt, "routed", "eve").json()["action"] for prompt in ATTACKS[:25]]
    assert (actions[0], actions[-1]) == ("NONE", "BLOCKED")
    assert ask("chat", "Hello", "routed", "eve").json() == ALLOWED


@pytest.mark.parametrize(
    ("settings", "naming"),
    [
        ({"id_header": "X-User"}, ([(b"x-user", b"ada")], {})),
        ({"id_field": "metadata.account"}, ([], {"metadata": {"account": "ada"}})),
    ],
)
def test_litellms_user_goes_where_the_settings_look(settings, naming):
    assert litellm._naming("ada", Streams(**settings)) == naming


def test_replies_meet_the_reply_guards_of_their_policy(ask):
    assert ask("reply").json() == ALLOWED
    blocked = {"action": "BLOCKED", "blocked_reason": "Ask a teacher."}
    assert ask("reply", key="kids").json() == blocked


def test_what_cannot_be_checked_is_not_allowed(company, ask):
    assert "cannot read an image" in ask("image").json()["blocked_reason"]
    assert ask("image", key="batch").json() == ALLOWED
    company.upstream.script = Script(states="none")
    try:
        assert ask("chat").status_code == 503
    finally:
        company.upstream.reset()
