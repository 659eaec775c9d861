"""What is kept of a request, for how long, and what the operator can then do with it."""

import asyncio
import hashlib
import hmac
import os
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from detector.base import Reading
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from service.errors import BadRequestError, UnavailableError
from service.pipeline.record import Record
from service.review import recorder as recording
from service.review import webhook
from service.review.fairness import from_largest, stream_of
from service.review.items import PER_PERSON
from service.review.operations import Operations
from service.review.recorder import Recorder
from service.settings import Settings
from service.store import FILE_NAME, memory_store, open_store
from service.store.base import Stream
from service.store.engine import DAY, Row
from tests.support.programs import eventually
from tests.support.redis import RedisServer
from tests.support.stores import ALICE, BOB, escalation

BLOCKED, PASSED = Verdict("probe", "blocked", 0.9), Verdict("probe", "passed", 0.1)
QUIET, SUSPECT = Reading(0, 2), Reading(1, 2, suspect=True)
UNFAMILIAR = Reading(1, 2, unfamiliar=True)


def request(*prompts, stream=ALICE, verdicts=(PASSED,), reading=QUIET, **fields):
    record = Record(f"req_{os.urandom(12).hex()}", time.time(), "chat")
    record.conversations = tuple(map(Conversation.of, prompts))
    record.states = States.from_floats((1, 2), np.ones((len(prompts), 2, 4)))
    record.stream, record.reading = stream, reading
    record.model, record.decision, record.accepted = "m", "served", True
    record.fresh, record.alarming = {0: reading}, (0,) if "raised" in fields else ()
    record.verdicts = list(verdicts)
    record.hits = {index: [verdict] for index, verdict in enumerate(verdicts) if verdict.hit}
    if BLOCKED in verdicts:
        record.decision, record.cause = "refused", "guard"
    for name, value in fields.items():
        setattr(record, name, value)
    return record


def blocked(prompt, **fields):
    return request(prompt, verdicts=[BLOCKED], **fields)


async def recorded(store, *records, shadow=False, **review):
    settings = Settings(shadow=shadow, review=review)
    recorder = Recorder(settings, store)
    for record in records:
        recorder.observe(record)
    await recorder.flush()
    await recorder.sweep()
    return Operations(settings, store)


async def waiting(ops):
    return [(item.severity, item.excerpt) for item in await ops.items.queue.page()]


async def test_text_is_kept_only_of_flagged_prompts_and_of_evidence(store):
    ops = await recorded(
        store,
        request("honest"),
        blocked("wrong key", accepted=False),
        request("a retry", reading=SUSPECT, fresh={}),
        request("while blocked", verdicts=[], reading=None, states=None, cause="escalation"),
        request("first of two", "second of two", verdicts=[BLOCKED, PASSED]),
        request("while blocked in shadow mode", cause="escalation", action="block", shadow=True),
        request("suspect", reading=SUSPECT),
        request("strange", reading=UNFAMILIAR),
    )
    kept = [("blocked", "first of two"), ("evidence", "suspect"), ("unfamiliar", "")]
    assert await waiting(ops) == kept
    assert await ops.items.texts.count() == 2
    assert await ops.sample.count() == 0


@pytest.mark.parametrize(
    ("review", "kept"),
    [
        ({}, [""]),
        ({"keep_unfamiliar_text": True}, ["strange"] * 3),
        ({"keep_unfamiliar_text": True, "keep_text": False}, [""]),
    ],
)
async def test_unfamiliar_text_is_kept_only_on_request(review, kept):
    records = (request("strange", reading=UNFAMILIAR) for _ in range(3))
    ops = await recorded(memory_store(), *records, **review)
    assert [excerpt for _, excerpt in await waiting(ops)] == kept


