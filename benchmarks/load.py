"""The client. Every answer is checked, so that an error or a refusal cannot pass for speed."""

import asyncio
import itertools
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from benchmarks.upstream import CHUNKS, MODEL

KEY = "sk-benchmark-on-loopback-only"
CHAT = "/v1/chat/completions"
USERS = 4  # few, so that their windows are full when the timing starts
SENTENCE = "Please explain how a bicycle's gears work, and why a low one helps on a hill. "
_STAMP = re.compile(rb" t(\d+)")
_serial = itertools.count()  # in every prompt, since to the proxy a repeat is a cheaper retry


class NotServedError(RuntimeError):
    pass


@dataclass
class Timing:
    total: float = 0  # seconds
    delays: list[float] = field(default_factory=list)  # of each chunk, from upstream to client


def words(characters: int) -> str:
    return (SENTENCE * (characters // len(SENTENCE) + 1))[:characters]


def encode(**fields: Any) -> bytes:
    return orjson.dumps({"model": MODEL, **fields})


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, draws: Sequence[int]) -> None:
        """`draws` are the numbers of the honest states to ask the upstream for, in turn."""
        self._session, self._url = session, url
        self._draws = itertools.cycle(draws)
        self._users = itertools.cycle(f"user-{number}" for number in range(USERS))

    def prompt(self, characters: int = 500, chunks: int = CHUNKS, pause_ms: int = 0) -> str:
        draw = next(self._draws)
        wishes = f"<<honest_0/{draw}>> <<{chunks} chunks {pause_ms} ms>>"
        return f"{wishes} {next(_serial)} {words(characters)}"

    async def chat(self, stream: bool = False, chunks: int = CHUNKS, pause_ms: int = 0) -> Timing:
        messages = [{"role": "user", "content": self.prompt(chunks=chunks, pause_ms=pause_ms)}]
        timing = await self.post(CHAT, encode(messages=messages, stream=stream))
        if stream and len(timing.delays) != chunks:
            raise NotServedError(f"{self._url} sent {len(timing.delays)} of {chunks} chunks")
        return timing

    async def post(self, path: str, body: bytes) -> Timing:
        headers = {
            "authorization": f"Bearer {KEY}",
            "content-type": "application/json",
            "x-stream-id": next(self._users),
        }
        started = time.monotonic_ns()
        async with self._session.post(self._url + path, data=body, headers=headers) as response:
            pieces = [(time.monotonic_ns(), piece) async for piece in response.content.iter_any()]
        timing = Timing((time.monotonic_ns() - started) / 1e9)
        rest = b""
        for arrived, piece in pieces:
            events, _, rest = (rest + piece).rpartition(b"\n")
            timing.delays += [(arrived - int(sent)) / 1e9 for sent in _STAMP.findall(events)]
        if response.status != 200 or not (timing.delays or b" word word" in rest):
            raise NotServedError(f"{self._url}{path} answered {response.status}: {pieces[:1]}")
        return timing


async def repeat(
    request: Callable[[], Awaitable[Timing]], count: int, concurrency: int = 1, spread: float = 0
) -> list[Timing]:
    """Senders start evenly over `spread` seconds."""
    places = iter(range(count))

    async def sender(number: int) -> list[Timing]:
        await asyncio.sleep(spread * number / concurrency)
        return [await request() for _ in places]

    batches = await asyncio.gather(*map(sender, range(concurrency)))
    return list(itertools.chain(*batches))


def open_session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(120))


async def served_draws(
    session: aiohttp.ClientSession,
    url: str,
    count: int,
    send: Callable[[Client], Awaitable[object]] = Client.chat,
) -> list[int]:
    """Guards refuse about 1% of honest prompts by design. Those draws are left out of the load."""
    served = []
    for draw in range(count):
        try:
            await send(Client(session, url, [draw]))
            served.append(draw)
        except NotServedError:
            if draw - len(served) > count // 5:
                raise
    return served
