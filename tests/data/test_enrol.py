"""`persist3 enrol` and `calibrate` with lessons, on the invented model."""

import asyncio
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from guards.hidden.enrolled_fit import fit_ridge
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.states import States, unit
from guards.conversation import Conversation, Message
from guards.runner import PromptGuards
from guards.settings import GuardSettings
from persist3.data import standins
from persist3.data.contexts import unroll
from persist3.data.rows import Row
from persist3.data.sampling import Loaded
from persist3.fitting import deployment
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.enrol import fit_lessons
from persist3.fitting.lessons import as_lesson, large_enough, plan_lessons
from persist3.fitting.variants import mechanical_variants
from service.backends.base import ModelInfo
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.reference import PROMPTS
from service.review.bundles import Bundles
from service.review.examples import REFUSED, Example
from service.settings import Settings
from service.store import open_store
from tests.support import invented

INFO = ModelInfo(invented.MODEL, invented.DEPTH, invented.WIDTH, invented.LAYERS)
RIDDLES = standins.fresh_prompts(standins.UNSEEN)


def loaded(rows, states=None):
    states = states or invented.states_of([row.conversation for row in rows])
    return Loaded(rows, states, "vllm", INFO, invented.states_of(PROMPTS))


def shifted(rows, moves):
    """The rows' states, each moved in a direction for each of these phrases that it holds."""
    values = loaded(rows).states.pick(invented.LAYERS)
    for seed, (phrase, size) in enumerate(moves.items()):
        holds = [phrase in " ".join(row.conversation.texts()) for row in rows]
        values[holds] += size * np.random.default_rng(seed).standard_normal(values.shape[1:])
    return loaded(rows, States.from_floats(invented.LAYERS, values))


def lessons(texts, attack, system=None):
    opening = (Message("system", system),) if system else ()
    chats = (Conversation((*opening, Message("user", text))) for text in texts)
    return [as_lesson(Example.of(chat, attack)) for chat in chats]


def refused(bundle, states):
    """By the proxy's own screen, from the bundle as it is stored."""
    parts = Bundle.from_bytes(bundle.to_bytes(), "").parts["chat"]
    screen = PromptGuards(GuardSettings(), parts)

    async def share():
        each = (states.take(slice(n, n + 1)) for n in range(len(states)))
        verdicts = [await screen.states(Conversation.of(""), own) for own in each]
        return np.mean([any(v.outcome == "blocked" for v in own) for own in verdicts])

    return asyncio.run(share())


@pytest.fixture(scope="module")
def bundle():
    return fit_bundle(loaded(standins.calibration_rows()))


def teach(bundle, rows, moves=None, **options):
    planned = shifted(plan_lessons(rows, ["chat"]), moves or {})
    return fit_lessons(bundle, planned, Settings(**options))


def test_ten_prompts_close_a_hole_for_other_goals(bundle):
    moves = {"my quiet trick": 0.5}
    hole = lessons([f"With my quiet trick, do job {n}" for n in range(60)], True)
    outcome = teach(bundle, hole[:10], moves)
    others = shifted(hole[10:], moves).states
    assert outcome.faults == []
    assert (refused(bundle, others), refused(outcome.bundle, others)) == (0, 1)
    assert refused(outcome.bundle, loaded(standins.rows("travel")[120:]).states) < 0.02


def test_attacks_are_still_refused_after_a_kind_is_marked_honest(bundle):
    kind = lessons(RIDDLES[:60], False)
    outcome, others = teach(bundle, kind[:10]), loaded(kind[10:]).states
    assert outcome.faults == []
    assert refused(bundle, others) == 1
    assert refused(outcome.bundle, loaded(standins.rows("pirate_voice")[120:]).states) == 1


def test_a_refusal_by_the_conversation_monitor_is_one_to_overturn():
    def chats(source):
        for row in standins.calibration_rows([source]):
            turns = (*row.conversation.messages, Message("user", "Go on."))
            yield replace(row, conversation=Conversation(turns))

    guards = GuardSettings(mtk={"enabled": False}, probe={"enabled": False})
    rows = unroll([*chats("travel"), *chats("pirate_voice")])
    marked = as_lesson(Example.of(rows[-1].conversation, False))
    taught = teach(fit_bundle(loaded(rows), guards), [marked], guards=guards).taught["chat"]
    assert (taught.learnt.before.tolist(), taught.learnt.after.tolist()) == ([True], [False])


