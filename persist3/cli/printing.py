"""How the commands print a server's answers. Callers' text in them cannot drive a terminal."""

import json
import time
from collections.abc import Iterable, Sequence

from service.review.visible import visible


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))  # in ASCII, which no prompt can use to drive a terminal


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Plain columns, so that no id is ever wrapped or cut short."""
    lines = [[one_line("" if cell is None else str(cell)) for cell in row] for row in rows]
    if not lines:
        print(empty)
        return
    widths = [max(map(len, column)) for column in zip(columns, *lines, strict=True)]
    for line in (columns, *lines):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def one_line(text: str, most: int = 100) -> str:
    line = " ".join(visible(text).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def utc(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(moment))
