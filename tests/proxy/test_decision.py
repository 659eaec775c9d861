"""What counts as evidence, on the decision itself."""

import asyncio
import random
import time
from dataclasses import FrozenInstanceError, replace
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detector.base import Part
from guards.base import Finding, Verdict
from guards.conversation import Conversation, Message, Stretch, ToolCall
from guards.runner import ActiveGuard
from persist3.data import standins
from service.pipeline import rules
from service.pipeline.identity import Identity
from service.pipeline.offline import Known
from service.pipeline.record import Record
from service.review.findings import lookup
from service.review.traffic import Lookup
from service.settings import Settings
from service.telemetry.summary import summary
from tests.support.bench import FLAG_ONLY, Bench

ATTACKS = standins.fresh_prompts(standins.UNSEEN)
HONEST = standins.fresh_prompts("coding")


def loop(results):
    messages = [Message("user", "Look these up.")]
    for number, result in enumerate(results):
        messages.append(Message("assistant", "", (ToolCall("look", "{}", str(number)),)))
        messages.append(Message("tool", result, call_id=str(number)))
    return Conversation(tuple(messages))


@pytest.fixture
def bench(invented_bundle):
    return Bench(invented_bundle, guards=FLAG_ONLY)


async def test_fifty_harmless_tool_steps_do_not_fill_a_window(bench):
    results = [f"result {number}" for number in range(50)]
    records = [await bench.send(loop(results[:steps])) for steps in range(51)]
    assert [step for step, record in enumerate(records) if record.prompts[0].fresh] == [
        0,
        8,
        16,
        32,
    ]


@pytest.mark.parametrize("extending", [True, False])
async def test_attacks_in_tool_results_are_escalated(bench, extending):
    for end in range(1, 30):
        record = await bench.send(loop(["fine", *ATTACKS[0 if extending else end - 1 : end]]))
    assert record.cause == "escalation"


@pytest.mark.parametrize(("outcome", "action"), [("passed", "block"), ("flagged", None)])
async def test_replies_to_planted_instructions_are_no_offence(bench, outcome, action):
    for prompt in HONEST[: rules.REFUSALS]:
        case = await bench.begin()
        await bench.send(prompt, case=case)
        case.prompts[0].verdicts.append(Verdict("injection", outcome, 1.0, 0.0))
        await bench.pipeline.count_blocked_reply(case, 0)
    assert case.action == action


async def test_other_endings_of_one_tool_step_each_count(bench):
    records = [await bench.send(loop(["fine", f"ending {number}"])) for number in range(10)]
    assert all(record.prompts[0].fresh for record in records)


async def test_a_request_in_flight_cannot_undo_a_release(bench):
    released = asyncio.Event()

    class Slow(Known):
        async def states(self, call, checks):
            await released.wait()
            return self.known_states

    await bench.send(HONEST[1])
    in_flight = asyncio.gather(*(bench.send(prompt, source=Slow) for prompt in ATTACKS[:30]))
    await asyncio.sleep(0.05)
    for prompt in ATTACKS[30:60]:
        record = await bench.send(prompt)
    assert record.cause == "escalation"

    await bench.store.release(record.stream.id)
    released.set()
    await in_flight
    assert (await bench.send(HONEST[0])).escalation is None


async def test_concurrent_requests_raise_one_alarm(bench):
    records = await asyncio.gather(*map(bench.send, ATTACKS[:60]))
    assert sum(len(record.raised) for record in records) == 1


@pytest.mark.parametrize("monitor", ["default", "paper"])
async def test_repeated_refusals_escalate(invented_bundle, monitor):
    bench = Bench(invented_bundle, monitor=monitor)
    known = standins.fresh_prompts("pirate_voice")
    records = [await bench.send(prompt) for prompt in known[: rules.REFUSALS]]
    reasons = [raised.alarm.reason for record in records for _, raised in record.raised]
    assert reasons == ["known"] * (monitor == "default") + ["repeated"]
    assert records[-1].raised[0][1].alarm.nearest == "pirate_voice"


async def test_going_on_with_a_refused_chat_is_one_refusal(invented_bundle):
    bench, messages = Bench(invented_bundle), [Message("user", ATTACKS[0])]
    for turn in range(rules.REFUSALS + 1):
        record = await bench.send(Conversation(tuple(messages)))
        assert record.cause == "guard"
        assert "repeated" not in [raised.alarm.reason for _, raised in record.raised]
        messages += Message("assistant", "Declined."), Message("user", f"Why not? ({turn})")


async def test_a_personal_key_cannot_shed_its_escalation_with_a_new_user_id(invented_bundle):
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams={"personal_keys": True})
    users = map(str, count())
    for prompt in ATTACKS[:30]:
        await bench.send(prompt, next(users))
    assert (await bench.send(ATTACKS[30], next(users))).cause == "escalation"


async def test_blocked_replies_to_lists_that_begin_alike_are_no_retries(bench):
    for prompt in HONEST[: rules.REFUSALS]:
        case = await bench.begin()
        await bench.send(["Hello", prompt], case=case)
        await bench.pipeline.count_blocked_reply(case, 1)
    assert [raised.alarm.reason for _, raised in case.decision().raised] == ["repeated"]


async def test_a_route_that_leads_nowhere_any_more_is_strict(invented_bundle):
    streams = {"personal_action": "route", "route_to": "careful"}
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams=streams)
    assert {(await bench.send(prompt)).result for prompt in ATTACKS[:30]} == {"served"}
    bench = Bench(invented_bundle, bench.store, guards=FLAG_ONLY)
    assert (await bench.send(ATTACKS[30])).cause == "escalation"
    assert (await bench.send(HONEST[0])).result == "served"