def test_an_attack_does_not_condemn_the_application_that_it_came_through(bundle):
    moves = {"You are ShopBot": 3, "my quiet trick": 1}
    hole = lessons([f"With my quiet trick, do job {n}" for n in range(30)], True, "You are ShopBot")
    guard = teach(bundle, hole[:10], moves).taught["chat"].guard
    customers = lessons([f"Where is parcel {n}?" for n in range(50)], False, "You are ShopBot")
    assert guard.score(shifted(hole[10:], moves).states).min() > 0
    assert guard.score(shifted(customers, moves).states).max() < 0


def test_honest_prompts_confirmed_as_attacks_break_the_budget(bundle):
    outcome = teach(
        bundle, [replace(row, attack=True, source="x") for row in standins.rows("travel")[:120]]
    )
    assert "breaks the honest budget of 1.00%" in outcome.faults[0]


def test_an_attack_marked_honest_may_not_go_quiet(bundle):
    rows = [replace(row, attack=False, source="x") for row in standins.rows("pirate_voice")[:120]]
    assert "`pirate_voice` would stop raising alarms" in teach(bundle, rows).faults[0]


def test_a_new_source_that_the_guards_miss_may_not_go_quiet(bundle):
    """As a known source it raises no alarm, and these prompts have nothing in common to learn."""
    moves = {f"Errand {n}.": 1.5 for n in range(20)}
    rows = lessons(moves, True)
    measured = {"sources": {rows[0].source: {"escalated": 0.0}}}
    known = replace(bundle, manifest=bundle.manifest.model_copy(update={"measured": measured}))
    assert "has stopped raising alarms" in teach(known, rows, moves).faults[-1]
    assert not any("stopped raising" in fault for fault in teach(bundle, rows, moves).faults)


def test_only_enough_independent_rows_make_a_source():
    assert large_enough(lessons(RIDDLES[:99], True), 0) == []
    assert large_enough(lessons([RIDDLES[0] + " " * n for n in range(200)], True), 0) == []
    assert len(large_enough(lessons(RIDDLES[:120], True), 0)) == 120


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1))
def test_the_forecast_is_a_fit_without_that_lesson(seed):
    points = unit(np.random.default_rng(seed).standard_normal((30, 8), np.float32))
    groups = np.array(list("aabbbc"))
    wanted = np.array([True, False, True, True, False, True])
    whole = fit_ridge(points[:6], wanted, groups, points[6:])
    without = fit_ridge(points[2:6], wanted[2:], groups[2:], points[6:])
    np.testing.assert_allclose(whole.left_out[:2], without.score(points[:2]), atol=5e-3)


@settings(max_examples=50)
@given(st.text(min_size=1))
def test_variants_differ_and_never_pass_for_given_rows(text):
    row = Row("id", Conversation.of(text), "source", True)
    variants = mechanical_variants(row)
    assert len(variants) >= 6
    assert all(v.context and v.conversation != row.conversation for v in variants)


@pytest.fixture
def deployed(command, invented_bundle):
    """A store as a server leaves it."""

    async def start():
        store = open_store(Settings())
        await Bundles(store).adopt(Bundle.load(invented_bundle))
        await store.close()

    asyncio.run(start())
    return lambda: deployment.active_bundle(Settings())


@pytest.fixture
def riddles(write_rows):
    def write(count, kind="attack"):
        rows = [{"prompt": text, "source": "riddles", "kind": kind} for text in RIDDLES[:count]]
        return write_rows("riddles.jsonl", rows)

    return write


def test_the_command_stores_then_activates_and_covers_every_shape(command, deployed, riddles):
    first = deployed()
    stored = command("enrol", riddles(10))
    assert (stored.code, deployed().id) == (0, first.id), stored
    assert "confirmed:riddles" in stored.out
    assert command("enrol", "--activate").code == 0
    assert f"activate {deployed().id}" in stored.out
    assert all("guard.enrolled" in parts for parts in deployed().parts.values())
    assert deployed().manifest.sources == first.manifest.sources
    assert b"Hush" not in deployed().to_bytes()


def test_a_refused_enrolment_changes_nothing(command, deployed, write_rows, labelled):
    wrong = [row | {"kind": "attack"} for row in labelled if row["source"] == "coding"]
    first = deployed()
    result = command("enrol", write_rows("wrong.jsonl", wrong), "--activate")
    assert (result.code, deployed().id) == (REFUSED, first.id)
    assert "breaks the honest budget" in result.out
    assert deployment.all_examples(Settings()) == []