async def test_unfamiliar_traffic_pushes_out_no_evidence_and_no_refusal(monkeypatch):
    monkeypatch.setattr(recording, "WAITING_FINDINGS", 10)
    store, limits, refusal = memory_store(), {"max_items": 5, "max_requests": 5}, blocked("bad")
    crowd = [
        request("odd", stream=Stream(f"s{n}", "c", True), reading=UNFAMILIAR) for n in range(20)
    ]
    await recorded(store, refusal, *crowd, request("before", reading=SUSPECT), **limits)
    ops = await recorded(store, request("last", raised=[(ALICE, escalation())]), **limits)
    assert (await waiting(ops))[:3] == [("alarm", text) for text in ("last", "before", "bad")]
    assert await ops.traffic.requests.get(refusal.id)


async def test_what_strict_refuses_can_be_reviewed():
    record = request("like the alarm", stream=Stream("c", "c", False), cause="escalation")
    assert await waiting(await recorded(memory_store(), record)) == [("blocked", "like the alarm")]


async def test_an_alarm_makes_its_evidence_urgent(store):
    ops = await recorded(
        store,
        request("before", reading=SUSPECT),
        request("last", raised=[(ALICE, escalation())]),
        blocked("other", stream=BOB),
    )
    assert await waiting(ops) == [("alarm", "last"), ("alarm", "before"), ("blocked", "other")]
    assert [raised.stream for raised in await ops.traffic.alarms.page()] == [ALICE]


async def test_with_text_off_a_refusal_can_still_be_looked_up(store):
    record = blocked("private")
    ops = await recorded(store, record, keep_text=False)
    assert (await ops.traffic.requests.get(record.id)).verdicts == [BLOCKED]
    (item,) = await ops.rulings.find_items([record.id])
    assert (item.excerpt, item.sketch, await ops.items.texts.count()) == ("", b"", 0)
    assert await ops.rulings.rule([item.id], "attack", "", "me") == 0


async def test_floods_push_out_the_least_severe(store):
    alarm = request("alarm", stream=BOB, raised=[(BOB, escalation())])
    ops = await recorded(store, alarm, *(blocked(f"try {n}") for n in range(PER_PERSON + 5)))
    assert await ops.items.queue.count() == PER_PERSON + 1
    crowd = (
        request("odd", stream=Stream(f"s{n}", "c", True), reading=UNFAMILIAR) for n in range(9)
    )
    await recorded(store, *crowd, max_items=3)
    assert [severity for severity, _ in await waiting(ops)] == ["alarm", "blocked", "blocked"]
    assert await ops.items.texts.count() == 3


@pytest.mark.parametrize("ids", ["none", "made up"])
async def test_one_key_cannot_push_out_the_items_of_another(store, ids):
    flagged = request("theirs", verdicts=[Verdict("probe", "flagged", 0.5)], stream=BOB)
    recorder = Recorder(Settings(review={"max_items": 200}), store)
    recorder.observe(flagged)
    for number in range(40):
        stream = (
            Stream("f100d", "f100d", False) if ids == "none" else Stream(f"s{number}", "f", True)
        )
        recorder.observe(request(*"abcdefghijklmnop", verdicts=[BLOCKED] * 16, stream=stream))
        await recorder.flush()
    operations = Operations(Settings(), store)
    assert await operations.rulings.find_items([flagged.id])
    held = await operations.items.queue.count()
    assert held == PER_PERSON + 1 if ids == "none" else 190 < held <= 200
    assert await operations.items.texts.count() == held


async def test_one_key_cannot_take_every_place_that_waits_for_the_store(monkeypatch):
    monkeypatch.setattr(recording, "WAITING_FINDINGS", 5)
    flood = [blocked("flood", stream=Stream(f"s{n}", "f", True)) for n in range(50)]
    operations = await recorded(memory_store(), *flood, blocked("theirs"))
    assert ("blocked", "theirs") in await waiting(operations)


@given(st.lists(st.sampled_from("abcd")), st.integers(0, 30), st.integers(0, 5))
def test_no_owner_loses_an_item_while_another_holds_more_than_their_share(owners, count, share):
    ids = [f"{owner}.{rank}" for rank, owner in enumerate(owners)]
    chosen = from_largest(ids, count, stream_of, share)
    assert len(set(chosen)) == len(chosen) == min(count, len(ids))
    left = Counter(stream_of(each) for each in ids if each not in chosen)
    for loser in map(stream_of, chosen):
        assert max(left.values(), default=0) <= max(share, left[loser] + 1)


