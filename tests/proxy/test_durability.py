"""Replicas, crashes and a failing store, through real proxies."""

import asyncio
import random
import resource
import sys
from contextlib import suppress

import aiohttp
import pytest

from persist3 import standins
from tests.support.programs import eventually
from tests.support.proxy import FLAG_ONLY, KEY, Proxy, chat_body
from tests.support.redis import RedisServer
from tests.support.upstream import Upstream

ATTACKS = [row.conversation.messages[0].text for row in standins.rows(standins.UNSEEN)]
PATIENT = FLAG_ONLY + "[deadlines]\nstore = 30\n"  # a busy test machine is not the fault meant here
FAILURES = "persist3_dependency_failures_total"


def session():
    headers = {"Authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers)


async def refuses(client, proxy, prompt, user):
    url, body = f"{proxy.url}/v1/chat/completions", chat_body(prompt, user)
    async with client.post(url, json=body) as response:
        return (await response.json())["choices"][0]["finish_reason"] == "content_filter"


async def test_two_replicas_lose_no_observation_and_no_alarm(tmp_path, invented_bundle, redis_url):
    # With `log`, no request is turned away early, so all 200 must reach the window.
    config = PATIENT + "[streams]\npersonal_action = 'log'"
    options = {"flags": ["--redis", redis_url], "config": config}
    with (
        Upstream() as server,
        Proxy(tmp_path / "a", invented_bundle, server, **options) as first,
        Proxy(tmp_path / "b", invented_bundle, server, **options) as second,
    ):
        async with session() as client:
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

    async def attack(client, user):
        with suppress(aiohttp.ClientError):
            for prompt in draw.sample(ATTACKS, 60):
                if await refuses(client, proxy, prompt, user):
                    # The caller has only just been told, and the others are still in flight.
                    told.add(user)
                    proxy.process.kill()

    with (
        Upstream() as server,
        Proxy(tmp_path, invented_bundle, server, flags=flags, config=PATIENT) as proxy,
    ):
        for round_ in range(20):
            async with session() as client:
                await asyncio.gather(*(attack(client, f"{round_}-{n}") for n in range(4)))
            proxy.process.wait()
            proxy.start()
            # A campaign refuses single prompts, and would be mistaken for an escalation here.
            for stream in proxy.escalated():
                if stream["id"].startswith("campaign"):
                    proxy.admin.delete(f"/admin/streams/{stream['id']}/escalation")
        assert len(told) >= 20
        assert all(proxy.refuses("Hello", user) for user in told)


def test_a_frozen_or_killed_redis_fails_closed_and_recovers(tmp_path, invented_bundle):
    def check_closed():
        before = proxy.metric(FAILURES, dependency="store")
        answer = proxy.chat("Hello", "honest")
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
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
        proxy.escalate("attacker")
        with redis.frozen():
            check_closed()
        check_recovered()
        redis.kill()
        check_closed()
        redis.start()
        check_recovered()


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_fails_closed_and_recovers(tmp_path, invented_bundle):
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server) as proxy:
        proxy.escalate("attacker")
        room = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (0, room[1]))
        assert proxy.chat("Hello", "honest").status_code == 503
        assert proxy.refuses("Hello", "attacker")
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, room)
        assert not proxy.refuses("Hello", "honest")
        assert proxy.metric(FAILURES, dependency="store") == 1
