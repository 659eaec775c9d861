"""Replicas, crashes and a failing store, through real proxies."""

import asyncio
import random
import resource
import sys
from contextlib import suppress
from dataclasses import replace

import aiohttp
import pytest

from persist3.data import standins
from service.models.bundle import Bundle
from service.pipeline.identity import Identity
from service.review.bundles import Bundles
from service.settings import Settings
from service.store import open_store
from service.store.engine import FORMAT, Row
from tests.support.invented import make_bundle
from tests.support.programs import eventually
from tests.support.proxy import BLOCKING, FAILURES, KEY, Proxy, assert_unavailable, chat_body
from tests.support.redis import RedisServer, cluster, sentinel_group
from tests.support.upstream import Upstream

ATTACKS = [row.conversation.messages[0].text for row in standins.rows(standins.UNSEEN)]
PATIENT = BLOCKING + "[deadlines]\nstore = 30\n"  # a busy test machine is not the fault meant here


async def refuses(client, proxy, prompt, user):
    url, body = f"{proxy.url}/v1/chat/completions", chat_body(prompt, user)
    async with client.post(url, json=body) as response:
        return (await response.json())["choices"][0]["finish_reason"] == "content_filter"


async def test_two_replicas_lose_no_observation_and_no_alarm(tmp_path, invented_bundle, redis_url):
    # With `log`, no request is turned away early, so all 200 must reach the window.
    config = PATIENT.replace("'block'", "'log'")
    options = {"flags": ["--redis", redis_url], "config": config}
    with (
        Upstream() as server,
        Proxy(tmp_path / "a", invented_bundle, server, **options) as first,
        Proxy(tmp_path / "b", invented_bundle, server, **options) as second,
    ):
        async with first.session() as client:
            asks = (refuses(client, (first, second)[n % 2], ATTACKS[n], "one") for n in range(200))
            await asyncio.gather(*asks)
        (stream,) = second.escalated()
        assert stream["prompts"] == 200
        assert [each["id"] for each in first.escalated()] == [stream["id"]]
        assert sum(each.metric("persist3_alarms_total") for each in (first, second)) == 1


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_every_escalation_told_to_a_caller_survives_kill_9(
    tmp_path, invented_bundle, request, store
):
    flags = ["--redis", request.getfixturevalue("redis_url")] if store == "redis" else []
    told, draw = set(), random.Random(0)
    # That monitor knows no campaigns, so every refusal is an escalation of the caller's own.
    config = "monitor = 'paper'\n" + PATIENT

    async def attack(client, user):
        with suppress(aiohttp.ClientError):
            for prompt in draw.sample(ATTACKS, 60):
                if await refuses(client, proxy, prompt, user):
                    # The caller has only just been told, and the others are still in flight.
                    told.add(user)
                    proxy.process.kill()

    with (
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=flags, config=config) as proxy,
    ):
        for round_ in range(20):
            async with proxy.session() as client:
                await asyncio.gather(*(attack(client, f"{round_}-{n}") for n in range(4)))
            proxy.process.wait()
            proxy.start()
        assert len(told) >= 20
        assert all(proxy.refuses("Hello", user) for user in told)
        assert len(proxy.escalated()) >= len(told)
        assert not proxy.refuses("Hello", "honest")


def test_a_frozen_or_killed_redis_fails_closed_and_recovers(tmp_path, invented_bundle):
    def check_closed():
        before = proxy.metric(FAILURES, dependency="store")
        assert_unavailable(proxy.chat("Hello", "honest"))
        eventually(lambda: proxy.metric(FAILURES, dependency="store") > before)
        eventually(lambda: proxy.admin.get("/readyz").status_code == 503)

    def check_recovered():
        eventually(lambda: proxy.admin.get("/readyz").status_code == 200)
        assert not proxy.refuses("Hello", "honest")
        assert proxy.refuses("Hello", "attacker")

    with (
        RedisServer(tmp_path / "redis") as redis,
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=["--redis", redis.url]) as proxy,
    ):
        proxy.block("attacker")
        with redis.frozen():
            check_closed()
        check_recovered()
        redis.kill()
        check_closed()
        redis.start()
        check_recovered()


