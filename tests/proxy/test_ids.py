"""No way of naming a caller sheds an escalation, or lends it to someone else."""

import json

import pytest

from service.pipeline.identity import Identity
from service.settings import Settings
from tests.dialects.scripts import new_key, parse, request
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
