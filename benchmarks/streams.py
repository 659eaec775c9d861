"""Many streams in the store: their size, and the operator's pages over them."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import SecretStr
from redis import Redis

from benchmarks.bench import TOKEN, Bench, Proxy, redis_url
from benchmarks.load import open_session
from benchmarks.processes import Server
from benchmarks.wide import Case, Figures, timed
from detector.base import Alarm
from service.models.bundle import Bundle
from service.pipeline.identity import Identity
from service.settings import Settings
from service.store import open_store
from service.store.base import MARK_SIZE, Entry, Escalation

ESCALATED_ONE_IN = 100
PAGES = ("/admin/streams?escalated=true", "/admin/streams", "/metrics", "/", "/streams", "/review")


async def fill(bench: Bench, settings: Settings, numbers: range, prompts: int | None) -> None:
    """Give each stream this many prompts, or else a full window, through the real store."""
    bundle, checks = Bundle.load(bench.bundle), bench.checks()
    data, span = checks.detector.observe(bundle.reference)[0].tobytes(), checks.detector.span
    alarm = Alarm("unseen", "attack_0", 1.0, np.linspace(0, 3, span).tolist(), 2.0)
    escalation = Escalation(alarm, "block", 0, "req_0", checks.model, checks.bundle)
    store = open_store(settings)
    identity, left = Identity(await store.secret(), settings), iter(numbers)

    async def writer() -> None:
        for number in left:
            stream = identity.stream(b"key", f"user-{number}@example.org")
            for prompt in range(prompts or span):
                entry = Entry(prompt.to_bytes(MARK_SIZE), data)
                await store.append(stream, 0, checks.window, entry, span)
            if number % ESCALATED_ONE_IN == 0:
                await store.escalate(stream, 0, replace(escalation, at=time.time()))

    await asyncio.gather(*(writer() for _ in range(16)))
    await store.close()


async def sizes(bench: Bench, streams: int) -> dict[str, Any]:
    """Bytes for each stream, after one prompt and with a full window."""
    found: dict[str, Figures] = {"redis": {}, "sqlite": {}}
    for name, prompts in (("one_prompt", 1), ("full_window", None)):
        # The second half is counted, so that what a first use allocates is not.
        halves = range(streams), range(streams, 2 * streams)
        with bench.redis(name) as redis, Redis("127.0.0.1", redis.port) as client:
            settings, used = _on(bench, redis), []
            for half in halves:
                await fill(bench, settings, half, prompts)
                memory: Any = client.info("memory")
                used.append(memory["used_memory"] - memory["mem_aof_buffer"])
            found["redis"][name] = (used[1] - used[0]) / streams
        folder, used = bench.folder / f"{name}-sqlite", []
        for half in halves:
            await fill(
                bench, bench.settings().model_copy(update={"data_dir": folder}), half, prompts
            )
            used.append(sum(file.stat().st_size for file in folder.iterdir()))
        found["sqlite"][name] = (used[1] - used[0]) / streams
    return {"stream_bytes": found}


async def pages(bench: Bench, usual: int) -> dict[str, list[Case]]:
    cases: list[Case] = [{"case": f"`GET {page}`, streams", "size": usual} for page in PAGES]
    with bench.redis("pages") as redis, bench.proxy("pages", redis) as proxy:
        for size, numbers in (("usual", range(usual)), ("large", range(usual, 10 * usual))):
            await fill(bench, _on(bench, redis), numbers, 1)
            for page, case in zip(PAGES, cases, strict=True):
                case[size] = await _time_page(proxy, page)
    return {"pages": cases}


async def _time_page(proxy: Proxy, page: str) -> Figures:
    async def request() -> float:
        started = time.perf_counter()
        headers = {"authorization": f"Bearer {TOKEN}"}
        async with session.get(proxy.admin_url + page, headers=headers) as response:
            await response.read()
        if response.status != 200 or response.history:
            raise RuntimeError(f"{page} answered {response.status} from {response.url}")
        return time.perf_counter() - started

    async with open_session() as session:
        return await timed(proxy.server, request)


def _on(bench: Bench, redis: Server) -> Settings:
    return bench.settings(redis=SecretStr(redis_url(redis)))