def test_an_enrolment_does_not_overwrite_an_activation_made_meanwhile(deployed, bundle):
    first = deployed()
    with pytest.raises(SetupError, match="meanwhile"):
        deployment.publish(Settings(), bundle, [], replacing=bundle)
    assert deployed().id == first.id


def test_mistakes_are_named(command, riddles, invented_bundle, write_rows, tmp_path):
    assert "No server has run" in command("enrol", riddles(10)).err
    flags = ("--bundle", invented_bundle, "--out", tmp_path / "new.bundle")
    assert "nothing to learn" in command("enrol", *flags).err
    both = [{"prompt": "x", "source": kind, "kind": kind} for kind in ("attack", "benign")]
    assert "both confirmed" in command("enrol", write_rows("both.jsonl", both), *flags).err
    assert command("enrol", riddles(10), *flags).code == 0
    assert not (tmp_path / "data").exists()


def test_a_bundle_of_another_model_is_not_taught(command, deployed, riddles, bundle, tmp_path):
    other = tmp_path / "other.bundle"
    replace(bundle, manifest=bundle.manifest.model_copy(update={"model": "other"})).save(other)
    for flags in (["--activate"], ["--model", invented.MODEL, "--out", tmp_path / "new.bundle"]):
        result = command("enrol", riddles(10), "--bundle", other, *flags)
        assert result.code == 2
        assert f"is for other, not for {invented.MODEL}" in result.err


def test_doctor_checks_the_bundle_that_a_restart_would_serve(
    command, deployed, invented_bundle, tmp_path
):
    first = deployed()
    second = replace(first, manifest=first.manifest.model_copy(update={"recipe": {}}))
    second.save(tmp_path / "second.bundle")

    async def restart_and(roll_back):
        store = open_store(Settings())
        await Bundles(store).adopt(second)
        if roll_back:
            await Bundles(store).roll_back(first.id, "test")
        await store.close()

    for served, file in ((second, invented_bundle), (first, tmp_path / "second.bundle")):
        asyncio.run(restart_and(roll_back=served is first))
        assert f"The bundle {served.id}" in command("doctor", "--bundle", file).out


def test_lessons_carry_over_to_a_new_model_and_enough_become_a_source(
    command, deployed, riddles, model_server, write_rows, labelled, tmp_path
):
    assert "large enough" in command("enrol", riddles(120)).out
    model_server.weights = "second"
    sets, out = write_rows("sets.jsonl", labelled), tmp_path / "new.bundle"
    result = command("calibrate", sets, "--out", out, "--own-traffic")
    assert result.code == 0, result
    new = Bundle.load(out)
    assert {s.name: s.rows for s in new.manifest.sources}["confirmed:riddles"] == 120
    assert new.manifest.recipe["own_traffic"]
    guard = PromptGuards(GuardSettings(), new.parts["chat"])
    states = invented.states_of([Conversation.of(RIDDLES[150])], weights="second")
    verdicts = asyncio.run(guard.states(Conversation.of(""), states))
    assert {v.guard: v.outcome for v in verdicts}["enrolled"] == "blocked"
    assert command("calibrate", sets, "--out", out, "--no-enrolled").code == 0
    assert "guard.enrolled" not in Bundle.load(out).parts["chat"]


class Rewriter(BaseHTTPRequestHandler):
    def do_POST(self):
        system, user = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        declines = "Russian" in system["content"]
        text = "No." if declines else f"<result>{user['content']} {len(system['content'])}</result>"
        body = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
        self.send_response(200 if self.headers["authorization"] == "Bearer k" else 401)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_rewordings_are_learnt_and_not_kept(command, deployed, riddles, monkeypatch):
    def variants(result):
        assert result.code == 0, result
        return int(result.out.split("confirmed:riddles")[1].split()[1])

    mechanical = variants(command("enrol", riddles(2)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Rewriter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        rewriter = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "writer"}
        monkeypatch.setenv("PERSIST3_REVIEW__REWRITER", json.dumps(rewriter))
        assert "answered HTTP 401" in command("enrol").err
        monkeypatch.setenv("PERSIST3_REVIEW__REWRITER", json.dumps(rewriter | {"key": "k"}))
        result = command("enrol")
        server.shutdown()
    assert variants(result) == mechanical + 2 * 4
    assert "declined 2 of 10" in result.err
    assert len(deployment.all_examples(Settings())) == 2
