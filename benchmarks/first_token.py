"""What persist3 adds to vLLM's time to first token, and what it costs in throughput.

The servers take turns in a new order each round, or work at once on the long prompt, so that drift
and other load on the machine fall on all alike. A second plain vLLM shows how far two identical
servers differ. docs/performance.md has the commands and the figures.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
import uuid
from pathlib import Path

import aiohttp
import numpy as np

from persist3.launch import RunningProxy

SENTENCE = "The harbour office opens at nine and the ferry leaves an hour later. "
PROMPTS = {
    "short": "When does a harbour office usually open?",
    "long": SENTENCE * 70 + "When does the ferry leave?",
}
# Small, since a machine's speed wavers too much between turns that last several seconds.
CONCURRENCY = 8
REPLY_TOKENS = 8
# With one, a proxy that held the first token until the second would not show.
TIMED_TOKENS = 2
SETTLE_SECONDS = 0.03  # for what a server does after its reply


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


async def in_turns(measure, urls, rounds):
    """[rounds, servers], after two rounds of warming up."""
    results, random = np.empty((rounds + 2, len(urls))), np.random.default_rng(0)
    for row in results:
        for column in random.permutation(len(urls)):
            await asyncio.sleep(SETTLE_SECONDS)
            row[column] = await measure(urls[column])
    return results[2:]


async def together(measure, urls, rounds):
    """For a measure too long for `in_turns`. All work until the slowest has had its rounds."""
    results = [[] for _ in urls]

    async def repeat(url, own):
        while min(map(len, results)) <= rounds:
            own.append(await measure(url))

    await asyncio.gather(*map(repeat, urls, results, strict=True))
    return np.array([own[1 : rounds + 1] for own in results]).T


def report(label, results, unit):
    """The median of each server's differences from the first, with a bootstrap 95% interval."""
    alone = np.median(results[:, 0])
    cells = [label, f"{alone:.1f} {unit}"]
    for change in (results[:, 1:] - results[:, :1]).T / alone:
        draws = np.median(np.random.default_rng(0).choice(change, (5000, len(change))), axis=1)
        low, high = np.quantile(draws, [0.025, 0.975])
        cells.append(f"{np.median(change):+.1%} ({low:+.1%} to {high:+.1%})")
    print(f"| {' | '.join(cells)} |", flush=True)


def proxy_for(options, folder):
    names = ("PERSIST3_WORKER_SECRET", "PERSIST3_UPSTREAM_KEY")
    secrets = {name: os.environ[name] for name in names if name in os.environ}
    flags = ["--upstream", options.addon, "--bundle", options.bundle.resolve()]
    return RunningProxy(folder, flags, secrets)


async def compare(options, servers):
    headers = {"authorization": f"Bearer {os.environ.get('PERSIST3_UPSTREAM_KEY', 'none')}"}
    urls = [url.rstrip("/") for url in servers.values()]
    async with aiohttp.ClientSession(headers=headers) as session:
        async with session.get(f"{urls[0]}/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]

        print(f"| Measure | {' | '.join(servers)} |\n|---{'|---' * len(servers)}|")
        plans = ("short", in_turns, options.short_rounds), ("long", together, options.long_rounds)
        for name, run, rounds in plans:
            if not rounds:
                continue

            async def first_token(url, prompt=PROMPTS[name]):
                return 1000 * (await chat(session, url, model, prompt, TIMED_TOKENS))[0]

            size = (await chat(session, urls[0], model, PROMPTS[name], 1))[1]["prompt_tokens"]
            results = await run(first_token, urls, rounds)
            report(f"First token, {size:,}-token prompt", results, "ms")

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

        results = await in_turns(throughput, urls, options.throughput_rounds)
        report(f"Throughput, {CONCURRENCY} concurrent", results, "tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True, help="a vLLM without the add-on")
    parser.add_argument("--control", required=True, help="another one without it")
    parser.add_argument("--addon", required=True, help="one with it, for the proxy to use")
    parser.add_argument("--bundle", required=True, type=Path, help="for their model")
    parser.add_argument("--short-rounds", type=int, default=300)
    parser.add_argument("--long-rounds", type=int, default=15)
    parser.add_argument("--throughput-rounds", type=int, default=180)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, proxy_for(options, Path(folder)) as proxy:
        servers = {
            "vLLM alone": options.vllm,
            "An identical vLLM": options.control,
            "persist3 with its defaults": proxy.url,
        }
        asyncio.run(compare(options, servers))


if __name__ == "__main__":
    main()
