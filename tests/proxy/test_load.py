"""Many requests at once, and requests at and past each stated limit."""

import asyncio
import resource
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from io import BytesIO

import httpx
import orjson
import pytest

from service.dialects.json_body import MAX_VALUES
from service.settings import Limits
from tests.support.invented import MODEL
from tests.support.programs import eventually
from tests.support.proxy import Proxy, chat_body
from tests.support.upstream import Script, Upstream

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LIMITS = Limits()
# Over the idle proxy's memory: the bound of docs/configuration.md for 100 requests. This cap also
# counts what the JSON parser reserves and never touches, which is ten more bodies' worth.
HEADROOM = LIMITS.buffered_bytes + 25 * LIMITS.body_bytes + 100 * 2**19
STREAMS = 1000
# The scripted upstream is slow to accept so many connections, and that is not the subject here.
SLOW_UPSTREAM = "[deadlines]\nconnect = 60\n"


async def test_a_thousand_slow_streams_leave_nothing_behind(tmp_path, invented_bundle, redis_url):
    async def begin(session, stack, number):
        body = chat_body("Hello", f"user-{number}", stream=True)
        post = session.post(f"{proxy.url}/v1/chat/completions", json=body)
        return await stack.enter_async_context(post)

    async def crowd(finishing):
        server.seen = []
        async with proxy.session() as session, AsyncExitStack() as stack:
            opened = await asyncio.gather(*(begin(session, stack, n) for n in range(STREAMS)))
            assert Counter(response.status for response in opened) == {200: STREAMS}
            extra = await begin(session, stack, STREAMS)
            assert (extra.status, extra.headers["retry-after"]) == (429, "1")
            assert proxy.http.get("/healthz").is_success
            if finishing:
                server.release()
                bodies = await asyncio.gather(*(response.read() for response in opened))
                assert all(body.endswith(b"[DONE]\n\n") for body in bodies)
        if not finishing:
            eventually(lambda: all(seen.left.is_set() for seen in server.seen))

    options = {
        "config": f"{SLOW_UPSTREAM}[limits]\nrequests = {STREAMS}",
        "flags": ["--redis", redis_url],
    }
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))  # as a usual shell has it
    with Upstream() as server, Proxy(tmp_path, invented_bundle, server, **options) as proxy:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        server.script.hang_at = "end"
        memories = []
        # The limit is met exactly, so one task left over from a round would fail the next.
        for number, finishing in enumerate((False, False, True), 1):
            await crowd(finishing)
            ended = number * (STREAMS + 1)
            eventually(lambda ended=ended: proxy.metric("persist3_requests_total") == ended)
            eventually(lambda: proxy.sockets() < 60)  # Redis's pool stays
            memories.append(proxy.memory())
        print("Resident MiB after each round:", [memory >> 20 for memory in memories])
        assert memories[2] - memories[1] < 20 * 2**20


