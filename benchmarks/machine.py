"""What a measurement ran on, and how much else ran beside it."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.processes import Server


@contextmanager
def conditions() -> Iterator[dict[str, Any]]:
    """Filled in on leaving."""
    found: dict[str, Any] = {}
    started, others = time.monotonic(), _others_seconds()
    yield found
    seconds = time.monotonic() - started
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    found |= {
        "cpu": next(names, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "seconds": seconds,
        "other_programs_cores": max(0, _others_seconds() - others) / seconds,
    }


def _others_seconds() -> float:
    """The CPU time of the whole machine, less that of this process and all that it started."""
    ticks = Path("/proc/stat").read_text().split()
    idle = (int(ticks[4]) + int(ticks[5])) / os.sysconf("SC_CLK_TCK")
    ours = Server(os.getpid(), 0, 0).cpu_seconds() + sum(os.times()[2:4])
    return time.monotonic() * (os.cpu_count() or 1) - idle - ours
