"""The embedded reader on the default model: its speed, its cache and its queue."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.processes import ROOT, Server
from detector.heads.features import Features
from guards.conversation import Conversation, Message
from persist3.launch import RunningProxy
from service.backends.embedded.files import ModelFiles
from service.backends.embedded.graph import Graph, int8_overflows
from service.backends.embedded.model import EmbeddedModel
from service.backends.embedded.scheduler import share_cores
from service.settings import DEFAULT_MODEL, Limits

PROSE = " ".join((ROOT / "LICENSE").read_text().split()) + " "
QUESTION, ANSWER, LONG = 40, 150, 4000  # tokens
_TURNS = 20


class _Reading:
    def __init__(self) -> None:
        self.model = EmbeddedModel(DEFAULT_MODEL, Limits().prefix_cache_bytes)
        self._tokens = self.model.template.plain(PROSE * 10).ids
        self._random = random.Random(0)

    def tokens(self, count: int) -> list[int]:
        start = self._random.randrange(len(self._tokens) // 10)
        return self._tokens[start : start + count]

    def text(self, count: int) -> str:
        return self.model.template.tokenizer.decode(self.tokens(count))

    async def seconds(self, *messages: Message, owner: bytes = b"") -> float:
        """Without an owner, nothing comes from the cache."""
        layers, started = self.model.layers, time.perf_counter()
        values = Features.among(layers)
        await self.model.reader.read(Conversation(messages), layers, values, owner or os.urandom(8))
        return time.perf_counter() - started

    async def bare(self, text: str) -> float:
        return await self.seconds(Message("user", text))


async def measure(folder: Path, quick: bool) -> dict[str, Any]:
    started = time.monotonic()
    with RunningProxy(folder) as proxy:
        ready_seconds = time.monotonic() - started
        megabytes = Server(proxy.process.pid, 0, 0).megabytes("VmHWM")
    reading, threads = _Reading(), share_cores()[1]
    repeats, long = (1, LONG // 10) if quick else (5, LONG)
    try:
        with threadpool_limits(1, "blas"):
            await reading.bare("Load the layers.")
            found = {
                "threads": threads,
                "megabytes": megabytes,
                "ready_seconds": ready_seconds,
                "operations_a_token": _operations_a_token(reading.model),
                "operations_a_second": _operations_a_second(threads),
                "waits": {
                    "turn": await _late_turn(reading, 2 if quick else _TURNS, repeats),
                    "system": await _known_system_prompt(reading, long, 2 * repeats),
                    "short": await _beside_long_ones(reading, long, 20 * repeats),
                },
            }
        # Windows of the classifier, and rounds.
        sizes = {1: 1} if quick else {1: repeats, 32: 1}
        found["speeds"] = await _speeds(reading, folder, threads, sizes)
    finally:
        reading.model.scheduler.close()
    return {"reader": found}


async def _speeds(
    reading: _Reading, folder: Path, threads: int, sizes: dict[int, int]
) -> list[dict[str, float]]:
    from benchmarks.classifier import WINDOW, classifiers  # only this section needs torch

    others, found = classifiers(folder, threads), []
    for classify in others.values():
        classify(reading.tokens(WINDOW))
    for windows, rounds in sizes.items():
        count, times = windows * WINDOW, []
        for _ in range(rounds):
            tokens = reading.tokens(count)
            ours = await reading.bare(reading.model.template.tokenizer.decode(tokens))
            theirs = {name: _seconds(partial(each, tokens)) for name, each in others.items()}
            times.append({"reader": ours} | theirs)
        speeds = {name: count / median(each[name] for each in times) for name in times[0]}
        found.append({"tokens": count} | speeds)
    return found


async def _late_turn(reading: _Reading, turns: int, repeats: int) -> dict[str, float]:
    """A turn's new text is the last answer and the next question."""
    chat, pairs = [Message("user", reading.text(QUESTION))], []
    for turn in range(2, turns + repeats):
        answer, question = reading.text(ANSWER), reading.text(QUESTION)
        chat += Message("assistant", answer), Message("user", question)
        seconds = await reading.seconds(*chat, owner=b"chat")
        if turn >= turns:
            pairs.append((seconds, await reading.bare(f"{answer} {question}")))
    return _medians(pairs)


async def _known_system_prompt(reading: _Reading, tokens: int, repeats: int) -> dict[str, float]:
    system, pairs = Message("system", reading.text(tokens)), []
    for _ in range(repeats + 1):
        question = reading.text(QUESTION)
        seconds = await reading.seconds(system, Message("user", question), owner=b"application")
        pairs.append((seconds, await reading.bare(question)))
    return _medians(pairs[1:])


async def _beside_long_ones(reading: _Reading, tokens: int, count: int) -> dict[str, float]:
    async def send_long() -> None:
        while True:
            await reading.bare(reading.text(tokens))

    async def short() -> float:
        await asyncio.sleep(next(pauses))  # or it would always meet the others at one stage
        return await reading.bare(reading.text(QUESTION))

    pauses = itertools.cycle(np.linspace(0.005, 0.05, 7))
    alone = [await short() for _ in range(count // 5)]
    others = [asyncio.create_task(send_long()) for _ in range(8)]
    beside = [await short() for _ in range(count)]
    for task in others:
        if not task.cancel():
            task.result()
    await asyncio.wait(others)
    return {"ms": 1000 * float(np.quantile(beside, 0.99)), "alone_ms": 1000 * median(alone)}


def _operations_a_token(model: EmbeddedModel) -> int:
    """A product and a sum for each weight of the layers that are read. Attention is left out."""
    config, width = ModelFiles.find(DEFAULT_MODEL).config, model.width
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    return 2 * model.layers[-1] * width * (2 * width + 2 * keys + 3 * config["intermediate_size"])


def _operations_a_second(threads: int) -> float:
    """The best that the runtime does on one int8 product, whose weights stay in the cache."""
    graph, rows = Graph(rows=np.uint8), np.ones((256, 1024), np.uint8)
    weight = np.ones((1024, 2048), np.int8)
    product = graph.compile([graph.op("MatMulInteger", "rows", weight)], threads, int8_overflows())
    return 2 * len(rows) * weight.size / min(_seconds(lambda: product(rows)) for _ in range(200))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _medians(pairs: list[tuple[float, float]]) -> dict[str, float]:
    ours, alone = 1000 * np.median(pairs, axis=0)
    return {"ms": float(ours), "alone_ms": float(alone)}
