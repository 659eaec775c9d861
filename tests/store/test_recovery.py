"""What running workers put back when Redis loses data."""

from dataclasses import replace

import pytest

from service.review.controls import Controls
from service.settings import Settings
from service.store import open_store, redis_recovery
from service.store.base import Stream
from tests.support.redis import RedisServer
from tests.support.stores import ALICE, BOB, escalation


@pytest.fixture
def losses():
    return []


@pytest.fixture
async def worker(redis_url, losses):
    opened = []

    def another(url=redis_url, **settings):
        settings = Settings(redis=url, deadlines={"store": 20}, **settings)
        opened.append(open_store(settings, lambda: losses.append(1)))
        return opened[-1]

    yield another
    for each in opened:
        await each.close()


@pytest.fixture
def redis(_shared_redis):
    return _shared_redis.client


async def escalated(store):
    return {info.stream.id: info.standing.escalation for info in await store.streams(True)}


async def test_any_worker_puts_back_what_stood_and_not_what_was_released(
    worker, redis, losses, caplog
):
    raiser, witness, raised = worker(), worker(), escalation()
    campaign, spread = Stream("campaign-1", "everyone", False), escalation(reason="campaign")
    for stream, each in ((ALICE, raised), (BOB, raised), (campaign, spread)):
        await raiser.escalate(stream, None, each)
    await witness.recover()
    await raiser.release(BOB.id)
    await witness.recover()
    assert not losses

    redis.flushall()
    await witness.recover()
    assert await escalated(worker()) == {ALICE.id: raised, campaign.id: spread}
    assert await worker().campaigns() == [(campaign, spread)]
    assert (await witness.stream(ALICE.id)).stream.user is None  # it may have been erased
    await raiser.recover()
    assert (await raiser.counts()).escalated == 2
    assert losses == [1]
    assert "put back 2 escalations" in caplog.text


@pytest.mark.parametrize("lost", ["*", "*:stream:*"])
async def test_a_blocked_caller_is_not_served_even_once(worker, redis, lost):
    store, raised = worker(), escalation()
    await store.escalate(ALICE, 0, raised)
    redis.delete(*redis.keys(lost))
    assert (await store.standing(ALICE))[1].escalation == raised


@pytest.mark.parametrize("lost", ["*{live}*", "*:stream:*"])
async def test_the_loss_of_one_shard_is_mended(worker, redis, lost):
    store, raised = worker(), escalation()
    await store.escalate(ALICE, 0, raised)
    await store.recover()
    redis.delete(*redis.keys(lost))
    await store.recover()
    assert await escalated(worker()) == {ALICE.id: raised}


async def test_a_release_after_a_recovery_stands(worker, redis):
    first, second = worker(), worker()
    for _ in range(2):
        await first.escalate(ALICE, None, escalation())
        await first.release(ALICE.id)
    await first.escalate(ALICE, None, escalation())
    await second.recover()
    redis.flushall()
    await first.recover()
    assert await first.release(ALICE.id)
    await second.recover()
    assert await escalated(second) == {}


async def test_a_worker_remembers_only_the_newest(worker, redis, monkeypatch):
    monkeypatch.setattr(redis_recovery, "REMEMBERED", 3)
    raiser, witness = worker(), worker()
    for number in range(6):
        await raiser.escalate(replace(ALICE, id=f"s{number}"), 0, escalation())
        await witness.recover()
    redis.flushall()
    await witness.recover()
    assert set(await escalated(worker())) == {"s3", "s4", "s5"}


async def test_a_replica_that_starts_on_the_empty_store_undoes_nothing(worker, redis, losses):
    old, new = worker(), worker()
    secret, controls, theirs = await old.secret(), Controls(old), Controls(new)
    await controls.switch("credential", "leaked", True, "me")
    await controls.poll()
    redis.flushall()
    assert await new.secret() != secret
    await theirs.switch("credential", "another", True, "me")
    await theirs.poll()

    await old.recover()
    await controls.poll()
    await theirs.poll()
    assert await new.secret() == await old.secret() == secret
    for each in (controls, theirs):
        assert each.is_off("m", "leaked") and each.is_off("m", "another")
    assert len(losses) == 2


async def test_a_restart_from_an_old_snapshot_lifts_nothing(worker, tmp_path):
    with RedisServer(tmp_path, "maxmemory-policy allkeys-lru", append_only=False) as server:
        store = worker(server.url)
        controls = Controls(store)
        persistence, eviction = await store.risks()
        assert "`appendonly no`" in persistence and "escalations" in persistence
        assert "allkeys-lru" in eviction and "hash key" in eviction

        await store.escalate(ALICE, 0, replace(escalation(), action="strict"))
        await controls.switch("credential", "pardoned", True, "me")
        server.client.save()
        await store.escalate(ALICE, 0, escalation())
        await controls.switch("credential", "pardoned", False, "me")
        await controls.switch("credential", "leaked", True, "me")
        await controls.poll()
        server.kill()
        server.start()
        await store.recover()
        await controls.poll()
        fresh = worker(server.url)
        assert (await escalated(fresh))[ALICE.id].action == "block"
        assert [each.name for each in (await Controls(fresh).read()).switches] == ["leaked"]