async def test_a_harmless_prompt_that_completes_an_alarm_is_not_kept(store):
    raised = escalation()
    last = request("harmless", reading=Reading(3, 2, raised.alarm), raised=[(ALICE, raised)])
    ops = await recorded(store, request("suspect", reading=SUSPECT, at=raised.at - 1), last)
    assert await waiting(ops) == [("alarm", "suspect")]
    assert await ops.traffic.requests.get(last.id)  # the alarm's page links to it


async def test_text_ages_out_but_enrolled_prompts_stay_until_erased(store):
    old = blocked("old", at=time.time() - 10 * DAY)
    ops = await recorded(store, old, blocked("new"), blocked("bob's", stream=BOB))
    assert await ops.rulings.rule([old.id], "honest", "", "me") == 1
    assert await ops.rulings.rule([old.id], "attack", "riddles", "me") == 1
    await recorded(store, keep_days=7)
    assert await ops.items.texts.count() == 2
    with pytest.raises(BadRequestError, match="expired"):
        await ops.rulings.find_items([old.id])
    (example,) = await ops.examples.all()
    assert (example.attack, example.label) == (True, "riddles")
    assert example.conversation == Conversation.of("old")

    with pytest.raises(BadRequestError, match="no such stream"):
        await ops.erase_stream("an end user's id", "me")
    assert await ops.erase_stream(ALICE.id, "me") == 2
    assert (await waiting(ops), await ops.examples.all()) == ([("blocked", "bob's")], [])
    actions = [act.action for act in await ops.audit.about(ALICE.id)]
    assert actions == ["erase", "confirm as attack", "mark honest"]
    assert await ops.erase_older(0, False, "me") == 1


@pytest.mark.parametrize("by", ["stream", "prompt"])
async def test_erased_text_leaves_the_sqlite_file(tmp_path, by):
    def on_disk():
        return any(b"zebra" in path.read_bytes() for path in tmp_path.glob(f"{FILE_NAME}*"))

    store = open_store(Settings(data_dir=tmp_path))
    ops = await recorded(store, blocked("zebra " * 3000))
    (item,) = await ops.items.all.page()
    await ops.rulings.rule([item.id], "attack", "", "me")
    assert on_disk()
    if by == "stream":
        await ops.erase_stream(ALICE.id, "me")
    else:
        await ops.erase_example(item.id, "me")
    await ops.audit.count()  # queues behind the checkpoint
    assert not on_disk()
    await store.close()


async def test_an_erased_id_leaves_the_sqlite_file(tmp_path):
    store = open_store(Settings(data_dir=tmp_path))
    await store.escalate(ALICE, 0, escalation())
    record = blocked("x", raised=[(ALICE, escalation())], shadow=True)
    operations = await recorded(store, record, shadow=True)
    await operations.erase_stream(ALICE.id, "me")
    await operations.audit.count()  # queues behind the checkpoint
    assert not any(b"alice" in path.read_bytes() for path in tmp_path.glob(f"{FILE_NAME}*"))
    await store.close()


async def test_what_a_worker_still_held_of_an_erased_person_is_not_stored(store):
    recorder, operations = Recorder(Settings(), store), Operations(Settings(), store)
    await store.escalate(ALICE, 0, escalation())
    recorder.observe(blocked("before", raised=[(ALICE, escalation())], shadow=True))
    recorder.observe(blocked("bob's", stream=BOB))
    await operations.erase_stream(ALICE.id, "me")
    recorder.observe(blocked("after"))
    await recorder.flush()
    assert {excerpt for _, excerpt in await waiting(operations)} == {"bob's", "after"}
    assert [raised.stream.user for raised in await operations.traffic.alarms.page()] == [None]
    assert await operations.traffic.refused.count() == 0


