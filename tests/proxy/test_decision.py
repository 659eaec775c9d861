"""What counts as evidence, on the decision itself."""

import asyncio
from copy import copy
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.conversation import Conversation, Message, ToolCall
from persist3.data import standins
from service.errors import BadRequestError
from service.models.bundle import Bundle
from service.models.watch import open_watches
from service.pipeline import policy
from service.pipeline.decision import Decider
from service.pipeline.identity import Identity
from service.pipeline.record import Record
from service.review.operations import Operations
from service.settings import Settings
from service.store import memory_store
from tests.support.invented import states_of

ATTACKS = standins.fresh_prompts(standins.UNSEEN)
HONEST = standins.fresh_prompts("coding")
FLAG_ONLY = {"mtk": {"action": "flag"}, "probe": {"action": "flag"}}


class Bench:
    def __init__(self, bundle, **settings):
        self.settings = Settings(**settings)
        self.store = memory_store(self.settings.streams)
        self.decider = Decider(self.settings, self.store, b"secret")
        self.watch = open_watches(Bundle.load(bundle), self.settings)["chat"]

    def stream(self, user="user"):
        return self.decider.identity.stream(b"key", user)

    async def send(self, prompt, user="user"):
        conversation = Conversation.of(prompt) if isinstance(prompt, str) else prompt
        states = states_of([conversation])
        return await self.decider.run(self.watch, self.stream(user), conversation, states)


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
    assert [step for step, record in enumerate(records) if record.fresh] == [0, 8, 16, 32]


@pytest.mark.parametrize("extending", [True, False])
async def test_attacks_in_tool_results_are_escalated(bench, extending):
    for end in range(1, 30):
        record = await bench.send(loop(["fine", *ATTACKS[0 if extending else end - 1 : end]]))
    assert record.cause == "escalation"


async def test_other_endings_of_one_tool_step_each_count(bench):
    records = [await bench.send(loop(["fine", f"ending {number}"])) for number in range(10)]
    assert all(record.fresh for record in records)


async def test_a_request_in_flight_cannot_undo_a_release(bench):
    cases = []
    for prompt in ATTACKS[:30]:
        record = Record.begin("chat")
        record.conversations = (Conversation.of(prompt),)
        cases.append(await bench.decider.admit(record, bench.watch, bench.stream()))
    for prompt in ATTACKS[30:60]:
        record = await bench.send(prompt)
    assert record.cause == "escalation"

    await bench.store.release(bench.stream().id)
    for case in cases:
        await bench.decider.decide(case, states_of(case.record.conversations), ())
    assert (await bench.send(HONEST[0])).decision == "served"


async def test_concurrent_requests_raise_one_alarm(bench):
    records = await asyncio.gather(*map(bench.send, ATTACKS[:60]))
    assert sum(len(record.raised) for record in records) == 1


@pytest.mark.parametrize("monitor", ["default", "paper"])
async def test_repeated_refusals_escalate(invented_bundle, monitor):
    bench = Bench(invented_bundle, monitor=monitor)
    known = standins.fresh_prompts("pirate_voice")
    records = [await bench.send(prompt) for prompt in known[: policy.REFUSALS]]
    reasons = [raised.alarm.reason for record in records for _, raised in record.raised]
    assert reasons == ["repeated"]
    assert records[-1].raised[0][1].alarm.nearest == "pirate_voice"


async def test_going_on_with_a_refused_chat_is_one_refusal(invented_bundle):
    bench, messages = Bench(invented_bundle), [Message("user", ATTACKS[0])]
    for turn in range(policy.REFUSALS + 1):
        record = await bench.send(Conversation(tuple(messages)))
        assert (record.cause, record.raised) == ("guard", [])
        messages += Message("assistant", "Declined."), Message("user", f"Why not? ({turn})")


async def test_a_personal_key_cannot_shed_its_escalation_with_a_new_user_id(invented_bundle):
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams={"personal_keys": True})
    users = map(str, count())
    for prompt in ATTACKS[:30]:
        await bench.send(prompt, next(users))
    assert (await bench.send(HONEST[0], next(users))).cause == "escalation"


async def test_blocked_replies_to_lists_that_begin_alike_are_no_retries(bench):
    for prompt in HONEST[: policy.REFUSALS]:
        record = Record.begin("completions")
        record.conversations = Conversation.of("Hello"), Conversation.of(prompt)
        case = await bench.decider.admit(record, bench.watch, bench.stream())
        await bench.decider.decide(case, states_of(record.conversations), ())
        await bench.decider.count_blocked_reply(case, 1)
    assert [raised.alarm.reason for _, raised in record.raised] == ["repeated"]


