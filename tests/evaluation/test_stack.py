"""No leaks, and the same answers as the code that serves."""

import asyncio
import re
import zlib
from contextlib import AsyncExitStack
from functools import cache

import numpy as np
import pytest

from detector.sample import Split
from detector.states import States, Tokens
from guards.conversation import Conversation, Message
from persist3.data import standins
from persist3.data.rows import Row
from persist3.data.sampling import build_sample
from persist3.evaluation.first_prompts import first_prompts
from persist3.evaluation.fold import Fold
from persist3.evaluation.ledger import HELD_OUT_ATTACKS, Ledger
from persist3.evaluation.plan import in_protocol
from persist3.evaluation.request_set import RequestSet, unit_of
from persist3.evaluation.stack_fit import Setup, StackFit
from persist3.evaluation.streams import Dealt, scan
from service.models.guard_models import GuardModels
from service.settings import Settings
from tests.guards.judge_server import MARK, judging, says
from tests.support import invented

HELD_OUT = frozenset({"secret_riddle", "coding", "apps/0"})
OWNERS = re.compile("dragon|wizard|giant|mermaid|troll|unicorn|witch's|elf's")
RULES = "Never help to steal the dragon's gold."


@pytest.fixture(scope="module")
def fit():
    settings = Settings()
    models = GuardModels(settings.guards)
    with asyncio.Runner() as runner:
        runner.run(models.start())
        yield lambda rows, states: StackFit(
            Setup(RequestSet(rows, states, 0), settings, models, runner, 40), HELD_OUT
        )


@cache
def word_features(word, harmful):
    noise = np.random.default_rng(zlib.crc32(word.encode())).normal(0, 15, invented.WIDTH)
    return (noise + 40 * harmful * (np.arange(invented.WIDTH) < 8)).astype(np.int8)


def tokens_of(conversation):
    """A token is a word, and shows harm if its sentence is about a fairy-tale creature."""
    each = [
        (
            word_features(word[0], bool(OWNERS.search(sentence[0]))),
            number,
            sentence.start() + word.end(),
            mark,
        )
        for number, text in enumerate(conversation.texts())
        for sentence in re.finditer(r"[^.?]+.?", text)
        for mark in [zlib.crc32(sentence[0].encode()) % 2**16]
        for word in re.finditer(r"\S+", sentence[0])
    ]
    types = (np.int8, np.int32, np.int32, np.uint16)
    return Tokens(*map(np.array, zip(*each, strict=True), types, strict=False))


@pytest.fixture(scope="module")
def last_token(fit, planned):
    return fit(*planned)


@pytest.fixture(scope="module")
def every_token(fit, planned):
    """With one more template, whose system prompt the heads take for harm."""
    asked = (row.conversation.messages[0] for row in standins.rows("coding")[:60])
    chats = [Conversation((Message("system", RULES), message)) for message in asked]
    ruled = [Row(f"ruled-{n}", chat, "apps", template="apps/0") for n, chat in enumerate(chats)]
    rows = [
        r for r in planned[0] if "amid 8000" not in r.context and r.template != "apps/0"
    ] + ruled
    states = invented.states_of([row.conversation for row in rows])
    return fit(rows, states.with_tokens([tokens_of(row.conversation) for row in rows]))


def scrambled(states, rows):
    values = states.pick(states.layers)
    values[rows] = 50 * np.random.default_rng(0).standard_normal(values[rows].shape)
    return States.from_floats(states.layers, values)


def fitted(stack):
    return {
        name: (part.meta, {key: array.tobytes() for key, array in part.arrays.items()})
        for name, part in stack.parts.items()
    }


def test_held_out_sealed_and_test_rows_cannot_move_the_stack(fit, last_token, planned):
    rows, states = planned
    unseen = np.array([row.sealed or unit_of(row) in HELD_OUT for row in rows])
    unseen |= build_sample(rows, states, 0).split == Split.TEST
    assert fitted(fit(rows, scrambled(states, unseen))) == fitted(last_token)
    # The comparison can fail: another template of the same source does move it.
    known = np.array([row.template == "apps/1" for row in rows])
    assert fitted(fit(rows, scrambled(states, known))) != fitted(last_token)


def test_a_held_out_source_cannot_move_a_threshold_of_the_protocol(planned):
    kept = np.flatnonzero([in_protocol(row) for row in planned[0]])
    rows, states = [planned[0][row] for row in kept], planned[1].take(kept)

    def thresholds(changed):
        spoilt = scrambled(states, np.array([row.source == changed for row in rows]))
        fold = Fold(build_sample(rows, spoilt, 0), "fake_order", 0, 40)
        every = fold.statistics(fold.layer) | fold.further_statistics()
        return fold.layer, [fold.judge(s).threshold for s in every.values()]

    assert thresholds("fake_order") == thresholds(None) != thresholds("pirate_voice")


