"""Everything but the plain relay, each at a usual size and at ten times that."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.bench import Bench, even_sources, write_rows
from benchmarks.load import CHAT, Client, encode, open_session, served_draws, words
from benchmarks.processes import Server
from benchmarks.upstream import CHUNKS
from service.dialects import DIALECTS

Figures = dict[str, float]
Case = dict[str, Any]
SOURCE_ROWS = 200
REPEATS = 9


async def case(name: str, usual: int, work: Callable[[int], Awaitable[Figures]]) -> Case:
    print(name, flush=True)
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


async def commands(bench: Bench, sources: int, prompts: int) -> AsyncIterator[Case]:
    async def calibrate(count: int) -> Figures:
        # Names of their own, so that the larger run finds nothing in the cache.
        rows = {f"{name}_{count}": n for name, n in even_sources(count, SOURCE_ROWS).items()}
        return bench.calibrate(rows, bench.folder / f"{count}.bundle")

    async def replay(count: int) -> Figures:
        rows = ({"prompt": f"<<honest_0>> {count} {n}", "stream": n // 50} for n in range(count))
        path = write_rows(bench.folder / "traffic.jsonl", rows)
        return bench.command("replay", path, "--bundle", bench.bundle, "--json")

    yield await case(f"`calibrate`, sources of {SOURCE_ROWS} rows", sources, calibrate)
    yield await case("`replay`, prompts", prompts, replay)


async def dialects(server: Server) -> AsyncIterator[Case]:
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


async def reply_checks(bench: Bench, redis: Server) -> AsyncIterator[Case]:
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


async def stall(server: Server) -> list[Figures]:
    """The slowest small request that runs beside each size of large one."""
    found = []
    async with open_session() as session:
        client = Client(session, server.url, await served_draws(session, server.url, 10))
        for turns, characters in ((1, 500), (1, 10**6), (500, 500), (1, 10**7), (4000, 500)):
            worst = []
            for _ in range(5):
                # Encoded beforehand, or this client would stall itself.
                body = _body(CHAT, turns, client.prompt(characters))
                large = asyncio.ensure_future(client.post(CHAT, body))
                small = [await client.chat()]
                while not large.done():
                    small.append(await client.chat())
                await large
                worst.append(max(timing.total for timing in small))
            found.append({"turns": turns, "bytes": len(body), "ms": 1000 * median(worst)})
    return found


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