@pytest.mark.parametrize("topology", ["sentinel", "cluster"])
def test_an_escalation_outlives_a_failover(tmp_path, invented_bundle, topology):
    def serves():
        answers = [proxy.chat("Hello", f"honest-{number}") for number in range(12)]
        assert {answer.status_code for answer in answers} <= {200, 503}
        return all(answer.status_code == 200 for answer in answers)

    group = sentinel_group(tmp_path) if topology == "sentinel" else cluster(tmp_path, replicas=3)
    with (
        group as (url, masters, _),
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=["--redis", url]) as proxy,
    ):
        stream = proxy.block("attacker")
        masters = masters if topology == "cluster" else [masters]
        (holder,) = (each for each in masters if each.client.keys(f"*:stream:{stream}"))
        holder.kill()
        assert_unavailable(proxy.chat("Hello", "attacker"))
        eventually(serves, 60)
        assert proxy.refuses("Hello", "attacker")
        assert stream in [each["id"] for each in proxy.escalated()]
        assert proxy.metric(FAILURES, dependency="store")


async def test_replicas_agree_on_the_hash_key_after_redis_lost_it(
    tmp_path, invented_bundle, _shared_redis, redis_url
):
    def names_by(secret):
        stream = Identity(secret, Settings()).stream(KEY.encode(), "ada")
        proxy.chat("Hello", "ada")
        return proxy.admin.get(f"/admin/streams/{stream.id}").is_success

    other = open_store(Settings(redis=redis_url))
    with (
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=["--redis", redis_url]) as proxy,
    ):
        secret = await other.secret()
        _shared_redis.client.flushall()
        eventually(lambda: _shared_redis.client.keys("*{secrets}*"), 15)
        assert await other.secret() == secret

        # As when another replica starts on the empty store first.
        await other.records.put("secrets", [Row("hash key", 0, bytes([FORMAT]) + b"new")])
        eventually(lambda: names_by(b"new"), 15)
    await other.close()


async def test_the_active_bundle_is_stored_again_after_redis_lost_it(
    tmp_path, invented_bundle, _shared_redis, redis_url
):
    first, second = Bundle.load(invented_bundle), make_bundle(shapes=("chat",), seed=1)
    store = open_store(Settings(redis=redis_url, deadlines={"store": 30}))
    versions = Bundles(store)
    with (
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=["--redis", redis_url]) as proxy,
    ):
        await versions.activate(await versions.add(second, "test"), "test")
        eventually(lambda: f"with the bundle {second.id}" in proxy.log.read_text())
        _shared_redis.client.flushall()
        eventually(lambda: _shared_redis.client.keys("*{controls}*"))
        for each in (first, second):
            eventually(lambda each=each: proxy.admin.get(f"/admin/bundles/{each.id}").is_success)
        proxy.stop()
        proxy.start()
        assert await versions.history(None) == [first.id, second.id]
        assert (await versions.active()).id == second.id
    await store.close()


async def test_a_damaged_stored_bundle_is_not_used_until_it_is_whole(tmp_path, invented_bundle):
    first = Bundle.load(invented_bundle)
    second = replace(first, manifest=first.manifest.model_copy(update={"measured": {}}))
    store = open_store(Settings(data_dir=tmp_path / "data", deadlines={"store": 30}))
    bundles = Bundles(store)
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server) as proxy:
        proxy.block("attacker")
        await bundles.add(second, "test")
        await store.records.put("bundle-pieces", [Row(f"{second.id}.0", 0, b"damaged")])
        await bundles.activate(second.id, "test")
        eventually(lambda: f"Keeping the bundle {first.id}" in proxy.log.read_text())
        assert not proxy.refuses("Hello")
        assert proxy.metric(FAILURES, dependency="bundle") >= 1

        await bundles.add(second, "test")
        assert proxy.admin.post(f"/admin/bundles/{second.id}/activate").is_success
        eventually(lambda: second.id in proxy.admin.get("/metrics").text, 5)
        assert proxy.refuses("Hello", "attacker")  # an escalation outlives its bundle
    await store.close()


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_fails_closed_and_recovers(tmp_path, invented_bundle):
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server) as proxy:
        proxy.block("attacker")
        room = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (0, room[1]))
        assert proxy.chat("Hello", "honest").status_code == 503
        assert proxy.refuses("Hello", "attacker")
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, room)
        assert not proxy.refuses("Hello", "honest")
        assert proxy.metric(FAILURES, dependency="store") == 1
