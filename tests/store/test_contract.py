"""What every store promises."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from service.errors import UnavailableError
from service.settings import Settings
from service.store import memory_store, open_store
from service.store.base import Stream, StreamState, window_name
from service.store.engine import DAY, MOST_CLOSED, Row
from tests.support.redis import cluster, sentinel_group
from tests.support.stores import ALICE, BOB, entry, escalation, mark, numbers


@pytest.fixture(scope="module")
def sentinel_servers(tmp_path_factory):
    with sentinel_group(tmp_path_factory.mktemp("sentinel")) as (url, master, _):
        yield url, [master]


@pytest.fixture(scope="module")
def cluster_servers(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as (url, masters, _):
        yield url, masters


@pytest.fixture(params=["sqlite", "redis", "sentinel", "cluster"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return {"data_dir": tmp_path}
    if request.param == "redis":
        return {"redis": request.getfixturevalue("redis_url")}
    url, masters = request.getfixturevalue(f"{request.param}_servers")
    for master in masters:
        master.client.flushall()
    return {"redis": url}


@pytest.fixture
async def replica(place):
    """Opens the same store again, as another replica would."""
    opened = []

    def another(shadow=False, **streams):
        options = {"shadow": shadow, "streams": streams, "deadlines": {"store": 20}}
        opened.append(open_store(Settings(**place, **options)))
        return opened[-1]

    yield another
    for each in opened:
        await each.close()


@pytest.fixture
def store(replica):
    return replica()


async def ids(store, escalated):
    return [info.stream.id for info in await store.streams(escalated)]


async def test_replicas_that_start_together_agree_on_the_secret(replica):
    secrets = await asyncio.gather(*(replica().secret() for _ in range(4)))
    assert len(set(secrets)) == 1
    assert len(secrets[0]) == 32


async def test_reading_a_standing_stores_nothing(store):
    assert await store.standing(ALICE) == (ALICE, StreamState())
    assert await store.counts() == (0, 0)
    assert await store.stream(ALICE.id) is None


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 8), st.none() | st.integers(0, 8)), max_size=20))
async def test_a_window_behaves_as_a_plain_list_would(steps):
    await check_window(memory_store(), steps)


async def test_a_window_drops_retries_and_hands_on_continuations(store):
    steps = [(1, None), (1, None), (2, 1), (3, 2), (1, None), (4, 9), (5, None), (3, None), (6, 4)]
    await check_window(store, steps)


async def check_window(store, steps):
    marks, data, total = [], [], 0
    for number, follows in steps:
        added = number not in marks and follows not in marks
        if added:
            marks, data, total = [*marks, number][-3:], [*data, number][-3:], total + 1
        elif number not in marks:
            marks[marks.index(follows)] = number
        window = await store.append(ALICE, 0, "w", entry(number, follows), 3)
        assert (numbers(window), window.added, window.total) == (data, added, total)


async def test_an_entry_can_replace_the_one_with_its_mark(store):
    for number in (1, 2, 3):
        await store.append(ALICE, 0, "w", entry(number), 3)
    newer = replace(entry(9), mark=mark(2), replaces=True)
    assert numbers(await store.append(ALICE, 1, "w", newer, 3)) == [1, 2, 3]  # another epoch
    window = await store.append(ALICE, 0, "w", newer, 3)
    assert (numbers(window), window.added) == ([1, 3, 9], True)
    assert numbers(await store.append(ALICE, 0, "w", replace(newer, mark=mark(4)), 3)) == [3, 9, 9]
    assert not (await store.append(ALICE, 0, "w", entry(2), 3)).added


async def test_block_replaces_strict_once_and_nothing_else_replaces_anything(replica):
    stores = replica(), replica()
    await stores[0].append(ALICE, 0, "w", entry(1), 3)
    await stores[0].release(ALICE.id)
    strict = replace(escalation("first", expires=time.time() + 60), action="strict")
    await stores[0].escalate(ALICE, 1, strict)
    for action in ("strict", "log", "route"):
        assert await stores[1].escalate(ALICE, 1, replace(escalation(), action=action)) == strict
    assert await stores[1].escalate(ALICE, 0, escalation()) == strict  # a stale epoch

    blocks = (stores[n % 2].escalate(ALICE, 1, escalation(f"req_{n}")) for n in range(10))
    first, *others = await asyncio.gather(*blocks)
    assert (first.action, first.expires, others) == ("block", None, [first] * 9)
    assert await stores[0].escalate(ALICE, 1, strict) == first
    assert [info.standing.escalation for info in await stores[1].streams(True)] == [first]
    assert await stores[0].counts() == (1, 1)

    logged = await stores[0].escalate(BOB, 0, replace(escalation(), action="log"))
    assert await stores[0].escalate(BOB, 0, escalation()) == logged


async def test_a_new_version_of_a_window_drops_the_old_one_and_no_other(store):
    old, new, other = window_name("m", "1"), window_name("m", "2"), window_name("n", "1")
    for name in (old, f"{old}-refusals", other, "plain", new, f"{new}-refusals"):
        await store.append(ALICE, 0, name, entry(1), 3)
    for name in (other, "plain", new, f"{new}-refusals"):
        assert numbers(await store.append(ALICE, 0, name, entry(2), 3)) == [1, 2]
    for name in (old, f"{old}-refusals"):
        assert numbers(await store.append(ALICE, 0, name, entry(2), 3)) == [2]


async def test_a_mark_that_straddles_two_others_is_no_retry(store):
    await store.append(ALICE, 0, "w", entry(1), 5)
    await store.append(ALICE, 0, "w", entry(2), 5)
    assert (await store.append(ALICE, 0, "w", entry(256), 5)).added


async def test_two_replicas_lose_nothing_of_200_concurrent_requests(replica):
    stores = replica(), replica()
    appends = (stores[n % 2].append(ALICE, 0, "w", entry(n), 300) for n in range(200))
    windows = await asyncio.gather(*appends)
    assert sorted(window.total for window in windows) == list(range(1, 201))
    assert sorted(numbers(max(windows, key=lambda window: window.total))) == list(range(200))

    alarms = (stores[n % 2].escalate(ALICE, 0, escalation(f"req_{n}")) for n in range(20))
    assert len({standing.request_id for standing in await asyncio.gather(*alarms)}) == 1
    assert await stores[0].counts() == (1, 1)


async def test_a_release_clears_everything_and_a_request_in_flight_cannot_undo_it(replica):
    store, raised = replica(), escalation()
    for window in "vw":
        await store.append(ALICE, 0, window, entry(1), 3)
    await store.close_conversation(ALICE, 0, mark(7))
    assert await store.escalate(ALICE, 0, raised) == raised
    held = StreamState(0, raised, frozenset([mark(7)]))
    assert (await replica().standing(ALICE))[1] == held
    assert (await store.append(ALICE, 0, "w", entry(2), 3)).standing == held

    assert (await store.release(ALICE.id)).stream == ALICE
    assert not (await store.append(ALICE, 0, "w", entry(3), 3)).added
    assert await store.escalate(ALICE, 0, escalation()) is None
    await store.close_conversation(ALICE, 0, mark(8))
    assert (await store.standing(ALICE))[1] == StreamState(1)
    for window in "vw":
        assert numbers(await store.append(ALICE, 1, window, entry(4), 3)) == [4]
    assert await store.counts() == (1, 0)
    assert await store.release("nobody") is None


async def test_only_the_newest_closed_conversations_are_kept(store):
    for number in range(MOST_CLOSED + 1):
        await store.close_conversation(ALICE, 0, mark(number))
    closed = (await store.standing(ALICE))[1].closed
    assert closed == {mark(number) for number in range(1, MOST_CLOSED + 1)}


async def test_lists_are_newest_first_and_come_in_pages(store):
    for number in range(5):
        stream = Stream(f"s{number}", "c0de", True, f"üser {number}")
        await store.append(stream, 0, "w", entry(1), 3)
        if number % 2:
            await store.escalate(stream, None, escalation())
    assert await ids(store, True) == ["s3", "s1"]
    page = await store.streams(False, offset=1, limit=2)
    assert [(each.stream.user, each.prompts) for each in page] == [("üser 3", 1), ("üser 2", 1)]
    assert await store.knows_credential("c0de")
    assert not await store.knows_credential("s1")


async def test_an_expiry_is_a_release(store):
    for stream in (ALICE, BOB):
        await store.append(stream, 0, "w", entry(1), 3)
        await store.escalate(stream, 0, escalation(expires=time.time() - 1))
    await store.escalate(Stream("later", "c0de", True), 0, escalation(expires=time.time() + 60))
    assert (await store.standing(ALICE))[1] == StreamState(1)
    assert await ids(store, True) == ["later"]
    assert numbers(await store.append(BOB, 1, "w", entry(2), 3)) == [2]


async def test_idle_windows_expire_but_escalations_do_not(replica):
    store = replica(idle_days=0.2 / DAY)
    for stream in (ALICE, BOB):
        await store.append(stream, 0, "w", entry(1), 3)
    await store.escalate(BOB, 0, escalation())
    await asyncio.sleep(0.3)
    await store.sweep()
    assert await store.stream(ALICE.id) is None
    assert await ids(store, True) == [BOB.id]
    assert numbers(await store.append(BOB, 0, "w", entry(2), 3)) == [2]


@pytest.mark.parametrize("cap", ["max_streams", "max_per_credential"])
async def test_a_flood_of_ids_falls_back_to_the_credential(replica, cap):
    store = replica(**{cap: 4})
    await store.escalate(ALICE, 0, escalation())
    named = []
    for number in range(10):
        stream, _ = await store.standing(Stream(f"s{number}", "c0de", True, "u"))
        assert (await store.append(stream, 0, "w", entry(number), 3)).added
        named.append(stream)
    assert [stream.id for stream in named[:3]] == ["s0", "s1", "s2"]
    assert set(named[3:]) == {Stream("c0de", "c0de", False)}
    other, _ = await store.standing(Stream("new", "0the", True, "u"))
    assert other.id == ("0the" if cap == "max_streams" else "new")
    await store.sweep()
    assert (await store.standing(ALICE))[1].escalation


async def test_a_flood_of_credentials_is_swept_down_to_the_cap(replica):
    store = replica(max_streams=3)
    await store.escalate(ALICE, 0, escalation())
    for number in range(10):
        await store.append(Stream(f"c{number}", f"c{number}", False), 0, "w", entry(1), 3)
    await store.sweep()
    assert await store.counts() == (3, 1)
    assert await store.stream("c0") is None
    assert (await store.standing(ALICE))[1].escalation


@pytest.mark.parametrize(("scope", "name"), [("everyone", "everyone"), ("c0de", "key-c0de")])
async def test_releasing_a_campaign_clears_the_window_that_raised_it(store, scope, name):
    shared, campaign = Stream(name, name, False), Stream("campaign-1", scope, False)
    await store.append(shared, 0, "w", entry(1), 3)
    assert await ids(store, False) == []
    await store.escalate(ALICE, 0, escalation())
    raised = await store.escalate(campaign, None, escalation(reason="campaign"))
    assert await store.campaigns() == [(campaign, raised)]
    await store.release(campaign.id)
    assert await store.campaigns() == []
    assert numbers(await store.append(shared, 0, "w", entry(2), 3)) == [2]


async def test_shadow_streams_stay_apart_and_records_do_not(replica):
    shadow, live = replica(shadow=True), replica()
    await shadow.escalate(ALICE, 0, escalation(reason="campaign"))
    assert (await live.standing(ALICE))[1] == StreamState()
    assert (await live.campaigns(), await live.counts()) == ([], (0, 0))
    assert await shadow.secret() == await live.secret()


async def test_an_erased_user_leaves_both_modes_and_stays_escalated(replica):
    live, shadow, raised = replica(), replica(shadow=True), escalation()
    for store in (live, shadow):
        await store.escalate(ALICE, 0, raised)
        await store.append(BOB, 0, "w", entry(1), 3)
    assert await live.erase_user(ALICE.id)
    for store in (live, shadow):
        info = await store.stream(ALICE.id)
        assert (info.stream, info.standing.escalation) == (Stream(ALICE.id, "c0de", True), raised)
        assert (await store.stream(BOB.id)).stream == BOB
    assert not await live.erase_user(ALICE.id)
    assert not await live.erase_user("nobody")
    assert await live.stream("nobody") is None


async def test_records(store):
    records = store.records
    await records.put(
        "c", [Row(key, n, key.encode()) for n, key in enumerate(["b.1", "a.é", "a.1"])]
    )
    assert await records.get("c", ["a.1", "x"]) == [b"a.1", None]
    assert await records.get("other", ["a.1"]) == [None]
    assert await records.page("c", 1, 5) == ["a.é".encode(), b"b.1"]
    assert await records.keys("c", "a.", 5) == ["a.1", "a.é"]
    assert await records.surplus("c", 1, 5) == ["b.1"]
    assert await records.surplus("c", -math.inf, 1) == ["b.1", "a.é"]
    assert not await records.swap("c", None, Row("a.1", 9, b"new"))
    assert await records.swap("c", b"a.1", Row("a.1", -1, b"new"))
    await records.delete("c", ["b.1", "x"])
    assert await records.page("c", 0, 5) == ["a.é".encode(), b"new"]
    assert await records.count("c") == 2


async def test_a_sound_store_takes_the_probe_and_knows_its_room(store):
    await store.probe()
    assert await store.risks() == []
    assert min(await store.room()) > 0
    await store.records.put("c", [Row(str(n), n, bytes(10_000)) for n in range(20)])
    assert 200_000 <= await store.records.size("c") < 300_000
    assert await store.records.size("none") == 0


async def test_a_later_format_is_refused_by_name(store):
    await store.records.put("secrets", [Row("hash key", 0, bytes([2]) + bytes(32))])
    with pytest.raises(UnavailableError, match="format 2"):
        await store.secret()


async def test_a_release_lifts_only_the_escalation_that_was_seen(replica):
    store = replica()
    await store.append(ALICE, 0, "w", entry(1), 3)
    clear = (await store.stream(ALICE.id)).standing
    await store.escalate(ALICE, 0, escalation("req_1"))
    assert await store.release(ALICE.id, clear) is None
    first = (await store.stream(ALICE.id)).standing
    assert await store.release(ALICE.id, first)
    await store.escalate(ALICE, 1, escalation("req_2"))
    assert await store.release(ALICE.id, first) is None
    assert (await store.stream(ALICE.id)).standing.escalation.request_id == "req_2"


async def test_last_seen_follows_the_callers_requests_and_not_the_operator(replica):
    store = replica()
    await store.append(ALICE, 0, "w", entry(1), 3)
    seen = (await store.stream(ALICE.id)).last_seen
    await store.escalate(ALICE, None, escalation())
    await store.release(ALICE.id)
    await store.touch({ALICE.id: seen - 5, BOB.id: seen})
    assert (await store.stream(ALICE.id)).last_seen == seen
    assert await store.stream(BOB.id) is None
    await store.touch({ALICE.id: seen + 5})
    assert (await store.stream(ALICE.id)).last_seen == seen + 5


async def test_streams_are_found_by_id_and_by_credential_in_either_mode(replica, monkeypatch):
    for engine in ("sqlite", "redis"):
        monkeypatch.setattr(f"service.store.{engine}.SCAN", 7)
    live, shadow = replica(), replica(shadow=True)
    crowd = [Stream(f"s{n}", f"key{n % 9}", True, f"user {n}") for n in range(150)]
    for stream in crowd:
        await live.append(stream, 0, "w", entry(1), 3)
    await shadow.append(ALICE, 0, "w", entry(1), 3)
    assert list(await live.many(["s7", "nobody", ALICE.id, "s3"])) == ["s7", "s3"]
    assert await live.of_credential("key1") == [each.id for each in reversed(crowd[1::9])]
    assert await live.of_credential("key*") == []
    assert await live.credentials() == Counter(each.credential for each in crowd)
    assert [await mode.of_credential(ALICE.credential) for mode in live.modes] == [[], [ALICE.id]]
