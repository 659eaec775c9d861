"""Measure the proxy's speed and size on loopback. docs/performance.md gives the method."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import overhead, scoring, streams, tables, wide
from benchmarks.bench import even_sources, open_bench
from benchmarks.peers import PEERS
from service.bundle import Bundle

Results = dict[str, Any]


async def speed(folder: Path, environments: Path, quick: bool) -> Results:
    """With states of a 7B model's size."""
    effort = overhead.Effort(1, 20, 20) if quick else overhead.Effort()
    with open_bench(folder, 32, 4096) as bench:
        print("Calibrating", flush=True)
        # Enough of the plain attacks and of honest rows to fill MTK's bank.
        sources = even_sources(4, 120) if quick else even_sources(8, 260) | {"direct_request": 1000}
        bench.calibrate(sources, bench.bundle)
        results = await overhead.measure(bench, environments, effort)
        costs = results["scoring"] = await scoring.measure(bench, effort.rounds)
        results["layers_read"] = len(Bundle.load(bench.bundle).manifest.layers)
        results["stream_bytes"] = await streams.sizes(bench, 20 if quick else 500)
    text_guard, ours = costs["text_guard_ms"], costs["scoring_ms"]
    results["ratios"]["text_guard_to_scoring"] = text_guard and ours and text_guard / ours
    return results


async def width(folder: Path, quick: bool) -> Results:
    """With states of the embedded model's size."""
    with open_bench(folder, 30, 576) as bench, bench.redis("wide") as redis:
        bench.calibrate(even_sources(4, 200), bench.bundle, "--shape", "completion")
        with bench.proxy("wide", redis) as proxy:
            cases = [case async for case in wide.dialects(proxy.server)]
            stall = await wide.stall(proxy.server)
        cases += [case async for case in wide.reply_checks(bench, redis)]
        with bench.proxy("operator", redis) as proxy:
            cases += await streams.pages(bench, redis, proxy, 100 if quick else 10_000)
        if not quick:
            cases += [case async for case in wide.commands(bench, sources=5, prompts=1000)]
    return {"wide": cases, "stall": stall}


def machine() -> Results:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "load_at_start": os.getloadavg()[0],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path.home() / ".cache/persist3/peers",
        help=f"a folder of virtual environments named {' and '.join(PEERS)} (%(default)s)",
    )
    parser.add_argument("--only", choices=["speed", "wide"], help="keep the other half's results")
    parser.add_argument("--quick", action="store_true", help="try the harness; write no results")
    given = parser.parse_args()
    if sys.platform != "linux" or not shutil.which("redis-server"):
        parser.error("the benchmark needs Linux and redis-server")
    for name in PEERS:
        if given.only != "wide" and not (given.peers / name).is_dir():
            print(f"Leaving out {name}: {given.peers / name} does not exist.")

    started, results = time.monotonic(), {}
    if given.only and tables.RESULTS.exists() and not given.quick:
        results = json.loads(tables.RESULTS.read_text())
    results["machine"] = machine()
    with tempfile.TemporaryDirectory(prefix="persist3-bench-") as folder:
        if given.only != "wide":
            results |= uvloop.run(speed(Path(folder, "speed"), given.peers.resolve(), given.quick))
        if given.only != "speed":
            results |= uvloop.run(width(Path(folder, "wide"), given.quick))
    if not given.quick:
        rounded = json.loads(
            json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}")
        )
        tables.RESULTS.write_text(json.dumps(rounded, indent=1) + "\n")
    print("", *tables.render(results).values(), sep="\n\n")
    print(f"\nThat took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
