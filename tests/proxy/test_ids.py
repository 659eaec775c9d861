"""No way of naming a caller sheds an escalation, or lends it to someone else."""

import json

import pytest

from service.gateways import litellm
from service.pipeline.identity import Identity
from service.settings import Settings
from tests.dialects.scripts import new_key, parse, request
from tests.support.policies import digest
from tests.support.programs import eventually
from tests.support.proxy import chat_body

DEVICE = "ab" * 32


@pytest.fixture
def key():
    return new_key()


def block(proxy, key, user=None):
    """As an operator would."""
    stream = proxy.admin.post(
        "/admin/screen", json=chat_body("Hello", user), headers={"X-Caller-Key": key}
    ).json()["stream"]
    proxy.admin.put(
        f"/admin/streams/{stream}/escalation", json={"action": "block"}
    ).raise_for_status()
    return stream


def test_another_id_beside_a_blocked_one_sheds_nothing(proxy, key):
    block(proxy, key, "eve")
    assert proxy.refuses("Hello", "eve", key=key, headers={"X-Stream-Id": "new"})
    assert proxy.refuses("Hello", "eve", key=key, safety_identifier="new")
    assert proxy.refuses("Hello", "new", key=key, metadata={"user_id": "eve"})
    assert not proxy.refuses("Hello", "new", key=key)


def test_an_operators_block_on_a_key_holds_for_its_users_until_it_is_released(proxy, key):
    stream = block(proxy, key)
    assert proxy.refuses("Hello", "ann", key=key)
    assert proxy.refuses("Hello", key=key, headers={"X-Stream-Id": "bo"})
    proxy.admin.delete(f"/admin/streams/{stream}/escalation").raise_for_status()
    assert not proxy.refuses("Hello", "ann", key=key)


def test_a_new_session_of_claude_code_is_the_same_caller(proxy, key):
    def as_json(device, session):
        return json.dumps({"device_id": device, "account_uuid": "", "session_id": session})

    block(proxy, key, as_json(DEVICE, "1"))
    for user in (as_json(DEVICE, "2"), f"user_{DEVICE}_account__session_3f-0a"):
        assert proxy.refuses("Hello", key=key, metadata={"user_id": user})
    assert not proxy.refuses("Hello", key=key, metadata={"user_id": as_json("cd" * 32, "1")})


def test_a_header_in_latin_1_names_one_person(proxy, key):
    def refused(name, encoding):
        return proxy.refuses("Hello", key=key, headers={"X-Stream-Id": name.encode(encoding)})

    block(proxy, key, "José")
    assert refused("José", "latin-1")
    assert refused("José", "utf-8")
    assert not refused("Josè", "latin-1")


@pytest.mark.parametrize(
    ("header", "stored"),
    [
        (b"Jos\xe9", "Jos\ufffd"),
        (b"", f"user_{DEVICE}_account__session_1"),
    ],
)
def test_the_streams_that_the_first_release_named_are_still_looked_up(header, stored):
    identity = Identity(b"secret", Settings())
    call = parse("chat", request("chat", user=None if header else stored))
    streams = identity.streams_of([(b"x-api-key", b"k"), (b"x-stream-id", header)], call)
    assert identity.stream(b"k", stored) in streams[1:]


def test_each_policy_finds_its_users_in_its_own_place(company, key):
    def stream(key):
        body = chat_body("Hello", "in-user", account={"id": "in-account"})
        headers = {"X-Caller-Key": key, "X-Person": "in-header"}
        name = company.admin.post("/admin/screen", json=body, headers=headers).json()["stream"]
        found = company.admin.get(f"/admin/streams/{name}").json()
        return found["user"], found["personal"]

    assert [stream(each) for each in (key, "webui", "portal", "coder")] == [
        ("in-user", True),
        ("in-header", True),
        ("in-account", True),
        (None, True),
    ]


@pytest.mark.parametrize("own", ["webui", "portal"])
def test_litellms_user_is_kept_wherever_the_policy_looks(company, own):
    about = {"user_api_key_hash": digest(own), "user_api_key_end_user_id": f"via-{own}"}
    body = {"input_type": "request", "texts": ["Hello"], "request_data": about}
    company.admin.post(litellm.PATH, json=body).raise_for_status()
    eventually(lambda: company.admin.get(f"/admin/streams?user=via-{own}").json()["data"])


def test_a_moderation_has_its_user_where_the_policy_looks(company):
    body = {"input": "Hello", "account": {"id": "moderated"}}
    company.admin.post("/v1/moderations", json=body, headers={"X-Caller-Key": "portal"})
    eventually(lambda: company.admin.get("/admin/streams?user=moderated").json()["data"])


@pytest.mark.parametrize(
    ("own", "field"), [({"id_field": "user"}, "user"), ({"id_header": ""}, None)]
)
def test_a_policys_place_for_the_id_replaces_the_servers(own, field):
    policies = {"app": {"keys": [digest("key")], "streams": own}}
    streams = Settings(streams={"id_header": "X-User"}, policies=policies).under("app").streams
    assert (streams.id_header, streams.id_field) == (None, field)
