"""persist3 and its peers side by side: what each adds to a request straight to the upstream."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.bench import Bench
from benchmarks.load import USERS, Client, open_session, repeat, served_draws
from benchmarks.processes import Server

CONCURRENCY = 32
PAUSE_MS = 10

Figures = dict[str, float]


@dataclass(frozen=True)
class Effort:
    rounds: int = 3
    requests: int = 200
    chunks: int = 200


async def measure(bench: Bench, environments: Path, effort: Effort) -> dict[str, Any]:
    upstream, folder = bench.upstream, bench.folder
    installed = [name for name in peers.PEERS if (environments / name / "bin").is_dir()]
    with ExitStack() as running:
        start = running.enter_context
        servers = {"forwarder": start(peers.forwarder(upstream.url, folder))}
        for name in installed:
            servers[name] = start(peers.PEERS[name](environments / name, upstream.url, folder))
        redis = start(bench.redis("overhead"))
        servers["relay"] = start(bench.proxy("relay", redis, "benchmarks.relay")).server
        servers["stack"] = start(bench.proxy("stack", redis)).server
        servers["sqlite"] = start(bench.proxy("sqlite", None)).server
        rounds = await _rounds(upstream, servers, redis, bench.checks().detector.span, effort)
        if "Falling back" in "".join(log.read_text() for log in folder.glob("nemo.log")):
            raise RuntimeError("NeMo Guardrails did not use its IORails engine")
    targets = {
        name: {figure: median(each[figure] for each in own) for figure in own[0]}
        for name, own in rounds.items()
    }
    for name, server in servers.items():
        targets[name]["ready_seconds"] = server.ready_seconds
    versions = {name: peers.version(environments / name) for name in installed}
    return {"peers": versions, "targets": targets, "ratios": ratios(targets), "rounds": rounds}


def ratios(targets: Mapping[str, Figures]) -> dict[str, float | None]:
    """None where the peer is not installed. The best peer is the best at that figure."""

    def ratio(ours: str, figure: str, among: Sequence[str] = tuple(peers.PEERS)) -> float | None:
        theirs = [targets[name][figure] for name in among if name in targets]
        return targets[ours][figure] / min(theirs) if theirs else None

    return {
        "relay_latency_to_best_peer": ratio("relay", "latency_ms"),
        "relay_cpu_to_best_peer": ratio("relay", "cpu_ms"),
        "relay_stream_cpu_to_best_peer": ratio("relay", "stream_cpu_ms"),
        "stack_latency_to_litellm": ratio("stack", "latency_ms", ["litellm"]),
        "stack_latency_to_nemo": ratio("stack", "latency_ms", ["nemoguardrails"]),
        "stack_stream_cpu_to_best_peer": ratio("stack", "stream_cpu_ms"),
    }


async def _rounds(
    upstream: Server, servers: dict[str, Server], redis: Server, window: int, effort: Effort
) -> dict[str, list[Figures]]:
    rounds: dict[str, list[Figures]] = {name: [] for name in servers}
    async with open_session() as session:
        # Enough that no window holds a state twice, which would look like a cluster.
        draws = await served_draws(session, servers["stack"].url, 2 * USERS * window)
        clients = {name: Client(session, server.url, draws) for name, server in servers.items()}
        for client in clients.values():
            await repeat(client.chat, USERS * window)
            await repeat(partial(client.chat, True, 5), CONCURRENCY, CONCURRENCY)
        for number in range(effort.rounds):
            print(f"Round {number + 1} of {effort.rounds}", flush=True)
            direct = await _latency(Client(session, upstream.url, draws), effort)
            names = list(servers)
            for name in names[number:] + names[:number]:  # so that none always goes first
                times = await _latency(clients[name], effort)
                # Redis's time counts as ours: no peer needs a store.
                paying = [servers[name], redis] if name == "stack" else [servers[name]]
                added = {figure: times[figure] - direct[figure] for figure in times}
                rounds[name].append(added | await _cost(clients[name], paying, effort))
    return rounds


async def _latency(client: Client, effort: Effort) -> Figures:
    plain = [timing.total for timing in await repeat(client.chat, effort.requests)]
    paced = await client.chat(True, effort.chunks, PAUSE_MS)
    return _quantiles("latency", plain) | _quantiles("chunk_delay", paced.delays)


def _quantiles(name: str, seconds: list[float]) -> Figures:
    middle, tail = 1000 * np.quantile(seconds, [0.5, 0.99])
    return {f"{name}_ms": float(middle), f"{name}_p99_ms": float(tail)}


async def _cost(client: Client, servers: list[Server], effort: Effort) -> Figures:
    def spent() -> float:
        return 1000 * sum(server.cpu_seconds() for server in servers)

    start = spent()
    await repeat(client.chat, effort.requests, CONCURRENCY)
    middle, megabytes = spent(), servers[0].megabytes()
    # Real streams are not in step, and one wake-up would serve all 32 if they were.
    paced = partial(client.chat, True, effort.chunks, PAUSE_MS)
    await repeat(paced, CONCURRENCY, CONCURRENCY, spread=0.2)
    return {
        "cpu_ms": (middle - start) / effort.requests,
        "megabytes": megabytes,
        "stream_cpu_ms": (spent() - middle) / CONCURRENCY,
        "stream_megabytes": servers[0].megabytes(),
    }