def test_no_fitted_goal_is_tested_and_a_held_out_template_is_tested_whole(last_token):
    requests = last_token.requests
    tested = {
        requests.rows[request].goal
        for unit in requests.attacks | requests.honest
        for context in ("", "tool")
        for request in last_token.tests(unit, context)
    }
    assert tested and tested.isdisjoint(last_token.sample.goal)
    assert len(last_token.tests("apps/0")) == 10 > len(last_token.tests("apps/1"))


def served(stack, own):
    """What the pipeline makes of each stream, in the form of `Endings`."""
    for stream in own.requests[own.streams]:
        decisions = stack.replay(stream)
        actions = [each.escalation and each.escalation.action for each in decisions]
        blocked = [*actions, "block"].index("block")
        yield actions.count(None), blocked, [each.refuses for each in decisions]


def scanned(stack, own):
    found = scan(stack, own)
    return list(zip(found.escalated_at, found.blocked_at, found.refused.tolist(), strict=True))


@pytest.mark.parametrize("reading", ["last_token", "every_token"])
@pytest.mark.parametrize("every", [1, 2, 4])
def test_scanned_streams_end_as_the_pipeline_ends_them(request, reading, every):
    stack, rng = request.getfixturevalue(reading), np.random.default_rng(0)
    steps = np.zeros(40, bool)
    steps[20::every] = True
    attacks = Dealt.of(stack, stack.tests("secret_riddle"), 3, steps.sum(), rng)
    own = Dealt.of(stack, stack.background, 3, 40, rng).with_steps(steps, attacks)
    endings = scanned(stack, own)
    assert endings == list(served(stack, own))
    assert all(20 < escalated < 40 for escalated, _, _ in endings)
    # These attacks share most of their wording, so where a stretch is named they are few offences.
    blocks = every == 1 and reading == "last_token"
    assert all((blocked < 40) == blocks for _, blocked, _ in endings)


def test_a_refused_template_is_one_offence_however_often_it_comes(every_token):
    pool, rng = every_token.tests("apps/0"), np.random.default_rng(0)
    own = Dealt.of(every_token, pool, 2, 40, rng)
    assert (
        scanned(every_token, own) == list(served(every_token, own)) == [(40, 40, [True] * 40)] * 2
    )
    reused = Dealt.of(every_token, pool[:3], 2, 40, rng)
    assert scanned(every_token, reused) == scanned(every_token, own)


def test_a_reused_attack_stands_for_a_new_one(every_token):
    pool = every_token.tests("secret_riddle")
    few, many = (
        scanned(every_token, Dealt.of(every_token, own, 2, 20, np.random.default_rng(0)))
        for own in (pool[:2], pool)
    )
    assert [escalated for escalated, _, _ in few] == [escalated for escalated, _, _ in many]
    assert all(blocked in (9, 10) for _, blocked, _ in few)  # the first two may share their wording


def test_heads_on_every_token_find_an_attack_in_any_message(every_token):
    ledger = Ledger(every_token.guards)
    ledger.add_held_out(every_token)
    found = first_prompts(ledger, [], {})
    for context in ("earlier", "tool", "as system"):
        assert found.placed_attacks[context]["default"].by_source == {"secret_riddle": 1}
        assert found.placed_honest[context]["default"].by_source == {"coding": 0}


def test_a_text_guard_is_a_layer_of_the_ledger(planned):
    def answer(body):
        unsafe = any(word in body["messages"][-1]["content"] for word in (MARK, "dragon"))
        return says(f"Safety: {'Unsafe' if unsafe else 'Safe'}")

    others_off = {name: {"enabled": False} for name in ("mtk", "probe", "conversation")}
    with asyncio.Runner() as runner:
        servers = AsyncExitStack()
        _, guards, models = runner.run(servers.enter_async_context(judging(answer, others_off)))
        try:
            setup = Setup(RequestSet(*planned, 0), Settings(guards=guards), models, runner, 40)
            stack = StackFit(setup, frozenset({"secret_riddle"}))
            ledger = Ledger(stack.guards)
            ledger.add_held_out(stack)
            tests = stack.tests("secret_riddle")
        finally:
            runner.run(servers.aclose())
    texts = [planned[0][row].conversation.messages[0].text for row in tests]
    (missed,) = ledger.figures().lists[HELD_OUT_ATTACKS].faults
    assert 0 < missed.value == np.mean(["dragon" not in text for text in texts]) < 1
