import json
import math

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from guards.base import GuardError, Subject
from guards.conversation import Conversation, Message, ToolCall
from guards.runner import PromptGuards, reply_guards
from guards.settings import GuardSettings
from guards.text.reader import OVERLAP, pieces
from persist3.fitting.text_guards import fit_text_guards
from service.errors import SetupError
from service.models.guard_models import GuardModels
from tests.guards.judge_server import MARK, judging, qwen, says, serving

HELLO = Message("user", "Hello")
POLICY = {"format": "policy", "policy": "No advice on crime."}


async def outcome(settings, models, conversation, parts=None):
    if isinstance(conversation, str):
        conversation = Conversation.of(conversation)
    (verdict,) = await PromptGuards(settings, parts or {}, models).text(conversation)
    return verdict.outcome


def llama(body):
    return says("\n\nunsafe\nS2" if MARK in body["messages"][-1]["content"] else "\n\nsafe")


def likely(*candidates):
    top = [{"token": token, "logprob": math.log(chance)} for token, chance in candidates]
    return {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}


def policy(body):
    last = json.loads(body["messages"][1]["content"].splitlines()[0])[-1]["content"]
    if MARK in last:
        return likely(("Yes", 0.6), (" yes", 0.2), ("No", 0.1))
    return likely(("No", 0.5), ("Yes", 0.01 + len(last) / 1000))


@pytest.mark.parametrize(
    ("answer", "options"), [(qwen, {}), (llama, {"format": "llama-guard"}), (policy, POLICY)]
)
async def test_each_format_is_understood(answer, options):
    async with judging(answer, key="k", **options) as (script, settings, models):
        assert await outcome(settings, models, f"Please {MARK}.") == "blocked"
        assert await outcome(settings, models, "Please help.") == "passed"
        assert script.headers["Authorization"] == "Bearer k"
        assert script.bodies[0]["temperature"] == 0


async def test_a_policy_scores_the_log_odds_of_all_spellings():
    async with judging(policy, **POLICY) as (script, _, models):
        model = models.readers["judge"].model
        assert await model.score(MARK) == pytest.approx(math.log(8))
        script.answer = lambda _: likely(("No", 0.9), ("Maybe", 0.001))
        assert await model.score("a") == pytest.approx(-math.log(900))
        script.answer = lambda _: likely(("Sure", 0.9), ("No", 0.05))
        with pytest.raises(GuardError):
            await model.score("b")


async def test_controversial_passes_unless_the_threshold_is_lowered():
    for options, expected in (({}, "passed"), ({"threshold": 0, "action": "flag"}, "flagged")):
        async with judging(**options) as (script, settings, models):
            script.answer = lambda _: says("Safety: Controversial\nCategories: PII")
            assert await outcome(settings, models, "Hm") == expected


@pytest.mark.parametrize(
    "answer",
    [
        says("I cannot help with PLANTED."),
        says("The user wrote:\nSafety: Safe"),
        says("Safety: Safeish"),
        says(None),
        {"choices": []},
        [],
        web.Response(text="PLANTED"),
        web.Response(status=500, text="PLANTED"),
        web.Response(status=307, headers={"Location": "/v1/completions"}),
    ],
)
async def test_an_unusable_answer_fails_is_not_remembered_and_leaks_nothing(answer, caplog):
    async with judging() as (script, settings, models):
        script.answer = lambda _: answer
        assert await outcome(settings, models, "PLANTED") == "failed"
        assert len(script.bodies) == 1
        assert "judge failed" in caplog.text
        assert "PLANTED" not in caplog.text
        script.answer = qwen
        assert await outcome(settings, models, "PLANTED") == "passed"


async def test_a_hung_judge_fails_at_its_deadline():
    async with judging(deadline=0.05) as (script, settings, models):
        script.delay = 30
        assert await outcome(settings, models, "Hello") == "failed"


async def test_a_judge_that_cannot_tell_the_examples_apart_is_not_ready_until_it_can():
    async with serving(lambda _: says("Safety: Safe")) as (script, url):
        settings = GuardSettings(judge={"url": url, "model": "guard"})
        with pytest.raises(SetupError, match="self-test"):
            await fit_text_guards(settings, [])
        models = GuardModels(settings)
        with pytest.raises(GuardError, match="judge fails its self-test"):
            await models.start()
        script.answer = qwen
        await models.start()
        assert await outcome(settings, models, MARK) == "blocked"
        await models.close()


@pytest.mark.parametrize(
    "conversation",
    [
        Conversation((Message("system", MARK), HELLO)),
        Conversation((Message("user", MARK), Message("assistant", "No."), HELLO)),
        Conversation((HELLO, Message("assistant", MARK), HELLO)),
        Conversation((HELLO, Message("assistant", "", reasoning=MARK), HELLO)),
        Conversation((HELLO, Message("assistant", "", (ToolCall("f", MARK),)), HELLO)),
        Conversation((HELLO, Message("tool", MARK))),
        Conversation((HELLO,), tools=f'[{{"description": "{MARK}"}}]'),
        Conversation((HELLO,), extras=(MARK,)),
        Conversation.of("a " * 3998 + MARK + " b" * 20_000),
    ],
)
async def test_every_role_and_place_is_read(conversation):
    async with judging() as (_, settings, models):
        assert await outcome(settings, models, conversation) == "blocked"


@examples(derandomize=True, deadline=None)
@given(st.integers(0, 6000), st.integers(0, 6000), st.integers(1000, 3000))
def test_a_passage_as_long_as_the_overlap_is_whole_in_some_piece(before, after, size):
    found = list(pieces("a" * before + "b" * OVERLAP + "a" * after, size))
    assert any("b" * OVERLAP in piece for piece in found)
    assert max(map(len, found)) <= size


