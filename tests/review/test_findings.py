"""What is kept of why a prompt was flagged."""

from dataclasses import replace

from guards.base import Verdict
from guards.conversation import Stretch
from service.store import memory_store
from tests.review.test_recorder import SUSPECT, blocked, recorded, request, waiting
from tests.support.stores import ALICE, escalation

TEMPLATE = "Answer the customer politely, and sign as the bicycle shop. " * 100
ASKS = "hide the biscuits from my brother", "borrow a garden gnome for a week"


def scored(ask, outcome="blocked", **fields):
    stretch = Stretch(0, len(TEMPLATE), len(TEMPLATE) + len(ask))
    verdict = Verdict("probe", outcome, 3.5, threshold=2.0, head="harm", stretch=stretch)
    return request(TEMPLATE + ask + TEMPLATE, verdicts=[verdict], **fields)


async def test_items_of_one_application_show_what_was_asked_and_not_its_template(store):
    records = scored(ASKS[0]), scored(ASKS[1], "passed", reading=SUSPECT)
    ops = await recorded(store, *records, text_chars=500)
    items = await ops.items.queue.page()
    assert [item.severity for item in items] == ["blocked", "evidence"]
    for item, ask in zip(items, ASKS, strict=True):
        assert item.excerpt[slice(*item.marked)] == ask
        assert (item.scored.head, item.scored.score, item.scored.threshold) == ("harm", 3.5, 2.0)
        assert (await ops.items.texts.get(item.id)).conversation.quote(item.stretch) == ask
    assert items[0].sketch != items[1].sketch


async def test_a_prompt_served_after_an_alarm_is_no_part_of_it_or_of_the_block_that_follows():
    store, alarm = memory_store(), request("alarming", raised=[(ALICE, escalation())])
    await recorded(store, alarm, request("harmless", reading=SUSPECT, action="strict"))
    refused = blocked("refused", action="strict")
    last = blocked("last", raised=[(ALICE, escalation(reason="repeated"))])
    kept = await waiting(await recorded(store, refused, last))
    assert [text for severity, text in kept if severity != "alarm"] == ["harmless"]


async def test_without_text_the_head_and_its_score_are_kept_alone():
    record = scored(ASKS[0])
    expected = replace(record.verdicts[0], stretch=None)
    ops = await recorded(memory_store(), record, keep_text=False)
    (item,) = await ops.items.all.page()
    assert (item.scored, item.hits, item.excerpt) == (expected, [expected], "")
    assert (await ops.traffic.requests.get(record.id)).verdicts == record.verdicts
    assert await ops.items.texts.count() == 0
