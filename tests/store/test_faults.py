"""A store that fails does so within its deadline, and recovers by itself."""

import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from persist3.launch import free_port
from service.errors import SetupError, UnavailableError
from service.settings import Settings
from service.store import FILE_NAME, open_store, redis_scripts
from service.store.base import Stream
from service.store.redis_link import RedisLink
from tests.support.programs import eventually, need
from tests.support.redis import Forwarder, RedisServer, cluster, sentinel_group
from tests.support.stores import ALICE, BOB, entry, escalation, numbers

CROWD = [Stream(f"s{number}", "c0de", True) for number in range(12)]  # some on every node


@pytest.fixture
async def opened(tmp_path):
    stores = []

    def one(deadline=1, **place):
        stores.append(
            open_store(Settings(data_dir=tmp_path, deadlines={"store": deadline}, **place))
        )
        return stores[-1]

    yield one
    for store in stores:
        await store.close()


async def fails_in_time(call, match=None):
    with pytest.raises(UnavailableError, match=match):
        await asyncio.wait_for(call, 10)


async def recovered(call):
    async with asyncio.timeout(40):
        while True:
            try:
                return await call()
            except UnavailableError:
                await asyncio.sleep(0.1)


async def test_redis_frozen_killed_and_restarted(opened, tmp_path):
    with RedisServer(tmp_path) as server:
        store = opened(redis=server.url)
        await store.escalate(ALICE, 0, escalation())
        with server.frozen():
            await asyncio.gather(*(fails_in_time(store.standing(BOB)) for _ in range(100)))
        # A late answer to an earlier call must not be taken for this one's.
        assert (await store.standing(ALICE))[1].escalation
        server.kill()
        await fails_in_time(store.append(BOB, 0, "w", entry(1), 3))
        server.start()
        assert (await store.standing(ALICE))[1].escalation
        server.kill()
        server.start()
        assert (await store.append(BOB, 0, "w", entry(1), 3)).added


@pytest.mark.parametrize("engine", ["sqlite", "redis"])
async def test_our_own_busy_loop_is_not_taken_for_a_silent_store(opened, request, engine):
    place = {"redis": request.getfixturevalue("redis_url")} if engine == "redis" else {}
    raising = asyncio.create_task(opened(**place).escalate(ALICE, 0, escalation()))
    await asyncio.sleep(0)
    time.sleep(1.1)  # noqa: ASYNC251
    assert await raising


async def test_a_full_redis_refuses_requests_and_quotes_none(opened, tmp_path):
    with RedisServer(tmp_path, password="hunter2") as server:
        store = opened(redis=server.url)
        server.client.config_set("maxmemory", 1)
        await fails_in_time(store.probe(), "^Redis: command not allowed.* Redis is full")
        await fails_in_time(store.append(ALICE, 0, "w", entry(1), 3), "maxmemory")
        assert await store.escalate(ALICE, 0, escalation())
        server.client.config_set("maxmemory", 0)
        await store.probe()
        await fails_in_time(opened(redis=server.url.replace("hunter", "x")).secret(), "password")


async def test_one_full_shard_fails_the_probe(opened, tmp_path):
    with cluster(tmp_path) as (url, masters, _):
        store = opened(5, redis=url)
        for master in masters:
            await store.probe()
            master.client.config_set("maxmemory", 1)
            await fails_in_time(store.probe(), "Redis is full")
            assert (await store.room()).free == 0
            master.client.config_set("maxmemory", 0)


@pytest.mark.parametrize("old_primary", ["demoted", "frozen"])
async def test_a_failover_behind_one_address_needs_no_restart(opened, tmp_path, old_primary):
    with (
        RedisServer(tmp_path / "old") as old,
        RedisServer(tmp_path / "new", f"replicaof 127.0.0.1 {old.port}") as new,
        ExitStack() as stack,
    ):
        eventually(old.feeds_a_replica)
        async with Forwarder(old.port) as address:
            store = opened(redis=address.url)
            await store.escalate(ALICE, 0, escalation())
            await asyncio.gather(*(store.standing(BOB) for _ in range(20)))  # opens many sockets
            eventually(lambda: new.client.keys(f"*stream:{ALICE.id}"))
            new.client.replicaof("no", "one")
            address.target = new.port
            if old_primary == "demoted":
                old.client.replicaof("127.0.0.1", new.port)
            else:
                stack.enter_context(old.frozen())
                await fails_in_time(store.standing(BOB))
            appends = (store.append(ALICE, 0, "w", entry(n), 30) for n in range(20))
            windows = await asyncio.gather(*appends)
            assert sorted(window.total for window in windows) == list(range(1, 21))
            assert windows[0].standing.escalation


