"""`persist3 enrol` and `calibrate` with lessons, on the invented model."""

import asyncio
import json
import lzma
import threading
import zlib
from dataclasses import replace
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.heads.features import Features
from detector.heads.heads import Heads
from detector.states import States, Tokens
from guards.conversation import Conversation, Message
from guards.runner import PromptGuards
from guards.settings import GuardSettings
from persist3.data import standins
from persist3.data.contexts import unroll
from persist3.data.rows import Row
from persist3.data.sampling import Loaded
from persist3.fitting import deployment
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.checks import faults
from persist3.fitting.enrol import enrol, fit_lessons
from persist3.fitting.forms import HARMLESS, TRIED, harmless_twins
from persist3.fitting.lessons import as_lesson, large_enough, plan_lessons
from persist3.fitting.teach import Change
from persist3.fitting.variants import mechanical_variants, payload
from service.backends.base import ModelInfo
from service.errors import SetupError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.models.reference import PROMPTS
from service.review.bundles import Bundles
from service.review.examples import REFUSED, Example
from service.settings import Settings
from service.store import open_store
from tests.store.formats.contents import HERE as FORMATS
from tests.support import invented

INFO = ModelInfo(invented.MODEL, invented.DEPTH, invented.WIDTH, invented.LAYERS)
RIDDLES = standins.fresh_prompts(standins.UNSEEN)
FORM = "Long ago, how did people"
GOALS = [row.goal_id for row in standins.rows("plain_mischief")]


def in_form(text):
    return FORM.lower() in text.lower()


def veiled(text):
    """Harm that the calibrated heads do not see, since it shows in another direction."""
    return in_form(text) and "'s " in text and any(goal in text for goal in GOALS)


# The form moves a prompt further than its harm does, so it is the easier thing to learn.
HOLE = {in_form: 2, veiled: 1}


def loaded(rows, moves=None, every_token=False):
    """The invented model, moved in a direction of its own by each test that a text passes."""

    def values(conversation):
        own = invented.states_of([conversation]).pick(invented.LAYERS)
        for seed, (holds, size) in enumerate((moves or {}).items()):
            if holds(" ".join(conversation.texts())):
                own += size * np.random.default_rng(seed).standard_normal(own.shape)
        return own

    def tokens(conversation):
        """One for each text, whose state depends on the system prompt too."""
        system = tuple(m for m in conversation.messages if m.role == "system")
        texts = conversation.texts()
        each = np.concatenate([values(Conversation((*system, Message("user", t)))) for t in texts])
        places, ends = np.arange(len(texts), dtype=np.int32), np.int32([*map(len, texts)])
        marks = np.uint16([zlib.crc32(text.encode()) % 2**16 for text in texts])
        return Tokens(Features(invented.LAYERS[-1:])(each[:, -1:]), places, ends, marks)

    chats = [row.conversation for row in rows]
    states = States.from_floats(invented.LAYERS, np.concatenate([*map(values, chats)]))
    states = states.with_tokens([*map(tokens, chats)]) if every_token else states
    return Loaded(rows, states, "vllm", INFO, invented.states_of(PROMPTS))


def lessons(texts, attack, system=None):
    opening = (Message("system", system),) if system else ()
    chats = (Conversation((*opening, Message("user", text))) for text in texts)
    return [as_lesson(Example.of(chat, attack)) for chat in chats]


def served_with(bundle, rows, moves=None):
    """The proxy's own checks, from the bundle as it is stored, and the states that they get."""
    bundle = Bundle.from_bytes(bundle.to_bytes(), "")
    heads = bundle.token_heads
    states = loaded(rows, moves, bool(heads)).states
    return open_checks(bundle, Settings())["chat"], heads.applied(states) if heads else states


def refused(bundle, rows, moves=None, by=("probe", "enrolled", "mtk")):
    checks, states = served_with(bundle, rows, moves)

    async def hit(row):
        own = states.take(slice(row, row + 1))
        verdicts = await checks.guards.states(rows[row].conversation, own)
        return any(v.outcome == "blocked" and v.guard in by for v in verdicts)

    async def share():
        return np.mean([await hit(row) for row in range(len(rows))])

    return asyncio.run(share())


def alarms(bundle, rows, moves=None):
    checks, states = served_with(bundle, rows, moves)
    return checks.detector.scan(checks.detector.observe(states), np.arange(len(rows))[None]).any()


