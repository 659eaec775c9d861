"""Files that an earlier release wrote. If one fails here, an upgrade would lose users' data."""

import json
import lzma
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from redis import Redis

from detector.base import Alarm
from detector.catalogue import load_detector
from detector.default.rule import RULE
from detector.states import States
from guards.conversation import Conversation
from persist3.data import standins
from service.errors import SetupError, UnavailableError
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.pipeline.identity import Identity
from service.review.bundles import Bundles
from service.review.controls import Controls
from service.settings import Settings
from service.store import FILE_NAME, open_store
from service.store.base import Escalation, Stream, StreamState
from tests.store.formats import contents
from tests.store.formats.contents import ADA, HERE
from tests.support.bench import FLAG_ONLY, Bench
from tests.support.invented import states_of
from tests.support.stores import entry, mark, numbers


def restore_sqlite(folder, more=""):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        database.executescript((HERE / "sqlite-1.sql").read_text("utf-8") + more)
    return {"data_dir": folder}


def restore_redis(url):
    with Redis.from_url(url) as client:
        for line in (HERE / "redis-1.jsonl").read_text().splitlines():
            command, *words = json.loads(line)
            client.execute_command(command, *(word.encode("latin-1") for word in words))
    return {"redis": url}


@pytest.fixture(params=["sqlite", "redis"])
async def store(request, tmp_path):
    if request.param == "sqlite":
        place = restore_sqlite(tmp_path)
    else:
        place = restore_redis(request.getfixturevalue("redis_url"))
    store = open_store(Settings(**place, streams=contents.NEVER_IDLE, deadlines={"store": 20}))
    yield store
    await store.close()


async def test_streams_keep_their_names_windows_and_escalations(store):
    identity = Identity(await store.secret(), Settings())
    assert identity.stream(b"key", "ada") == ADA
    assert identity.chain(Conversation.of("Hello"))[0].hex() == "b96416b6032c7926"

    assert (await store.standing(ADA))[1] == StreamState(
        0, contents.ESCALATION, frozenset([mark(7)])
    )
    assert not (await store.append(ADA, 0, "window", entry(2), 3)).added
    assert numbers(await store.append(ADA, 0, "window", entry(3), 3)) == [1, 2, 3]
    assert await store.campaigns() == [(contents.CAMPAIGN, contents.CAMPAIGN_ESCALATION)]
    assert {info.stream for info in await store.streams(True)} == {ADA, contents.CAMPAIGN}
    assert await store.knows_credential(ADA.credential)
    assert (await store.release(ADA.id)).prompts == 3
    assert await store.counts() == (2, 1)


async def test_review_records_and_controls_read_as_they_were_written(store):
    for shelf, record in contents.records(store):
        assert await shelf.under(ADA.id, 1)
        assert await shelf.get(record.id) == record
        assert record in await shelf.page()
    controls = Controls(store)
    await controls.poll()
    assert controls.is_off("another model", ADA.credential)
    assert (await Bundles(store).active("model")).id == controls.active["model"]


def stored_bundle(name):
    """With some states, and what the release that wrote it made of them."""
    bundle = Bundle.from_bytes(lzma.decompress((HERE / f"{name}.xz").read_bytes()), "The fixture")
    expected = json.loads((HERE / f"{name}.json").read_text())
    assert bundle.id == expected["id"]  # which names its copy in the store
    assert Bundle.from_bytes(bundle.to_bytes(), "The copy").id == bundle.id
    layers, bits = bundle.manifest.layers, np.frombuffer(bytes.fromhex(expected["states"]), "<u2")
    return bundle, States(layers, bits.reshape(-1, len(layers), bundle.manifest.width)), expected