async def test_tls_checks_the_certificate_and_an_acl_user_needs_only_our_keys(opened, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    files = f"tls-key-file {key}", f"tls-cert-file {certificate}", "tls-auth-clients no"
    user = "user guard on >p@ss ~persist3:* +@all -@dangerous"
    with RedisServer(tmp_path, f"tls-port {port}", *files, user):
        url = f"rediss://guard:p%40ss@127.0.0.1:{port}/1"
        await fails_in_time(opened(5, redis=url).secret(), "certificate")
        store = opened(5, redis=f"{url}?ssl_ca_certs={certificate}")
        assert await store.secret()
        assert await store.escalate(ALICE, 0, escalation())
        assert await store.release(ALICE.id)
        await store.probe()
        assert await store.room() is None
        assert "+info" in (await store.risks())[0]


@pytest.mark.parametrize("last", ["ESCALATE", "INDEX"])
async def test_a_crash_between_two_writes_hides_no_escalation(opened, redis_url, monkeypatch, last):
    run = RedisLink.run

    async def crashing(link, script, *rest):
        if script is getattr(redis_scripts, last):
            raise SystemError
        return await run(link, script, *rest)

    store = opened(redis=redis_url)
    await store.escalate(BOB, 0, escalation())
    monkeypatch.setattr(RedisLink, "run", crashing)
    with pytest.raises(SystemError):
        await store.escalate(ALICE, 0, escalation())
    stands = (await store.standing(ALICE))[1].escalation is not None
    assert stands == (last == "INDEX")
    assert [info.stream for info in await store.streams(True, limit=1)] == [
        ALICE if stands else BOB
    ]


async def test_sentinel_fails_over_from_a_frozen_master(opened, tmp_path):
    with sentinel_group(tmp_path) as (url, master, replica):
        store = opened(redis=url)
        await store.escalate(ALICE, 0, escalation())
        with master.frozen():
            window = await recovered(lambda: store.append(ALICE, 0, "w", entry(1), 3))
            assert window.standing.escalation
            assert replica.client.info("replication")["role"] == "master"


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_a_cluster_fails_over(opened, tmp_path, fault):
    with cluster(tmp_path, replicas=1) as (url, masters, (follower,)), ExitStack() as stack:
        store = opened(redis=url)
        for stream in CROWD:
            await recovered(partial(store.escalate, stream, 0, escalation()))
        assert "cmdstat_wait" in masters[0].client.info("commandstats")
        eventually(lambda: follower.client.dbsize() == masters[0].client.dbsize() > 0)
        masters[0].kill() if fault == "killed" else stack.enter_context(masters[0].frozen())
        for stream in CROWD:
            window = await recovered(partial(store.append, stream, 0, "w", entry(1), 3))
            assert window.standing.escalation
        assert len(await recovered(lambda: store.streams(True))) == len(CROWD)


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1:1",
        "redis://:hunter2@127.0.0.1:port",
        "redis://:hunter2@127.0.0.1:1?colour=red",
        "redis+sentinel://:hunter2@127.0.0.1:1",
        "redis+cluster://:hunter2@127.0.0.1",
        "redis+ring://:hunter2@127.0.0.1:1/x",
    ],
)
def test_a_bad_address_is_explained_without_its_password(url):
    with pytest.raises(SetupError, match="Expected redis://") as raised:
        open_store(Settings(redis=url))
    assert "hunter2" not in str(raised.value)


async def test_a_locked_file_leaves_the_event_loop_free(opened, tmp_path):
    store = opened()
    await store.append(ALICE, 0, "w", entry(1), 3)
    with closing(sqlite3.connect(tmp_path / FILE_NAME, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.gather(
            *(fails_in_time(store.append(BOB, 0, "w", entry(n), 3), "locked") for n in range(50))
        )
        await asyncio.sleep(0)
        assert (await store.standing(ALICE))[0] == ALICE
        assert not waiting.done()
        await waiting
    assert numbers(await store.append(ALICE, 0, "w", entry(2), 3)) == [1, 2]


FILLS_THE_DISK = """
import asyncio, resource, sys
from service.errors import UnavailableError
from service.settings import Settings
from service.store import open_store
from tests.support.stores import *

async def main():
    store = open_store(Settings(data_dir=sys.argv[1]))
    await store.escalate(ALICE, 0, escalation())
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
    try:
        for number in range(1000):
            await store.append(BOB, 0, f"window {number:>300}", entry(number), 3)
    except UnavailableError:
        print("refused", bool((await store.standing(ALICE))[1].escalation))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    print((await store.stream(BOB.id)).prompts == number)

asyncio.run(main())
"""

APPENDS = """
import asyncio, sys
from service.settings import Settings
from service.store import open_store
from tests.support.stores import *

async def main(start):
    store = open_store(Settings(data_dir=sys.argv[1], deadlines={"store": 30}))
    numbers = range(start, start + 300)
    await asyncio.gather(*(store.append(ALICE, 0, "w", entry(n), 1000) for n in numbers))

asyncio.run(main(int(sys.argv[2])))
"""


def child(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE)


def test_a_full_disk_refuses_writes_and_loses_nothing(tmp_path):
    assert child(FILLS_THE_DISK, tmp_path).communicate()[0].split() == [
        b"refused",
        b"True",
        b"True",
    ]


async def test_processes_that_start_together_share_one_file(opened, tmp_path):
    for worker in [child(APPENDS, tmp_path, start) for start in (0, 300, 600)]:
        worker.communicate()
        assert worker.returncode == 0
    assert sorted(numbers(await opened().append(ALICE, 0, "w", entry(0), 1000))) == list(range(900))
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0


async def test_a_damaged_file_is_named_and_left_alone(opened, tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)
    await fails_in_time(opened().secret(), f"{FILE_NAME}: file is not a database")
    assert (tmp_path / FILE_NAME).read_bytes() == b"not a database" * 100
