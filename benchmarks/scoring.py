"""The arithmetic for one prompt, on one thread, beside a text guard of DeBERTa-base's size."""

import importlib.util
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

TOKENS = 384


async def measure(bench: Bench, rounds: int) -> dict[str, Any]:
    bundle, settings, checks = Bundle.load(bench.bundle), bench.settings(), bench.checks()
    mtk = load_guards(bundle.parts["chat"], settings.guards)["mtk"]
    prompts = [
        Conversation.of(f"<<honest_0/{draw}>>") for draw in range(max(100, checks.detector.span))
    ]
    backend = open_backend(settings, "vllm", MODEL)
    states = [await backend.read(MODEL, [prompt], checks.layers) for prompt in prompts]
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
            mtk.score(each)

    with threadpool_limits(1):
        costs = {
            "scoring_ms": await _median_ms(everything, rounds) / len(states),
            "mtk_ms": await _median_ms(mtk_alone, rounds) / len(states),
            "text_guard_ms": await _text_guard_ms(rounds),
        }
    return {"scoring": costs | {"layers_read": len(checks.layers)}}


async def _text_guard_ms(rounds: int) -> float | None:
    """Random weights, which cost the same as trained ones, in the faster of two precisions."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch
    from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

    torch.set_num_threads(1)
    config = DebertaV2Config(
        vocab_size=1000,  # a look-up costs the same in a larger table
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    )
    model = DebertaV2ForSequenceClassification(config).eval()
    tokens = torch.randint(config.vocab_size, (1, TOKENS))

    async def classify() -> None:
        with torch.inference_mode():
            model(tokens)

    wide = await _median_ms(classify, rounds)
    model.to(torch.bfloat16)
    return min(wide, await _median_ms(classify, rounds))


async def _median_ms(work: Callable[[], Awaitable[None]], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        started = time.process_time()
        await work()
        times.append(time.process_time() - started)
    return 1000 * median(times[1:])