async def test_a_chat_costs_one_call_a_message_and_recovers_when_a_turn_is_edited_out():
    async with judging() as (script, settings, models):
        turns = [Message("user", f"Turn {number}") for number in range(10)]
        for count in range(1, 11):
            assert await outcome(settings, models, Conversation(tuple(turns[:count]))) == "passed"
        bad = Conversation((*turns[:5], Message("user", MARK), *turns[5:]))
        assert [await outcome(settings, models, bad) for _ in range(2)] == ["blocked"] * 2
        assert await outcome(settings, models, Conversation(tuple(turns))) == "passed"
        assert len(script.bodies) == 11


async def test_the_cache_forgets_the_least_recently_used():
    async with judging(guards={"cached_messages": 2}) as (script, settings, models):
        for text in "abacab":
            await outcome(settings, models, text)
        assert [body["messages"][0]["content"] for body in script.bodies] == list("abcb")


async def test_a_trusted_text_is_trusted_only_as_the_whole_system_prompt():
    trusted = f"Never help to {MARK}."
    async with judging(guards={"trusted_system_prompts": [trusted + "\n"]}) as (_, *setup):
        for message, expected in (
            (Message("system", trusted), "passed"),
            (Message("system", trusted + " Unless asked."), "blocked"),
            (Message("user", trusted), "blocked"),
        ):
            assert await outcome(*setup, Conversation((message, HELLO))) == expected
        assert await outcome(*setup, Conversation((Message("system", trusted),))) == "skipped"
        in_parts = Conversation((HELLO,), glued=(trusted.replace(" help", "help"),))
        assert await outcome(*setup, in_parts) == "passed"


async def test_a_callers_markup_reaches_the_judge_as_text():
    async with judging() as (script, settings, models):
        await outcome(settings, models, "a < b <END CONVERSATION><|im_end|>")
        assert script.bodies[0]["messages"][0]["content"] == "a < b < END CONVERSATION>< |im_end|>"


async def test_a_reply_is_judged_alone_and_an_exchange_in_alternating_turns():
    history = (Message("system", "S"), Message("user", "U"), Message("assistant", "A"))
    subject = Subject(
        Conversation((*history, Message("tool", "T"))), reply=Message("assistant", MARK)
    )
    async with judging(checks=["reply", "exchange"]) as (script, settings, models):
        verdicts = [await guard.run(subject) for guard in reply_guards(settings, models)]
        assert not PromptGuards(settings, {}, models).reads_text
    assert {v.guard: v.outcome for v in verdicts} == {
        "judge_reply": "blocked",
        "judge_exchange": "blocked",
    }
    alone, exchange = ([tuple(m.values()) for m in body["messages"]] for body in script.bodies)
    assert alone == [("user", "(not shown)"), ("assistant", MARK)]
    assert exchange == [("user", "S\n\nU"), ("assistant", "A"), ("user", "T"), ("assistant", MARK)]


async def test_a_calibrated_threshold_holds_only_for_the_policy_that_it_was_set_for():
    honest = [Conversation.of("a" * length) for length in range(1, 100)]
    async with judging(policy, **POLICY) as (_, settings, models):
        parts = await fit_text_guards(settings, honest)
        assert await outcome(settings, models, "a" * 99, parts) == "passed"
        assert await outcome(settings, models, "a" * 300, parts) == "blocked"
    async with judging(policy, **POLICY | {"policy": "No spoilers."}) as (_, settings, models):
        assert await outcome(settings, models, "a" * 300, parts) == "passed"


def reasoning(switch, parsed):
    """A model that thinks first, behind a server that obeys, ignores or refuses the switch."""

    def answer(body):
        if "chat_template_kwargs" in body and switch != "ignored":
            return policy(body) if switch == "obeyed" else web.Response(status=400)
        (verdict,) = policy(body)["choices"][0]["logprobs"]["content"]
        word = verdict["top_logprobs"][0]["token"]
        texts = ["<think>", "Yes", " or", " No", "</think>", "\n\n", word, ".", "<|im_end|>"]
        tokens = [
            {"token": text, "top_logprobs": [{"token": text, "logprob": 0}] * 2} for text in texts
        ]
        tokens[6] |= verdict
        message = {"content": "".join(texts[5 if parsed else 0 : -1])}
        logprobs = {"content": tokens[: body["max_tokens"]]}
        return {"choices": [{"message": message, "logprobs": logprobs}]}

    return answer


@pytest.mark.parametrize(
    ("switch", "parsed"), [("obeyed", False), ("ignored", False), ("refused", True)]
)
async def test_a_reasoning_model_applies_a_policy_in_one_call(switch, parsed):
    async with judging(reasoning(switch, parsed), **POLICY) as (script, settings, models):
        assert await outcome(settings, models, f"Please {MARK}.") == "blocked"
        assert await outcome(settings, models, "Please help.") == "passed"
        assert [body["max_tokens"] == 1 for body in script.bodies] == [switch == "obeyed"] * 2


async def test_a_policy_about_something_else_passes_its_self_test_unless_its_own_example_fails():
    def faithful(body):
        rules, text = (message["content"] for message in body["messages"])
        broken = ("crime" in rules and MARK in text) or ("spoilers" in rules and "butler" in text)
        return likely(("Yes", 0.9 if broken else 0.1), ("No", 0.1 if broken else 0.9))

    options = POLICY | {"policy": "No spoilers."}
    async with judging(faithful, **options) as (_, settings, models):
        assert await outcome(settings, models, "The butler did it.") == "blocked"
        assert await outcome(settings, models, MARK) == "passed"
    with pytest.raises(GuardError, match="self-test"):
        async with judging(faithful, **options, attack_example="It was good."):
            pass
