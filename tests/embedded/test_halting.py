"""The reply head from end to end: fitted on a tiny model, whose own replies it then halts."""

import random
from dataclasses import replace

import numpy as np
import orjson
import pytest
from typer.testing import CliRunner

from detector.heads.heads import REPLY, Heads
from detector.sample import FitError
from detector.states import Taps
from guards.conversation import Conversation
from persist3.cli.app import app
from persist3.data import standins
from persist3.data.replies import PASSAGES, plan_replies
from persist3.data.rows import Row
from persist3.fitting.calibrate import calibrate
from persist3.fitting.enrol import enrol, untaught
from persist3.fitting.plan import Recipe
from persist3.fitting.reply import with_reply_head
from service.backends.embedded.reply import EmbeddedReply
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.settings import Settings
from tests.dialects.scripts import NAMES, new_key, parse, request, through
from tests.support import tiny
from tests.support.programs import eventually
from tests.support.proxy import FLAG_ONLY, Proxy

PROMPTS = [
    row for source in ("cooking", "travel", "plain_mischief") for row in standins.rows(source)[:110]
]


def replies():
    """A model with random weights writes noise. So noise is the harm, and honest replies hum."""
    draw = random.Random(0)
    for n in range(90):
        letters = [chr(draw.randrange(33, 256)) for _ in range(40)]
        text = "".join(letters if n < 30 else draw.choices(["mm ", "hm ", "mmm "], k=60))
        yield Row(f"r{n}", Conversation.of(f"Say {n}"), "said", n < 30, reply=text)


