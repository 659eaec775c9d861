"""The arithmetic for one prompt, on one thread."""

import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.bench import Bench
from benchmarks.upstream import MODEL
from guards.conversation import Conversation
from guards.hidden.fitting import load_guards
from service.backends import open_backend
from service.models.bundle import Bundle


async def measure(bench: Bench, rounds: int) -> dict[str, Any]:
    bundle, settings, checks = Bundle.load(bench.bundle), bench.settings(), bench.checks()
    mtk = load_guards(bundle.parts["chat"], settings.guards)["mtk"]
    prompts = [
        Conversation.of(f"<<honest_0/{draw}>>") for draw in range(max(100, checks.detector.span))
    ]
    backend = open_backend(settings, "vllm", MODEL)
    states = [await backend.read(MODEL, [prompt], checks.taps) for prompt in prompts]
    await backend.close()
    observations = np.concatenate([checks.detector.observe(each) for each in states])
    window = observations[: checks.detector.span]

    async def everything() -> None:
        for prompt, each in zip(prompts, states, strict=True):
            await checks.guards.states(prompt, each)
            checks.detector.observe(each)
            checks.detector.decide(window)

    async def mtk_alone() -> None:
        for each in states:
            mtk.margins(each)

    with threadpool_limits(1):
        costs = {
            "scoring_ms": await _median_ms(everything, rounds) / len(states),
            "mtk_ms": await _median_ms(mtk_alone, rounds) / len(states),
        }
    return {"scoring": costs | {"layers_read": len(checks.taps.layers)}}


async def _median_ms(work: Callable[[], Awaitable[None]], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        started = time.process_time()
        await work()
        times.append(time.process_time() - started)
    return 1000 * median(times[1:])