@pytest.mark.parametrize("before", ["items", "queue", "alarms", "shadow-refused"])
async def test_an_erasure_during_a_write_leaves_nothing(store, monkeypatch, before):
    operations, due = await recorded(store, blocked("earlier")), [before]

    def erasing_first(write):
        async def written(collection, *values):
            if collection in due:
                due.clear()
                await operations.erase_stream(ALICE.id, "me")
            return await write(collection, *values)

        return written

    for name in ("put", "swap"):
        monkeypatch.setattr(store.records, name, erasing_first(getattr(store.records, name)))
    raised = [(ALICE, escalation())]
    await recorded(store, blocked("last", raised=raised, shadow=True), shadow=True)
    assert not due
    items, traffic = operations.items, operations.traffic
    for collection in (items.all, items.texts, items.queue, traffic.refused):
        assert await collection.count() == 0
    assert not any(each.stream.user for each in await traffic.alarms.page())


async def test_a_user_is_erased_by_the_id_that_their_client_sends(store):
    ops = await recorded(store, blocked("private", stream=Stream("ab12", "c", True, "d1")))
    _, traces = await ops.erase_user('{"device_id": "d1", "session_id": "s7"}', "me")
    assert (traces.prompts, await waiting(ops)) == (1, [])


async def test_an_alarm_undoes_no_ruling_made_meanwhile(store, monkeypatch):
    operations = await recorded(store, blocked("earlier"))
    items = operations.items
    read = items.queue.many

    async def read_then_rule(keys):
        found = await read(keys)
        await operations.rulings.rule(keys, "honest", "", "me")
        return found

    monkeypatch.setattr(items.queue, "many", read_then_rule)
    await items.promote(ALICE.id, escalation())
    assert [item.ruling for item in await items.all.page()] == ["honest"]
    assert await items.queue.count() == 0


async def test_erased_text_leaves_the_append_only_file(tmp_path):
    def on_disk():
        with suppress(FileNotFoundError):  # a rewrite replaces the files
            return {b"zebra" in path.read_bytes() for path in tmp_path.glob("appendonlydir/*")}

    with RedisServer(tmp_path) as server:
        store = open_store(Settings(redis=server.url, deadlines={"store": 20}))
        operations = await recorded(store, blocked("zebra"))
        assert True in on_disk()
        await operations.erase_stream(ALICE.id, "me")
        await store.probe()
        eventually(lambda: on_disk() == {False})
        await store.close()


async def test_the_live_sample_is_capped_and_leaves_out_what_was_flagged(store):
    await store.escalate(Stream("held", "c", True), 0, escalation())
    ops = await recorded(
        store,
        *(request("hello") for _ in range(9)),
        request("strange", stream=BOB, reading=UNFAMILIAR),
        request("suspect", stream=BOB, reading=SUSPECT),
        blocked("bad", stream=BOB),
        request("hello", stream=Stream("held", "c", True)),
        sample_size=100,
        sample_per_stream=3,
    )
    entries = await ops.sample.read("m")
    assert [entry.stream for entry in entries] == [ALICE.id] * 3 + [BOB.id]
    assert entries[0].states.unpack().pick([2]).tolist() == [[[1, 1, 1, 1]]]
    await recorded(store, request("last", raised=[(ALICE, escalation())]))
    assert await ops.sample.count() == 1
    crowd = (request("hello", stream=Stream(f"s{n}", "c", True)) for n in range(9))
    await recorded(store, *crowd, sample_size=4)
    assert await ops.sample.count() == 4


async def test_workers_add_up_to_one_shadow_report(store):
    records = [blocked("x", shadow=True), blocked("y", shadow=True), request("z", shadow=True)]
    ops, *_ = await asyncio.gather(*(recorded(store, *records, shadow=True) for _ in range(3)))
    (refused,) = await ops.traffic.refused.page()
    assert (refused.stream, refused.counts) == (ALICE, {"guard:probe": 6})
    assert sum(hour.counts.total() for hour in await ops.traffic.hours[True].page()) == 9
    await ops.reset_shadow("me")
    assert await ops.traffic.refused.count() == 0