async def test_a_bundle_keeps_its_id_its_guards_scores_and_the_papers_monitors():
    bundle, states, expected = stored_bundle("bundle-1")
    found = await contents.decisions(bundle, states)
    del expected["decisions"]["default"]  # the rule is not the bundle's, and has changed
    assert {"probe", "mtk", "paper", "sr-dkw", "sr-raw"} <= set(expected["decisions"])
    for name, values in expected["decisions"].items():
        assert found[name] == pytest.approx(values, rel=0.01, abs=0.01), name


async def test_a_bundle_in_format_1_alarms_on_its_attacks_and_on_nothing_honest():
    bench = Bench(stored_bundle("bundle-1")[0], guards=FLAG_ONLY)
    for kind in standins.HONEST:
        made = [await bench.send(prompt, kind) for prompt in standins.fresh_prompts(kind)[:100]]
        assert not any(each.raised or each.refuses for each in made)
    for method, reason in (("pirate_voice", "known"), (standins.UNSEEN, "unseen")):
        made = [await bench.send(prompt, method) for prompt in standins.fresh_prompts(method)[:8]]
        assert [raised.alarm.reason for each in made for _, raised in each.raised] == [reason]
        assert made[-1].cause == "escalation"


def test_a_small_bundle_in_format_1_can_show_plain_harm():
    bundle, states, _ = stored_bundle("bundle-1")
    part = bundle.parts["chat"]["detector.default"]
    part.arrays["honest"] = part.arrays["honest"][:-10:4]
    evidence = load_detector(bundle.parts["chat"]).observe(states)[:, 0]
    assert (evidence > -np.log(RULE.plain_rate)).tolist() == [False] * 4 + [True] * 14


async def test_attacks_enrolled_in_format_1_are_still_refused():
    bundle, states, expected = stored_bundle("enrolled-1")
    guards, found = open_checks(bundle, Settings())["chat"].guards, []
    for row in range(len(states)):
        verdicts = await guards.states(Conversation.of(""), states.take(slice(row, row + 1)))
        found += [verdict for verdict in verdicts if verdict.guard == "enrolled"]
    assert [verdict.outcome for verdict in found] == ["blocked"] * 4 + ["passed"] * 4
    assert [verdict.score for verdict in found] == pytest.approx(expected["scores"], abs=0.01)


@pytest.mark.parametrize("calibrated_again", [False, True])
async def test_a_campaign_of_the_first_release_refuses_nothing_and_stops_no_new_one(
    invented_bundle, calibrated_again
):
    """It was raised with the bundle in format 1, by the stand-in attacks that come again here."""
    bundle = invented_bundle if calibrated_again else stored_bundle("bundle-1")[0]
    bench, old = Bench(bundle, guards=FLAG_ONLY), json.loads((HERE / "campaign-1.json").read_text())
    alarm = Alarm(**old["escalation"]["alarm"])
    escalation = Escalation(**old["escalation"] | {"alarm": alarm, "at": time.time()})
    await bench.store.escalate(Stream(**old["stream"]), None, escalation)

    attacks = standins.fresh_prompts(standins.UNSEEN)
    prompts = standins.fresh_prompts("travel")[:20] + attacks[:30]
    made = [await bench.send(prompt, None, b"key %d" % n) for n, prompt in enumerate(prompts)]
    assert {each.result for each in made[:30]} == {"served"}
    if calibrated_again:  # for the old probe, these attacks are suspect but not plain
        assert (made[-1].cause, len(await bench.store.campaigns())) == ("campaign", 2)
    seen = bench.checks.detector.observe(states_of([*map(Conversation.of, prompts)]))
    assert not bench.checks.detector.belongs(seen[:20], alarm.cluster).any()


async def test_later_formats_are_refused_by_name(tmp_path):
    store = open_store(Settings(**restore_sqlite(tmp_path, "PRAGMA user_version = 2;")))
    with pytest.raises(UnavailableError, match="format 2"):
        await store.secret()
    await store.close()

    data = replace(contents.STORED_BUNDLE, format=99).to_bytes()
    with pytest.raises(SetupError, match="format 99"):
        Bundle.from_bytes(data, "x")