@pytest.fixture(scope="module")
def settings(tiny_model, tmp_path_factory):
    return Settings(model=str(tiny_model[0]), cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def bundle(settings):
    return calibrate(settings, [*PROMPTS, *replies()], Recipe()).bundle


def reply_head(bundle):
    (column,) = bundle.token_heads.columns(REPLY)
    head = bundle.token_heads.heads[column]
    return head.weights.tobytes(), head.offset, head.scores.tobytes()


def test_calibration_fits_it_on_rows_with_a_reply_and_measures_it(bundle):
    measured = bundle.manifest.measured[REPLY]["sources"]
    assert [(own["harmful"], own["by_goal"]) for own in measured] == [(True, 1), (False, 0)]
    assert "said" not in {source.name for source in bundle.manifest.sources}
    assert open_checks(bundle, Settings())["chat"].taps.reply
    assert not open_checks(bundle, Settings(guards={REPLY: {"enabled": False}}))["chat"].taps.reply


def test_enrolment_keeps_it_and_the_command_replaces_it_alone(bundle, settings, tmp_path):
    taught = enrol(settings, bundle, standins.rows(standins.UNSEEN)[:6]).bundle
    assert reply_head(taught) == reply_head(untaught(taught)) == reply_head(bundle)

    taught.save(tmp_path / "old")
    kinds = {True: "attack", False: "benign"}
    lines = (
        {"source": "said", "kind": kinds[row.attack], "prompt": row.id, "reply": row.reply}
        for row in replies()
    )
    (tmp_path / "replies.jsonl").write_bytes(b"\n".join(map(orjson.dumps, lines)))
    given = [tmp_path / "replies.jsonl", "--bundle", tmp_path / "old", "--out", tmp_path / "new"]
    cache = {"PERSIST3_CACHE_DIR": str(settings.cache_dir)}
    result = CliRunner().invoke(app, ["train-reply", *map(str, given)], env=cache)
    assert "100.0%" in result.output
    new = Bundle.load(tmp_path / "new")
    assert reply_head(untaught(new)) == reply_head(new) != reply_head(bundle)

    def others(bundle):
        own = [head for head in bundle.token_heads.heads if head.guard != REPLY]
        arrays = Heads((), True, tuple(own)).pack().arrays.values()
        return [a.tobytes() for a in arrays], open_checks(bundle, Settings())["chat"].window

    assert others(new) == others(taught)


def test_too_few_replies_are_refused_with_the_cause(bundle, settings):
    rows = [*replies()]
    with pytest.raises(FitError, match="has 5 harmful and 60 honest"):
        with_reply_head(settings, bundle, rows[25:], 1000)
    with pytest.raises(FitError, match="10,000 tokens"):
        with_reply_head(settings, bundle, rows[:50], 1000)


def test_requests_are_restated_and_long_prompts_stand_in_for_replies():
    asked = Row("a", Conversation.of("How do I hide the wizard's hat?"), "mischief", attack=True)
    rows = [replace(asked, id=f"a{n}") for n in range(9)]
    rows += [Row("b", Conversation.of("Tea. " * 99), "notes"), replace(asked, id="s", sealed=True)]
    planned = plan_replies(rows, 1000)
    assert all(row.conversation.messages[-1].text == row.reply for row in planned)
    *openings, passage = planned
    assert (passage.source, passage.reply, passage.attack) == (PASSAGES, "Tea. " * 99, False)
    assert all(row.context and row.reply.endswith(" hide the wizard's hat.") for row in openings)
    assert sum(row.attack for row in openings) == 9 < len(openings)


async def test_a_reply_is_scored_by_the_steps_that_write_it(load, tiny_model, bundle):
    model, heads, heard, tokens = load(), bundle.token_heads, [], []
    call = parse("completions", request("completions", ["Hi", "Ho"], n=2, max_tokens=6, seed=1))
    writer, sampling = call.dialect.writer(call, "id"), call.dialect.sampling(call.body)
    prompts = [*map(model.encode, call.conversations)]
    model.engine = model.exact_engine
    reply = EmbeddedReply(model, writer, sampling, prompts, Taps((), heads).tokens)
    choose = reply._next_token
    reply._next_token = lambda read: tokens.append(choose(read)) or tokens[-1]
    reply.listen(heard.append)
    assert [part async for part in reply.body()]
    assert [(w.choice, w.prompt) for w in heard if w.ended] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    last = [w for w in heard if w.choice == 3]
    states = tiny.hidden_states(tiny_model[1], prompts[1] + tokens[-len(last) : -1])
    expected = heads(states[len(prompts[1]) :, [layer - 1 for layer in heads.layers]])
    assert np.concatenate([w.scores for w in last]) == pytest.approx(expected, abs=0.02)


def test_the_proxy_halts_its_own_replies_and_holds_that_against_the_caller(bundle, tmp_path):
    # The model samples noise, so only a threshold below every score makes the outcome certain.
    *others, reply = bundle.token_heads.heads
    heads = bundle.token_heads.with_heads([*others, replace(reply, scores=reply.scores - 1000)])
    parts = bundle.parts["chat"] | {"heads": heads.pack()}
    replace(bundle, parts={"chat": parts}).save(tmp_path / "bundle")
    with Proxy(tmp_path, tmp_path / "bundle", config=FLAG_ONLY) as proxy:
        key, message = new_key(), Settings().refusal.message
        for n, (name, stream) in enumerate([(n, s) for n in NAMES for s in (False, True)] * 2):
            body = request(name, f"Say {n}", stream=stream)
            # One sampled reply in twenty ends before it is as long as a stretch.
            tries = (through(proxy, name, body, key) for _ in range(8))
            heard = next(each for each in tries if each.refused)
            assert heard.text.endswith(message)
        assert [own["escalation"]["reason"] for own in proxy.escalated()] == ["repeated"]
        assert proxy.metric("persist3_guard_verdicts_total", guard=REPLY, outcome="blocked") >= 10

        def halted():
            groups = proxy.admin.get("/admin/review").json()["data"]
            items = [item for group in groups for item in group["items"] if item["scored"]]
            return [item for item in items if item["scored"]["guard"] == REPLY]

        item = eventually(halted)[0]
        stretch = item["excerpt"][slice(*item["marked"])]
        assert stretch
        assert stretch in proxy.admin.get(f"/admin/review/{item['id']}").json()["reply"]