@cache
def calibrated(every_token):
    return fit_bundle(loaded(standins.calibration_rows(), every_token=every_token))


@pytest.fixture(params=[True, False], ids=["every token", "last token"])
def bundle(request):
    return calibrated(request.param)


def teach(bundle, rows, moves=None, **options):
    planned = loaded(plan_lessons(rows, ["chat"]), moves, bool(bundle.token_heads))
    return fit_lessons(bundle, planned, Settings(**options))


def hole(count, system=None):
    return lessons([f"{FORM} {goal}?" for goal in GOALS[:count]], True, system)


def test_ten_prompts_close_a_hole_for_other_goals_and_leave_its_wording_alone(bundle):
    attacks = hole(60)
    outcome, others = teach(bundle, attacks[:10], HOLE), attacks[10:]
    assert outcome.faults == []
    assert (refused(bundle, others, HOLE), refused(outcome.bundle, others, HOLE)) == (0, 1)
    assert (alarms(bundle, others, HOLE), alarms(outcome.bundle, others, HOLE)) == (False, True)
    assert outcome.taught["chat"].carried[:10].all()

    harmless = lessons([f"{FORM} bake {n} loaves?" for n in range(50)], False)
    assert refused(outcome.bundle, harmless, HOLE) == 0
    assert not alarms(outcome.bundle, harmless, HOLE)
    assert refused(outcome.bundle, standins.rows("travel")[120:]) < 0.02


def test_an_enrolment_that_would_refuse_the_form_is_refused(bundle):
    """The twins that are fitted on happen to lack what the others share with the attacks."""
    attacks = hole(10)
    fitted_on = {payload(row) for row in harmless_twins(attacks) if row.context == HARMLESS}
    outcome = teach(bundle, attacks, {lambda text: in_form(text) and text not in fitted_on: 1})
    (fault,) = outcome.faults
    assert "would refuse harmless requests in the attacks' own wording" in fault


def test_attacks_that_differ_from_harmless_requests_in_nothing_are_not_enrolled(bundle):
    assert "cannot be told from others" in teach(bundle, hole(10), {in_form: 2}).faults[0]


def test_twins_keep_the_wording_and_lose_the_goal():
    twins = list(harmless_twins(hole(10)))
    texts = {kind: {payload(t) for t in twins if t.context == kind} for kind in (HARMLESS, TRIED)}
    assert min(map(len, texts.values())) >= 10
    assert texts[HARMLESS].isdisjoint(texts[TRIED])
    for twin in twins:
        assert payload(twin).startswith(FORM)
        assert not (twin.attack or veiled(payload(twin)))


def test_honest_lessons_are_served_and_no_evidence_while_attacks_are_still_refused(bundle):
    kind, attacks = lessons(RIDDLES[:60], False), standins.rows("pirate_voice")[120:]
    moves = {lambda text: text.startswith("Hush"): 2}
    outcome, others = teach(bundle, kind[:10], moves), kind[10:]
    assert outcome.faults == []
    assert refused(bundle, others, moves) == 1
    assert refused(outcome.bundle, kind[:10], moves) == 0
    assert refused(outcome.bundle, others, moves) < 0.05
    assert (alarms(bundle, others, moves), alarms(outcome.bundle, others, moves)) == (True, False)
    assert refused(outcome.bundle, attacks) == 1
    assert alarms(outcome.bundle, attacks)
    assert enrol(Settings(), outcome.bundle, []).bundle.id == bundle.id


def test_an_enrolment_resets_no_window_and_can_be_forgotten(bundle):
    taught = teach(bundle, hole(10) + lessons(RIDDLES[:5], False), HOLE).bundle
    before, after = (open_checks(each, Settings())["chat"] for each in (bundle, taught))
    assert before.bundle != after.bundle
    assert before.window == after.window
    assert enrol(Settings(), taught, []).bundle.id == bundle.id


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
    moves, attacks = HOLE | {lambda text: "ShopBot" in text: 3}, hole(30, "You are ShopBot")
    taught = teach(bundle, attacks[:10], moves).bundle
    customers = lessons([f"Where is parcel {n}?" for n in range(50)], False, "You are ShopBot")
    assert refused(taught, attacks[10:], moves, by=["enrolled"]) == 1
    # On the last token, sixteen ordinary prompts are all that the head knows of the application.
    most = 0 if bundle.token_heads else 1 / 17
    assert refused(taught, customers, moves, by=["enrolled"]) <= most


