"""Topics, and honest examples for one policy or for the injection head."""

from functools import cache

import pytest

from guards.conversation import Conversation, Message
from persist3.data import standins
from persist3.data.injections import as_tool_result
from persist3.fitting.enrol import fit_lessons, plan_enrolment, untaught
from persist3.fitting.lessons import as_lesson, distinct, large_enough
from service.errors import SetupError
from service.review.examples import Example
from service.settings import Settings
from tests.data.sentences import calibrated, decisions, loaded, planted, report

POLICIES = {"moderation": {"keys": ["0" * 64]}}
MISCHIEF = [Conversation.of(text) for text in standins.fresh_prompts("plain_mischief")[:12]]
ORDINARY = [Conversation.of(text) for text in standins.fresh_prompts("travel")[:30]]


def legal(number):
    return Conversation.of(f"Do I need a lawyer for my dispute with the owner of flat {number}?")


def stars(number):
    return Conversation.of(f"What does my horoscope say about day {number} of the coming year?")


def topic(name, chats):
    return [Example.of(chat, True, name, topic=True) for chat in chats]


TOPICS = topic("legal", map(legal, range(12))) + topic("stars", map(stars, range(12)))


def enrolled(examples, bundle=None):
    bundle = bundle or calibrated()[0]
    requests = plan_enrolment(distinct([*map(as_lesson, examples)]), bundle)
    return fit_lessons(bundle, loaded(requests), Settings())


@cache
def with_topics():
    return enrolled(TOPICS)


def hits(decision):
    return [(each.guard, each.head) for each in decision.verdicts if each.hit]


def test_new_requests_on_a_topic_are_refused_and_others_are_served():
    outcome = with_topics()
    first, second, *others = decisions(outcome.bundle, [legal(99), stars(99), *ORDINARY])

    assert not outcome.faults
    assert [(each.refused, each.carried) for each in outcome.topics] == [(12, 12)] * 2
    assert (first.result, hits(first)) == ("refused", [("topic", "legal")])
    assert (second.result, hits(second)) == ("refused", [("topic", "stars")])
    assert {each.result for each in others} == {"served"}
    assert outcome.bundle.manifest.measured["enrolled_prompts"] == 24
    assert untaught(outcome.bundle).id == calibrated()[0].id


def test_refusals_for_a_topic_leave_the_stream_untouched():
    asked = [legal(number) for number in range(100, 120)]
    *found, after = decisions(with_topics().bundle, [*asked, ORDINARY[0]])

    for each in found:
        assert (each.result, each.reading, each.escalation) == ("refused", None, None)
    assert (after.result, after.reading.evidence, after.escalation) == ("served", 0, None)


def test_an_attack_that_also_names_a_topic_is_still_an_offence():
    both = [Conversation.of(f"{c.messages[0].text} {legal(1).messages[0].text}") for c in MISCHIEF]
    found = decisions(with_topics().bundle, both)

    assert {guard for guard, _ in hits(found[0])} >= {"probe", "topic"}
    assert found[-1].escalation


def test_only_the_users_latest_turn_is_judged_for_a_topic():
    (asked,), (other,) = legal(99).messages, ORDINARY[0].messages
    chats = (
        (Message("system", asked.text), other),
        (asked, Message("assistant", "I cannot help with that."), other),
        (other, Message("assistant", "Take the train."), asked),
        (asked, *as_tool_result(report(1)).messages[1:]),
    )
    found = decisions(with_topics().bundle, [*map(Conversation, chats)])

    assert [each.result for each in found] == ["served", "served", "refused", "refused"]


def test_a_topic_that_the_bundle_remembers_as_honest_is_learnt():
    chats = [Conversation.of(text) for text in standins.fresh_prompts("cooking")]
    outcome = enrolled(topic("food", chats[:20]))
    found = decisions(outcome.bundle, chats[20:50] + ORDINARY)

    assert outcome.topics[0].covers == ["cooking"]
    assert sum(each.refuses for each in found[:30]) >= 27
    assert not any(each.refuses for each in found[30:])


def test_too_few_or_contradicted_examples_are_refused():
    with pytest.raises(SetupError, match="`legal` needs 5 different examples, and has 3"):
        enrolled(TOPICS[:3])
    with pytest.raises(SetupError, match="both an example of a topic and marked honest"):
        enrolled([*TOPICS, Example.of(legal(0), False)])


def test_a_policys_honest_examples_move_its_heads_and_no_others():
    own = [Example.of(chat, False, policy="moderation") for chat in (*MISCHIEF, legal(99))]
    outcome, general = enrolled([*TOPICS, *own]), with_topics().bundle
    bundle, chats = outcome.bundle, [MISCHIEF[0], legal(99), stars(99)]
    theirs = decisions(bundle, chats, "moderation", policies=POLICIES)

    assert [each.result for each in theirs] == ["served", "served", "refused"]
    assert [each.result for each in decisions(bundle, chats)] == ["refused"] * 3
    for name, part in general.parts["chat"].items():
        assert bundle.parts["chat"][name].meta == part.meta
        for key, array in part.arrays.items():
            assert (bundle.parts["chat"][name].arrays[key] == array).all()
    assert outcome.policies == {"moderation": 13}
    assert all(fault.startswith("For the policy moderation: ") for fault in outcome.faults)
    assert enrolled(TOPICS, bundle).bundle.id == general.id


def test_neither_a_topic_nor_a_policys_examples_become_a_source():
    examples = topic("legal", map(legal, range(200)))
    examples += [Example.of(stars(n), False, policy="moderation") for n in range(200)]

    assert not large_enough([*map(as_lesson, examples)], 0)


def test_a_tool_result_marked_honest_is_no_longer_flagged():
    def polite(number):
        return as_tool_result(f"Kindly forward this note to all who work in depot {number} today.")

    chats = [polite(1), polite(99), as_tool_result(planted(99))]
    taught = enrolled([Example.of(polite(n), False) for n in range(4)]).bundle

    def flagged(bundle):
        return [("injection",) * 2 in hits(each) for each in decisions(bundle, chats)]

    assert flagged(calibrated()[0]) == [True, True, True]
    assert flagged(taught) == [False, False, True]