@pytest.fixture(scope="module")
def _capped(tmp_path_factory, invented_bundle):
    folder = tmp_path_factory.mktemp("capped")
    config = f"{SLOW_UPSTREAM}[streams]\nmax_per_credential = 20"
    with Upstream() as server, Proxy(folder, invented_bundle, server, config=config) as proxy:
        cap = proxy.memory("VmData") + HEADROOM
        resource.prlimit(proxy.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield proxy, server


@pytest.fixture
def capped(_capped):
    """A proxy with the default limits, whose memory the kernel caps."""
    _capped[1].reset()
    yield _capped
    assert "Unexpected error" not in _capped[0].log.read_text()


def with_field(value):
    return orjson.dumps(chat_body("Hello"))[:-1] + b',"more":%s}' % value


def of_bytes(size):
    return orjson.dumps(chat_body("x" * (size - len(orjson.dumps(chat_body(""))))))


def of_values(count):
    return with_field(b"[%s0]" % (b"0," * (count - 9)))


SIZED = {
    "body_bytes": (of_bytes, LIMITS.body_bytes, 413),
    "values": (of_values, MAX_VALUES, 413),
    "nesting": (lambda n: with_field(b"[" * (n - 1) + b"]" * (n - 1)), LIMITS.nesting, 400),
    "messages": (
        lambda n: orjson.dumps(chat_body([{"role": "user", "content": "Hi"}] * n)),
        LIMITS.messages,
        400,
    ),
    "prompts": (
        lambda n: orjson.dumps({"model": MODEL, "prompt": ["Hi"] * n}),
        LIMITS.prompts,
        400,
    ),
    "id_length": (lambda n: orjson.dumps(chat_body("Hello", "u" * n)), LIMITS.id_length, 400),
}


@pytest.mark.parametrize("name", SIZED)
def test_a_request_is_served_at_each_limit_and_refused_past_it(capped, name):
    proxy, server = capped
    build, limit, status = SIZED[name]
    path = "/v1/completions" if name == "prompts" else "/v1/chat/completions"
    past = proxy.http.post(path, content=build(limit + 10 * (name == "values") + 1))
    assert (past.status_code, str(limit) in past.text) == (status, True), past.text
    if name != "body_bytes":
        assert proxy.http.post(path, content=build(limit * 15)).status_code in (400, 413)
    assert not server.seen
    assert proxy.http.post(path, content=build(limit)).status_code == 200


@pytest.mark.parametrize("filler", [b"[", b'{"a":', b"[],", b'"",', b"\\"])
def test_the_worst_bodies_that_fit_are_refused_within_the_cap(capped, filler):
    body = b"[" + filler * ((LIMITS.body_bytes - 1) // len(filler))
    assert capped[0].http.post("/v1/chat/completions", content=body).status_code in (400, 413)


async def test_small_bodies_that_swell_when_parsed_count_at_their_parsed_size(capped):
    async def send(session):
        async with session.post(f"{proxy.url}/v1/chat/completions", data=body) as response:
            return response.status

    proxy, server = capped
    body = with_field(b"[%s{}]" % (b"{}," * 240_000))  # 0.7 MB, and 17 MB once parsed
    server.script = Script(hang_at="states")
    async with proxy.session() as session:
        requests = [asyncio.create_task(send(session)) for _ in range(50)]
        async with asyncio.timeout(50):
            while sum(request.done() for request in requests) + len(server.seen) < 50:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        server.release()
        assert set(await asyncio.gather(*requests)) == {200, 429}


@pytest.mark.parametrize("parts", [1, 2])
async def test_large_bodies_count_at_the_size_of_their_text_in_memory(capped, parts):
    async def send(session):
        async with session.post(f"{proxy.url}/v1/chat/completions", data=BytesIO(body)) as response:
            return response.status

    proxy, server = capped
    # One emoji makes Python keep a whole string at four bytes a character.
    content = [{"type": "text", "text": "x" * (15_000_000 // parts)}] * parts
    content[0] = {"type": "text", "text": "🙂" * (parts - 1) + content[0]["text"]}
    body = orjson.dumps(chat_body([{"role": "user", "content": content}]))
    server.script = Script(hang_at="states")
    async with proxy.session() as session:
        requests = [asyncio.create_task(send(session)) for _ in range(16)]
        async with asyncio.timeout(100):
            while sum(request.done() for request in requests) + len(server.seen) < 16:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        server.script = Script()
        assert not await asyncio.to_thread(proxy.refuses, "Hello")
        server.release()
        statuses = await asyncio.gather(*requests)
        assert 429 in statuses and set(statuses) <= {200, 429}
        assert await send(session) == 200


def test_slow_readers_of_large_replies_hold_little_and_get_every_byte(capped):
    proxy, server = capped
    server.script = Script([b"x" * 2**20] * 20)
    with ExitStack() as stack:
        before, path = proxy.memory(), "/v1/chat/completions"
        replies = [
            stack.enter_context(proxy.http.stream("POST", path, json=chat_body("Hello")))
            for _ in range(50)
        ]
        time.sleep(0.5)
        assert proxy.memory() - before < 50 * 2**19
        assert len(replies[0].read()) == 20 * 2**20


def test_a_large_reply_that_is_cut_short_does_not_pass_for_a_whole_one(capped):
    proxy, server = capped
    server.script = Script([b"x" * 2**20], cut_at="end")
    with pytest.raises(httpx.TransportError):
        proxy.chat("Hello")
    assert "without completing" not in proxy.log.read_text()


def test_a_flood_of_ids_pushes_out_no_escalation_and_shuts_out_nobody(capped):
    proxy, _ = capped
    stream = proxy.block("attacker", key="flooded")
    before = proxy.admin.get("/admin/streams").json()["data"]
    assert not any(proxy.refuses("Hello", f"id-{n}", key="flooded") for n in range(150))
    after = proxy.admin.get("/admin/streams").json()["data"]
    assert len(after) - len(before) == 20  # 19 more users, and the key's own stream
    assert proxy.refuses("Hello", "attacker", key="flooded")
    assert stream in [each["id"] for each in proxy.escalated()]
    # Those past the cap are still watched, together.
    assert proxy.escalate("late", key="flooded") != stream
    assert not proxy.refuses("Hello", "later", key="flooded")