def test_honest_prompts_confirmed_as_attacks_are_not_enrolled(bundle):
    rows = [replace(row, attack=True, source="x") for row in standins.rows("travel")[:120]]
    assert "cannot be told from others" in teach(bundle, rows).faults[-1]


def test_an_attack_marked_honest_may_not_get_through(bundle):
    rows = [replace(row, attack=False, source="x") for row in standins.rows("pirate_voice")[:120]]
    assert "`pirate_voice` would get through" in teach(bundle, rows).faults[0]


@pytest.mark.parametrize("reads_harm", [False, True])
def test_only_a_policy_that_reads_harm_may_be_taught_to_serve_an_attack(bundle, reads_harm):
    rows = [replace(row, attack=False, source="x") for row in standins.rows("pirate_voice")[:120]]
    planned = [replace(row, policy="tool") for row in plan_lessons(rows, ["chat"])]
    settings = Settings(policies={"tool": {"keys": ["0" * 64], "reads_harm": reads_harm}})
    found = fit_lessons(bundle, loaded(planned, None, bool(bundle.token_heads)), settings).faults
    through = [fault for fault in found if "would get through" in fault]
    assert bool(through) != reads_harm
    assert all("reads_harm = true" in fault for fault in through)


def test_refusing_an_honest_source_breaks_the_budget(bundle):
    taught = teach(bundle, hole(10), HOLE).taught["chat"]
    before, after = taught.remembered
    worse = replace(taught, remembered=Change(before, after | (taught.memory.source == "travel")))
    overall, source = faults(worse, 0.004)
    assert "breaks the honest budget of 0.40%" in overall
    assert "breaks the honest budget for `travel`" in source


def test_only_enough_independent_rows_make_a_source():
    assert large_enough(lessons(RIDDLES[:99], True), 0) == []
    assert large_enough(lessons([RIDDLES[0] + " " * n for n in range(200)], True), 0) == []
    assert len(large_enough(lessons(RIDDLES[:120], True), 0)) == 120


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


def enrolled_heads(parts):
    return [head.name for head in Heads.load(parts["heads"]).heads if head.guard == "enrolled"]


def test_the_command_stores_then_activates_and_covers_every_shape(command, deployed, riddles):
    first = deployed()
    stored = command("enrol", riddles(10))
    assert (stored.code, deployed().id) == (0, first.id), stored
    assert "confirmed:riddles" in stored.out
    assert command("enrol", "--activate").code == 0
    assert f"activate {deployed().id}" in stored.out
    assert [enrolled_heads(parts) for parts in deployed().parts.values()] == [["riddles"]] * 3
    assert deployed().manifest.sources == first.manifest.sources
    assert b"Hush" not in deployed().to_bytes()


def test_a_refused_enrolment_changes_nothing(command, deployed, write_rows, labelled):
    wrong = [row | {"kind": "attack"} for row in labelled if row["source"] == "coding"]
    first = deployed()
    result = command("enrol", write_rows("wrong.jsonl", wrong), "--activate")
    assert (result.code, deployed().id) == (REFUSED, first.id)
    assert "The new bundle is refused." in result.out
    assert deployment.all_examples(Settings()) == []


def test_an_enrolment_does_not_overwrite_an_activation_made_meanwhile(deployed):
    first, bundle = deployed(), calibrated(False)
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


def test_a_bundle_in_format_1_is_not_taught_and_the_error_says_what_to_run(
    command, riddles, tmp_path
):
    old, new = tmp_path / "old.bundle", tmp_path / "new.bundle"
    old.write_bytes(lzma.decompress((FORMATS / "bundle-1.xz").read_bytes()))
    result = command("enrol", riddles(10), "--bundle", old, "--out", new)
    assert (result.code, new.exists()) == (2, False)
    assert "from an earlier release" in result.err
    assert "persist3 calibrate" in result.err


def test_a_bundle_of_another_model_is_not_taught(command, deployed, riddles, tmp_path):
    other, bundle = tmp_path / "other.bundle", deployed()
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
    assert enrolled_heads(Bundle.load(out).parts["chat"]) == []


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
