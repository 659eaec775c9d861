"""Measure the proxy's speed and size on loopback. docs/performance.md gives the method."""

import argparse
import json
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import uvloop

from benchmarks import calibration, machine, overhead, reader, scoring, streams, tables, wide
from benchmarks.bench import Bench, even_sources, open_bench
from benchmarks.peers import PEERS
from benchmarks.tables import Results

SECTIONS = (
    "reader",
    "overhead",
    "scoring",
    "sizes",
    "requests",
    "stall",
    "pages",
    "commands",
    "calibration",
)
Section = Callable[[], Coroutine[None, None, Results]]


@contextmanager
def open_sections(peers: Path, quick: bool) -> Iterator[dict[str, Section]]:
    effort = overhead.Effort(1, 20, 20) if quick else overhead.Effort()
    scale = 100 if quick else 1

    @cache
    def large() -> Bench:
        """With states of a 7B model's size."""
        bench = running.enter_context(open_bench(folder / "large", 32, 4096))
        # Enough of the plain attacks and of honest rows to fill MTK's bank.
        sources = even_sources(4, 120) if quick else even_sources(8, 260) | {"direct_request": 1000}
        bench.calibrate(sources, bench.bundle)
        return bench

    @cache
    def small() -> Bench:
        """With states of a small model's size."""
        bench = running.enter_context(open_bench(folder / "small", 30, 576))
        bench.calibrate(even_sources(4, 200), bench.bundle, "--shape", "completion")
        return bench

    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="persist3-bench-")))
        yield {
            "reader": lambda: reader.measure(folder / "reader", quick),
            "overhead": lambda: overhead.measure(large(), peers, effort),
            "scoring": lambda: scoring.measure(large(), effort.rounds),
            "sizes": lambda: streams.sizes(large(), 2000 // scale),
            "requests": lambda: wide.requests(small()),
            "stall": lambda: wide.stall(small()),
            "pages": lambda: streams.pages(small(), 10_000 // scale),
            "commands": lambda: wide.commands(small(), 500 // scale),
            "calibration": lambda: calibration.measure(folder / "calibration", quick),
        }


def save(results: Results, path: Path) -> None:
    """Also fills the tables of the docs."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")
    tables.write(rounded)


def run(sections: dict[str, Section], results: Results, keep: Callable[[], None]) -> list[str]:
    """Returns the names of the sections that failed. Those keep the figures that they had."""
    failed = []
    for name, section in sections.items():
        print(f"Measuring: {name}", flush=True)
        try:
            with machine.conditions() as conditions:
                found = uvloop.run(section())
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            results.update(found)
            results.setdefault("conditions", {})[name] = conditions
            keep()
    return failed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path.home() / ".cache/persist3/peers",
        help=f"a folder of virtual environments named {' and '.join(PEERS)} (%(default)s)",
    )
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the rest keep their figures"
    )
    parser.add_argument("--quick", action="store_true", help="try the harness; write no results")
    given = parser.parse_args()
    if sys.platform != "linux" or not shutil.which("redis-server"):
        parser.error("the benchmark needs Linux and redis-server")
    for name in PEERS:
        if "overhead" in given.only and not (given.peers / name).is_dir():
            print(f"Leaving out {name}: {given.peers / name} does not exist.")

    earlier = tables.RESULTS.exists() and not given.quick
    results = json.loads(tables.RESULTS.read_text()) if earlier else {}
    keep = (lambda: None) if given.quick else partial(save, results, tables.RESULTS)
    with open_sections(given.peers.resolve(), given.quick) as sections:
        failed = run({name: sections[name] for name in given.only}, results, keep)
    print("", *tables.render(results).values(), sep="\n\n")
    if failed:
        sys.exit(f"\nThese failed, and keep any earlier figures: --only {' '.join(failed)}")


if __name__ == "__main__":
    main()
