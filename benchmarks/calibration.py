"""The peak memory of `persist3 calibrate` for a model of 70B size."""

from pathlib import Path
from typing import Any

from benchmarks.bench import even_sources, open_bench
from persist3.fitting.plan import Recipe, plan_requests, read_rows

DEPTH, WIDTH = 80, 8192
SOURCES, ROWS = 58, 400  # with the requests that are derived from them, as the fetched corpus has


async def measure(folder: Path, quick: bool) -> dict[str, Any]:
    with open_bench(folder, DEPTH, WIDTH) as bench:
        sources = even_sources(2, 120) if quick else even_sources(SOURCES, ROWS)
        figures = bench.calibrate(sources, bench.bundle)
        rows = read_rows([bench.bundle.with_suffix(".jsonl")], [])
    requests = len({row.conversation for row in plan_requests(rows, Recipe())})
    return {"calibration": figures | {"requests": requests, "depth": DEPTH, "width": WIDTH}}