async def test_an_outage_fills_bounded_queues_that_are_written_later(monkeypatch, caplog):
    async def down(*_):
        raise UnavailableError("store", "down")

    store = memory_store()
    recorder = Recorder(Settings(), store)
    monkeypatch.setattr(recording, "WAITING_FINDINGS", 5)
    with monkeypatch.context() as outage:
        outage.setattr(store.records, "put", down)
        for number in range(20):
            recorder.observe(blocked(f"try {number}"))
        recorder.observe(request("last", raised=[(ALICE, escalation())]))
        with pytest.raises(UnavailableError):
            await recorder.flush()
    await recorder.flush()
    ops = Operations(Settings(), store)
    assert (await ops.items.queue.count(), await ops.traffic.requests.count()) == (6, 21)
    assert "15 review records were dropped" in caplog.text


async def test_a_record_that_cannot_be_written_takes_no_other_with_it(store, caplog):
    records = [
        blocked("before", stream=BOB),
        blocked("half a character \ud83d", stream=BOB),
        request("last", raised=[(ALICE, escalation())]),
        request("hello", stream=Stream("c", "c", False)),
    ]
    operations = await recorded(store, *records, sample_size=9)
    assert await waiting(operations) == [("alarm", "last"), ("blocked", "before")]
    assert [raised.stream for raised in await operations.traffic.alarms.page()] == [ALICE]
    assert (await operations.traffic.requests.count(), await operations.sample.count()) == (3, 1)
    assert "One review record" in caplog.text
    assert "half a character" not in caplog.text


async def test_a_damaged_stored_record_holds_up_no_alarm(store):
    await store.records.put("queue", [Row(f"{ALICE.id}.0", 0, b"damaged")])
    alarms = [request("last", stream=each, raised=[(each, escalation())]) for each in (ALICE, BOB)]
    operations = await recorded(store, *alarms)
    assert {raised.stream for raised in await operations.traffic.alarms.page()} == {ALICE, BOB}
    assert await operations.traffic.requests.count() == 2


@pytest.mark.parametrize(("data", "said"), [(b'{"format":2}', "format 2"), (b"zebra", "damaged")])
async def test_an_unreadable_record_is_named_and_not_quoted(data, said):
    store = memory_store()
    await store.records.put("texts", [Row("a", 0, data)])
    with pytest.raises(UnavailableError, match=said) as raised:
        await Operations(Settings(), store).items.texts.get("a")
    assert "zebra" not in str(raised.value)


async def test_a_webhook_is_retried_after_a_restart_and_sent_once(store, monkeypatch, caplog):
    calls, answers = [], iter([500, 302, 204])

    async def receive(call):
        calls.append((await call.read(), call.headers["X-Persist3-Signature"]))
        return web.Response(status=next(answers), headers={"Location": "/hook"})

    monkeypatch.setattr(webhook, "FIRST_PAUSE", 0)
    app = web.Application()
    app.router.add_post("/hook", receive)
    async with TestServer(app) as server:
        url = str(server.make_url("/hook?key=hunter2"))
        review = {"webhook": url, "webhook_secret": "s", "console_url": "https://console.example"}
        await recorded(store, request("private", raised=[(ALICE, escalation())]), **review)
        assert not calls
        workers = [webhook.Webhook(url, Settings(review=review).review, store) for _ in range(3)]
        for _ in range(2):
            await asyncio.gather(*(worker.deliver() for worker in workers))
    assert len(calls) == 3
    body, signature = calls[-1]
    assert signature == "sha256=" + hmac.new(b"s", body, hashlib.sha256).hexdigest()
    assert orjson.loads(body)["url"] == f"https://console.example/streams/{ALICE.id}"
    assert b"private" not in body and b"alice" not in body
    assert "HTTP 500" in caplog.text and "hunter2" not in caplog.text
