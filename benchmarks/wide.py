"""Everything but the plain relay, each at a usual size and at ten times that."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.bench import Bench, write_rows
from benchmarks.load import CHAT, Client, encode, open_session, served_draws, words
from benchmarks.processes import Server
from benchmarks.upstream import CHUNKS
from service.dialects import DIALECTS

Figures = dict[str, float]
Case = dict[str, Any]
REPEATS = 5


async def case(name: str, usual: int, work: Callable[[int], Awaitable[Figures]]) -> Case:
    return {
        "case": name,
        "size": usual,
        "usual": await work(usual),
        "large": await work(10 * usual),
    }


async def timed(server: Server, request: Callable[[], Awaitable[float]]) -> Figures:
    """The median time of a request, and the server's peak memory meanwhile."""
    await request()
    server.forget_peak()
    seconds = median([await request() for _ in range(REPEATS)])
    return {"ms": 1000 * seconds, "megabytes": server.megabytes("VmHWM")}


async def commands(bench: Bench, prompts: int) -> dict[str, list[Case]]:
    async def replay(count: int) -> Figures:
        rows = ({"prompt": f"<<honest_0>> {count} {n}", "stream": n // 50} for n in range(count))
        path = write_rows(bench.folder / "traffic.jsonl", rows)
        return bench.command("replay", path, "--bundle", bench.bundle, "--json")

    return {"commands": [await case("`replay`, prompts", prompts, replay)]}


async def requests(bench: Bench) -> dict[str, list[Case]]:
    with bench.redis("requests") as redis:
        with bench.proxy("dialects", redis) as proxy:
            cases = [case async for case in _dialects(proxy.server)]
        return {"requests": cases + [case async for case in _reply_checks(bench, redis)]}


async def _dialects(server: Server) -> AsyncIterator[Case]:
    async def send(path: str, turns: int, characters: int) -> Figures:
        async def request() -> float:
            return (await client.post(path, _body(path, turns, client.prompt(characters)))).total

        return await timed(server, request)

    async with open_session() as session:
        for path, dialect in DIALECTS.items():
            draws = await served_draws(session, server.url, 10, partial(_send_short, path))
            client = Client(session, server.url, draws)
            yield await case(f"{dialect.name}, characters", 100_000, partial(send, path, 1))
            if dialect.name != "completions":
                yield await case(f"{dialect.name}, turns", 50, partial(send, path, characters=500))


async def _reply_checks(bench: Bench, redis: Server) -> AsyncIterator[Case]:
    async def send(stream: bool, chunks: int) -> Figures:
        async def request() -> float:
            return (await client.chat(stream, chunks)).total

        return await timed(proxy.server, request)

    secrets = json.dumps([f"protected-string-{number:04}" for number in range(10)])
    with bench.proxy("replies", redis, guards__secrets__values=secrets) as proxy:
        async with open_session() as session:
            url = proxy.server.url
            client = Client(session, url, await served_draws(session, url, 10))
            yield await case("Reply check, words of a whole reply", 200, partial(send, False))
            yield await case("Reply check, chunks sent at once", 200, partial(send, True))


async def stall(bench: Bench) -> dict[str, list[Case]]:
    """The slowest small request beside each kind of large one, with and without the proxy."""
    parts = [{"type": "text", "text": "word"}] * 100_000
    kinds: dict[str, Callable[[str], bytes]] = {
        "A small one": partial(_body, CHAT, 1),
        "500 turns": partial(_body, CHAT, 500),
        "One long prompt": lambda prompt: _body(CHAT, 1, prompt + words(10**6)),
        "4,000 turns": partial(_body, CHAT, 4000),
        "One very long prompt": lambda prompt: _body(CHAT, 1, prompt + words(10**7)),
        "100,000 content parts": lambda prompt: encode(
            messages=[{"role": "user", "content": [{"type": "text", "text": prompt}, *parts]}]
        ),
    }
    with bench.redis("stall") as redis, bench.proxy("stall", redis) as proxy:
        async with open_session() as session:
            draws = await served_draws(session, proxy.server.url, 10)
            through = Client(session, proxy.server.url, draws)
            direct = Client(session, bench.upstream.url, draws)
            found = [
                {
                    "case": name,
                    "bytes": len(make(direct.prompt())),
                    "ms": await _slowest_beside(through, make),
                    "direct_ms": await _slowest_beside(direct, make),
                }
                for name, make in kinds.items()
            ]
    return {"stall": found}


async def _slowest_beside(client: Client, make: Callable[[str], bytes]) -> float:
    worst = []
    for _ in range(REPEATS):
        # Encoded beforehand, or this client would stall itself.
        large = asyncio.ensure_future(client.post(CHAT, make(client.prompt())))
        small = [await client.chat()]
        while not large.done():
            small.append(await client.chat())
        await large
        worst.append(max(timing.total for timing in small))
    return 1000 * median(worst)


async def _send_short(path: str, client: Client) -> object:
    return await client.post(path, _body(path, 2, client.prompt()))


def _body(path: str, turns: int, prompt: str) -> bytes:
    name = DIALECTS[path].name
    if name == "completions":
        return encode(prompt=prompt)
    earlier = [{"role": role, "content": words(500)} for role in ("user", "assistant")]
    messages = [*earlier * (turns - 1), {"role": "user", "content": prompt}]
    if name == "responses":
        return encode(input=messages)
    return encode(messages=messages, max_tokens=CHUNKS)