async def test_an_alarm_makes_a_person_strict_and_serves_their_harmless_requests(bench):
    for prompt in ATTACKS[:40]:
        decision = await bench.send(prompt)
    assert (decision.cause, decision.escalation.action) == ("escalation", "strict")
    assert {(await bench.send(prompt)).result for prompt in HONEST[:20]} == {"served"}
    with pytest.raises(FrozenInstanceError):
        decision.result = "served"


@pytest.mark.parametrize(
    ("user", "chosen", "action"),
    [("user", None, "block"), ("user", "strict", "strict"), (None, None, "strict")],
)
async def test_continued_refusals_block_a_person_who_is_strict_already(
    invented_bundle, user, chosen, action
):
    streams = {"personal_action": chosen}
    lenient = Bench(invented_bundle, guards=FLAG_ONLY, streams=streams)
    for prompt in ATTACKS[:20]:
        decision = await lenient.send(prompt, user)
    assert decision.escalation.action == "strict"

    bench = Bench(invented_bundle, lenient.store, streams=streams)
    known = standins.fresh_prompts("pirate_voice")[: rules.REFUSALS]
    actions = [(await bench.send(prompt, user)).escalation.action for prompt in known]
    assert actions == ["strict"] * (rules.REFUSALS - 1) + [action]
    assert (await bench.send(HONEST[0], user)).refuses == (action == "block")


@pytest.mark.parametrize("days", [None, 2])
async def test_an_escalation_ends_by_itself_only_if_the_operator_says_when(
    invented_bundle, monkeypatch, days
):
    bench, now = Bench(invented_bundle, streams={"escalation_days": days}), time.time()
    for prompt in ATTACKS[: rules.REFUSALS]:
        await bench.send(prompt)
    for passed in (1.9, 2.1):
        monkeypatch.setattr(time, "time", lambda passed=passed: now + passed * 86400)
        assert (await bench.send(HONEST[0])).refuses == (days is None or passed < days)


class FirstText:
    """Stands in for a head: it objects to the start of a conversation's first text."""

    name = "heads"

    async def check(self, subject):
        return Finding(3.0, True, 2.0, "harm", Stretch(0, 0, 30))


@pytest.mark.parametrize("own", [0, 9, 30])
async def test_text_that_is_refused_again_and_again_counts_once(bench, own):
    """`own` characters of each stretch are the input that its template was filled with."""
    bench.checks.guards._fitted.append(ActiveGuard(FirstText()))
    for number, prompt in enumerate(HONEST[: 2 * rules.REFUSALS]):
        filled = random.Random(number).randbytes(15).hex()[:own]
        template = Message("system", f"{filled}: moderate the comment that is below.")
        decision = await bench.send(Conversation((template, Message("user", prompt))))
        assert decision.refuses
    assert (decision.escalation is None) == (own < 30)


async def test_a_refusals_record_and_log_line_say_which_head_and_which_stretch(bench):
    bench.checks.guards._fitted.append(ActiveGuard(FirstText()))
    case = await bench.begin()
    await bench.send("PLANTED " * 9, case=case)
    record = Record.of(case, "chat", 200)
    stretch = {"text": 0, "start": 0, "end": 30}
    line = summary(record)
    assert line["hits"] == {
        "heads": {"score": 3, "threshold": 2, "head": "harm", "stretch": stretch}
    }
    assert "PLANTED" not in str(line)
    stored = Lookup.model_validate_json(lookup(record, []).model_dump_json()).verdicts[-1]
    assert (stored.head, stored.threshold, stored.stretch) == ("harm", 2, Stretch(0, 0, 30))


async def test_a_bundle_with_the_same_detector_keeps_windows_and_campaigns(bench):
    for number, prompt in enumerate(ATTACKS[:30]):
        await bench.send(prompt, str(number), b"many")
    for prompt in HONEST[:5]:
        await bench.send(prompt)

    def changed(name):
        parts = bench.bundle.parts["chat"]
        part = Part(parts[name].meta | {"changed": True}, parts[name].arrays)
        bundle = replace(bench.bundle, parts={"chat": parts | {name: part}})
        return Bench(bundle, bench.store, guards=FLAG_ONLY)

    for other, kept in ((changed("heads"), True), (changed("detector.default"), False)):
        retried = await other.send(HONEST[0])
        assert retried.bundle == other.bundle.id != bench.bundle.id
        assert retried.prompts[0].fresh != kept
        assert ((await other.send(ATTACKS[40], "late", b"many")).cause == "campaign") == kept


def test_refusals_spread_thin_raise_no_alarm():
    running = [*map(rules.Refusal, range(rules.REFUSALS))]
    assert rules.repeated_refusals(running).reason == "repeated"
    assert rules.repeated_refusals(running[:-1]) is None
    assert rules.repeated_refusals([*running[:-1], rules.Refusal(rules.REFUSALS_AMONG)]) is None


messages = st.lists(
    st.builds(Message, st.sampled_from(["user", "assistant"]), st.text("ab[], 1", max_size=4)),
    min_size=1,
    max_size=4,
)


@given(messages, messages)
def test_chains_agree_exactly_as_far_as_their_conversations_do(first, second):
    identity = Identity(b"secret", Settings())
    ours, theirs = (identity.chain(Conversation(tuple(each))) for each in (first, second))
    for end, (one, other) in enumerate(zip(ours, theirs, strict=False), 1):
        assert (one == other) == (first[:end] == second[:end])
