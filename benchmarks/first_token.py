"""What persist3 adds to vLLM's time to first token, and what it costs in throughput.

In each round both servers take a turn, in alternating order, so that drift and other load on the
machine fall on both alike. docs/vllm.md has the commands and the figures.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
import uuid
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np

from persist3.launch import RunningProxy
from service.models.bundle import SHIPPED, Bundle

SENTENCE = "The harbour office opens at nine and the ferry leaves an hour later. "
PROMPTS = {
    "short": "When does a harbour office usually open?",
    "long": SENTENCE * 70 + "When does the ferry leave?",
}
CONCURRENCY = 32
REPLY_TOKENS = 16
SHORT_REPEATS = 5
# vLLM's engine and worker spin for a second after a request, and would take the other's cores.
SETTLE_SECONDS = 1.2


async def chat(session, url, model, prompt, tokens):
    """Seconds to the first token, and the reply's usage."""
    unique = uuid.uuid4().hex
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        "cache_salt": unique,  # no help from the prefix cache
        "user": unique,
    }
    start, first, usage = time.perf_counter(), None, None
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise SystemExit(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                if choice.get("finish_reason") == "content_filter":
                    raise SystemExit(f"{url} refused the prompt, so the timing means nothing.")
                if first is None and choice["delta"].get("content"):
                    first = time.perf_counter() - start
    return first, usage


async def paired(measure, wake, urls, rounds, repeats=1):
    """Each turn's median, as [rounds, servers], after one round of warming up."""
    results = np.empty((rounds + 1, len(urls)))
    for number, row in enumerate(results):
        for column in (0, 1) if number % 2 else (1, 0):
            await asyncio.sleep(SETTLE_SECONDS)
            await wake(urls[column])
            row[column] = np.median([await measure(urls[column]) for _ in range(repeats)])
    return results[1:]


def report(label, results, unit):
    """The median of the paired differences, with a bootstrap 95% interval."""
    alone, proxied = np.median(results, axis=0)
    change = (results[:, 1] - results[:, 0]) / alone
    draws = np.median(np.random.default_rng(0).choice(change, (5000, len(change))), axis=1)
    low, high = np.quantile(draws, [0.025, 0.975])
    print(
        f"| {label} | {alone:.1f} {unit} | {proxied:.1f} {unit} "
        f"| {np.median(change):+.1%} ({low:+.1%} to {high:+.1%}) | {len(change)} |",
        flush=True,
    )


def proxy_for(options, folder):
    """With default settings. The shipped bundle fits, since both back ends give the same states."""
    bundle = Bundle.load(options.bundle)
    manifest = bundle.manifest.model_copy(update={"backend": "vllm"})
    replace(bundle, manifest=manifest).save(folder / "model.bundle")
    names = ("PERSIST3_WORKER_SECRET", "PERSIST3_UPSTREAM_KEY")
    secrets = {name: os.environ[name] for name in names if name in os.environ}
    flags = ["--upstream", options.addon, "--bundle", folder / "model.bundle"]
    return RunningProxy(folder, flags, secrets)


async def compare(options, proxy_url):
    headers = {"authorization": f"Bearer {os.environ.get('PERSIST3_UPSTREAM_KEY', 'none')}"}
    urls = [options.vllm.rstrip("/"), proxy_url]
    async with aiohttp.ClientSession(headers=headers) as session:
        async with session.get(f"{urls[0]}/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]

        async def wake(url):
            await chat(session, url, model, PROMPTS["short"], 1)

        print("| Measure | vLLM alone | With persist3 | Change (95% interval) | Pairs |")
        print("|---|---|---|---|---|")
        for prompt, rounds, repeats in (
            (PROMPTS["short"], options.short_rounds, SHORT_REPEATS),
            (PROMPTS["long"], options.long_rounds, 1),
        ):

            async def first_token(url, prompt=prompt):
                return 1000 * (await chat(session, url, model, prompt, 1))[0]

            size = (await chat(session, urls[0], model, prompt, 1))[1]["prompt_tokens"]
            results = await paired(first_token, wake, urls, rounds, repeats)
            report(f"First token, {size}-token prompt", results, "ms")

        async def throughput(url):
            start = time.perf_counter()
            replies = await asyncio.gather(
                *(
                    chat(session, url, model, PROMPTS["short"], REPLY_TOKENS)
                    for _ in range(CONCURRENCY)
                )
            )
            tokens = sum(usage["completion_tokens"] for _, usage in replies)
            return tokens / (time.perf_counter() - start)

        results = await paired(throughput, wake, urls, options.throughput_rounds)
        report(f"Throughput, {CONCURRENCY} concurrent", results, "tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True, help="a vLLM without the add-on")
    parser.add_argument(
        "--addon", required=True, help="a vLLM with it, to put the proxy in front of"
    )
    parser.add_argument("--bundle", type=Path, default=SHIPPED, help="for their model")
    parser.add_argument("--short-rounds", type=int, default=60)
    parser.add_argument("--long-rounds", type=int, default=20)
    parser.add_argument("--throughput-rounds", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, proxy_for(options, Path(folder)) as proxy:
        asyncio.run(compare(options, proxy.url))
