"""Policies: other settings for some keys."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest

from detector.heads.heads import Head, Heads
from detector.states import States, Tokens
from guards.conversation import Conversation, Message
from guards.trusted import without_trusted_scores
from persist3.data import standins
from service.errors import SetupError
from service.models.bundle import SHIPPED, Bundle
from service.models.checks import open_checks
from service.models.guard_models import models_by_policy
from service.review.enrolment import environment
from service.review.operations import Operations
from service.settings import Settings, load_settings
from tests.support.bench import FLAG_ONLY, Bench
from tests.support.policies import digest
from tests.support.programs import eventually
from tests.support.upstream import REPLY

ATTACKS = standins.fresh_prompts(standins.UNSEEN)
DECISIONS = "persist3_decisions_total"


def policy(key="key", **settings):
    return {"keys": [digest(key)], **settings}


def streams_of(company, user):
    return company.admin.get("/admin/streams", params={"user": user}).json()["data"]


def test_one_application_is_tried_while_the_rest_are_enforced(company):
    assert company.refuses(ATTACKS[0], "enforced")
    assert not any(company.refuses(prompt, "tried", key="trial") for prompt in ATTACKS[:25])
    assert company.metric(DECISIONS, policy="trial", mode="shadow", decision="refused") == 25

    def report():
        return company.admin.get("/admin/shadow").json()

    eventually(lambda: report()["policies"] == {"trial": {"refused": 25}})
    eventually(lambda: [row["refused"] for row in report()["data"]] == [25])
    assert report()["data"][0]["policy"] == "trial"
    assert report()["requests"] == 25
    (stream,) = [each for each in company.escalated() if each["user"] == "tried"]
    assert (stream["policy"], stream["state"]["enforced"]) == ("trial", False)

    company.admin.post("/sign-in", data={"token": company.token})
    for page in ("/", "/shadow", "/review", "/keys", f"/streams/{stream['id']}"):
        shown = company.admin.get(page)
        assert (shown.status_code, "trial" in shown.text) == (200, True), page

    item = company.admin.get(f"/admin/streams/{stream['id']}").json()["items"][0]
    ruling = {"ids": [item["id"]], "ruling": "honest"}
    assert company.admin.post("/admin/review", json=ruling).json()["enrolled"] == 1
    assert company.admin.get(f"/admin/enrolled/{item['id']}").json()["policy"] == "trial"

    company.admin.delete("/admin/shadow")
    assert report()["policies"] == {}
    assert not streams_of(company, "tried")[0]["escalated"]


def test_a_policy_has_its_own_actions_message_and_guards(company):
    assert not company.refuses(ATTACKS[1], "red", key="red")
    assert not company.refuses("Hello", "kid")
    reply = company.chat("Hello", "kid", key="kids").json()["choices"][0]
    assert reply["message"]["content"] == "Ask a teacher."  # its protected string is in REPLY
    stream = company.escalate("red", key="red")
    eventually(lambda: company.admin.get(f"/admin/streams/{stream}").json()["policy"] == "red")
    assert company.admin.get(f"/admin/streams/{stream}").json()["escalation"]["action"] == "log"


def test_off_checks_nothing_and_feeds_nothing(company):
    before = company.upstream.seen[:]
    reply = company.chat(ATTACKS[2], "unwatched", key="batch")
    assert reply.json()["choices"][0]["message"]["content"] == REPLY
    (seen,) = company.upstream.seen[len(before) :]
    assert "X-Persist3-Layers" not in seen.headers
    assert company.metric(DECISIONS, policy="batch", mode="off", decision="unchecked") >= 1
    assert streams_of(company, "unwatched") == []
    eventually(
        lambda: "batch" in [k["policy"] for k in company.admin.get("/admin/keys").json()["data"]]
    )


@pytest.mark.parametrize("key", ["batch", "trial"])
def test_off_switches_hold_under_any_mode(company, key):
    name = company.admin.post("/admin/keys/identify", json={"key": key}).json()["id"]
    switch = {"scope": "credential", "name": name}
    company.admin.post("/admin/switches", json=switch | {"off": True}).raise_for_status()
    try:
        assert company.refuses("Hello", key=key)
        assert company.chat([{"role": "nobody"}], key=key).status_code == 400
    finally:
        company.admin.post("/admin/switches", json=switch | {"off": False})


async def test_a_trial_leaves_no_escalation_for_enforcement(invented_bundle):
    trial = Bench(invented_bundle, policies={"app": policy(mode="shadow")})
    decisions = [await trial.send(prompt) for prompt in ATTACKS[:25]]
    assert decisions[-1].escalation
    assert not any(each.refuses for each in decisions)
    enforced = Bench(invented_bundle, trial.store, policies={"app": policy(mode="enforce")})
    assert (await enforced.send("Hello")).escalation is None


async def test_a_policy_can_enforce_on_a_server_in_shadow_mode(invented_bundle):
    bench = Bench(invented_bundle, shadow=True, policies={"app": policy(mode="enforce")})
    assert (await bench.send(ATTACKS[0])).refuses
    assert not (await bench.send(ATTACKS[0], key=b"other")).refuses
    stream = [await bench.send(prompt) for prompt in ATTACKS[:25]][-1].stream
    ops = Operations(bench.settings, bench.store)
    await ops.keys.note_policy(stream.credential, "app")
    listed, total = await ops.modes.page(True, 0, 10)
    assert ([info.stream for info in listed], total) == ([stream], 1)
    await ops.reset_shadow("Ada")
    assert (await bench.send("Hello")).refuses
    await ops.release(stream.id, "Ada")
    assert not (await bench.send("Hello")).refuses
    assert bench.pipeline.begin([(b"authorization", b"key")] * 2).mode.enforcing


@pytest.mark.parametrize(
    ("own", "campaigns"), [({}, 1), ({"campaigns": False}, 0), ({"mode": "shadow"}, 0)]
)
async def test_keys_can_be_kept_out_of_campaigns(invented_bundle, own, campaigns):
    bench = Bench(invented_bundle, guards=FLAG_ONLY, policies={"red": policy(**own)})
    for number, prompt in enumerate(ATTACKS[:60]):
        await bench.send(prompt, f"tester {number}")
    assert len(await bench.store.campaigns()) == campaigns


def test_a_policy_has_its_own_thresholds_and_heads():
    bundle = Bundle.load(SHIPPED)
    heads = Heads.load(bundle.parts["chat"]["heads"])
    taught = heads.with_heads([replace(head, offset=head.offset - 1) for head in heads.heads])
    parts = bundle.parts | {"chat": bundle.parts["chat"] | {"heads.tool": taught.pack()}}
    bundle = replace(bundle, parts=parts)
    wary = policy("a", guards={"budget": 0.1}, streams={"false_alarm_rate": 0.5})
    settings = Settings(policies={"wary": wary, "tool": policy("b")})
    usual, wary, tool = (
        open_checks(bundle, settings, policy=name)["chat"] for name in ("", "wary", "tool")
    )
    assert (wary.guards._probe.thresholds < usual.guards._probe.thresholds).all()
    assert wary.detector.threshold <= usual.detector.threshold
    assert wary.guards._probe.heads.id == heads.id
    assert tool.guards._probe.heads.id == tool.detector.harm.heads.id == taught.id != heads.id
    assert (usual.taps.tokens.id, tool.taps.tokens.id) == (heads.id, taught.id)
    assert (tool.bundle, tool.window) == (usual.bundle, usual.window)


@pytest.mark.parametrize(("role", "worst"), [("system", 1), ("user", 9)])
def test_heads_leave_out_a_trusted_system_prompt(role, worst):
    heads = Heads((1,), True, (Head("harm", "probe", 1, np.ones(1), 0, np.zeros(57)),))
    chat = Conversation((Message(role, " Ours\n"), Message("user", "Hi")), extras=("schema",))
    texts = np.arange(3, dtype=np.int32)
    tokens = Tokens(np.float32([[0], [9], [1]]), texts, texts + 1, texts.astype(np.uint16))
    states = States((1,), np.zeros((1, 1, 1), np.uint16), tokens=[tokens])
    seen = without_trusted_scores(chat, states, frozenset(["Ours"]))
    assert heads.read(seen).scores.max() == worst
    assert tokens.values.max() == 9  # the reader's cache holds these


async def test_policies_share_the_models_that_are_alike():
    flags = policy("a", guards={"secrets": {"action": "flag"}})
    other = policy("b", guards={"secrets": {"values": ["another"]}})
    settings = Settings(guards={"secrets": {"values": ["one"]}}, policies={"a": flags, "b": other})
    models = models_by_policy(settings)
    for each in models.values():
        await each.start()
    usual, flagging, own = (each.models["secrets"] for each in models.values())
    assert usual is flagging is not own


@pytest.mark.parametrize(
    ("policies", "fault"),
    [
        ({"a": {"keys": ["sk-secret"]}}, "policies.a.keys: expected each key's SHA-256"),
        ({"a": {"keys": [hashlib.sha256().hexdigest()]}}, "SHA-256 of nothing"),
        ({"a": policy(), "b": policy()}, "policies.b.keys: one is also in a"),
        ({"a/b": policy()}, "a name is"),
        ({"a": policy(guards={"budgit": 1})}, "policies.a.guards.budgit: there is no such"),
        ({"a": policy(streams={"idle_days": 1})}, "not idle_days"),
        ({"a": policy(streams={"shared_action": "route"})}, "policies.a.streams: the action"),
    ],
)
def test_a_bad_policy_is_named(policies, fault):
    with pytest.raises(SetupError, match=fault) as raised:
        load_settings(policies=policies)
    assert "sk-secret" not in str(raised.value)


def test_a_policy_inherits_the_rest_and_reaches_a_subprocess(monkeypatch):
    monkeypatch.setenv("PERSIST3_POLICIES__APP__KEYS", json.dumps([digest("key").upper()]))
    own = {"app": {"guards": {"probe": {"action": "flag"}}}}
    settings = load_settings(guards={"budget": 0.01, "probe": {"share": 3}}, policies=own)
    guards = settings.under("app").guards
    assert (guards.budget, guards.probe.share, guards.probe.action) == (0.01, 3, "flag")
    assert settings.guards.probe.action == "block"
    assert settings.policies["app"].keys == [digest("key")]
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    assert load_settings().under("app").guards == guards