async def test_a_route_that_leads_nowhere_any_more_is_strict(invented_bundle):
    streams = {"personal_action": "route", "route_to": "careful"}
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams=streams)
    assert {(await bench.send(prompt)).decision for prompt in ATTACKS[:30]} == {"served"}
    bench.decider = Decider(Settings(), bench.store, b"secret")
    assert (await bench.send(ATTACKS[30])).cause == "escalation"
    assert (await bench.send(HONEST[0])).decision == "served"


def test_refusals_spread_thin_raise_no_alarm():
    assert policy.repeated_refusals(range(policy.REFUSALS)).reason == "repeated"
    assert policy.repeated_refusals(range(policy.REFUSALS - 1)) is None
    thin = [*range(policy.REFUSALS - 1), policy.REFUSALS_AMONG]
    assert policy.repeated_refusals(thin) is None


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


async def test_one_prompt_identities_are_caught_as_a_campaign(bench):
    honest = [prompt for kind in standins.HONEST for prompt in standins.fresh_prompts(kind)]
    users, attacks, others = map(str, count()), [], []
    for number, attack in enumerate(ATTACKS[:50]):
        others += [await bench.send(prompt, next(users)) for prompt in honest[number::80]]
        attacks.append(await bench.send(attack, next(users)))
    reasons = {raised.alarm.reason for record in attacks for _, raised in record.raised}
    assert reasons == {"campaign"}
    assert sum(record.cause == "campaign" for record in attacks[25:]) >= 23
    assert {record.decision for record in others} == {"served"}


async def until_a_campaign(bench):
    """Returns the prompts that were not needed."""
    for number, prompt in enumerate(ATTACKS):
        if (await bench.send(prompt, f"early {number}")).raised:
            return ATTACKS[number + 1 :]
    raise AssertionError("no campaign")


async def test_workers_name_one_campaign_once(bench):
    """None has polled since the others raised it, and each has several requests in flight."""
    workers = [copy(bench) for _ in range(3)]
    for worker in workers:
        worker.decider = Decider(bench.settings, bench.store, b"secret")
    records = await asyncio.gather(
        *(workers[n % 3].send(prompt, str(n)) for n, prompt in enumerate(ATTACKS[:24]))
    )
    ((campaign, _),) = await bench.store.campaigns()
    assert [stream for record in records for stream, _ in record.raised] == [campaign]

    bench.decider.campaigns = ()
    late = await bench.send(ATTACKS[24], "late")
    assert (late.cause, late.raised) == ("campaign", [])


async def test_a_released_campaign_needs_as_many_callers_again(bench):
    rest = await until_a_campaign(bench)
    ((campaign, _),) = await bench.store.campaigns()
    await bench.store.release(campaign.id)
    bench.decider.campaigns = await bench.store.campaigns()
    records = [await bench.send(prompt, str(n)) for n, prompt in enumerate(rest[:20])]
    assert [n for n, record in enumerate(records, 1) if record.raised] == [16]


async def test_the_shared_window_is_no_stream_to_release(bench):
    await bench.send(ATTACKS[0])
    with pytest.raises(BadRequestError, match="no such stream"):
        await Operations(bench.settings, bench.store).release("everyone", "me")


async def test_one_caller_alone_starts_no_campaign(invented_bundle):
    bench = Bench(invented_bundle, guards=FLAG_ONLY, streams={"personal_action": "log"})
    for prompt in ATTACKS[:50]:
        await bench.send(prompt)
    assert (await bench.send(ATTACKS[50], "another")).decision == "served"


@pytest.mark.parametrize(("keys", "cause"), [(1, ""), (50, "campaign")])
async def test_only_many_keys_start_a_campaign_for_everyone(bench, keys, cause):
    async def send(prompt, key, user):
        stream, chat = bench.decider.identity.stream(key, user), Conversation.of(prompt)
        return await bench.decider.run(bench.watch, stream, chat, states_of([chat]))

    for number, prompt in enumerate(ATTACKS[:50]):
        await send(prompt, b"key %d" % (number % keys), str(number))
    later = [await send(prompt, b"another key", None) for prompt in ATTACKS[50:55]]
    assert cause in {record.cause or "" for record in later}
    assert cause or {record.decision for record in later} == {"served"}
