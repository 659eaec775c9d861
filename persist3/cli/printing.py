"""How the commands print a server's answers. Callers' text in them cannot drive a terminal."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

from service.review.visible import visible

WHOLE = 2**16  # characters: more than any id has


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))  # in ASCII, which no prompt can use to drive a terminal


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Plain columns, so that no id is ever wrapped or cut short."""
    lines = [[one_line("" if cell is None else str(cell), WHOLE) for cell in row] for row in rows]
    if not lines:
        print(empty)
        return
    widths = [max(map(len, column)) for column in zip(columns, *lines, strict=True)]
    for line in (columns, *lines):
        print("  ".join(map(str.ljust, line, widths, strict=False)).rstrip())


def one_line(text: str, most: int = 100) -> str:
    line = " ".join(visible(text).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def scored_text(item: dict[str, Any]) -> str:
    """The stretch that a head scored, or else the item's whole excerpt, cut to fit a line."""
    start, end = item["marked"]
    return one_line(item["excerpt"][start:end] or item["excerpt"])


def key_of(caller: dict[str, Any]) -> str:
    policy = f" (policy {caller['policy']})" if caller.get("policy") else ""
    return f"{caller['key_name'] or caller['credential']}{policy}"


def print_conflicts(ids: Sequence[str]) -> None:
    if ids:
        print(
            "The same text has the opposite ruling elsewhere, and enrolment stops until they "
            f"agree. Rule on these too, or erase them: {' '.join(ids)}"
        )


def utc(moment: float | None) -> str:
    return "" if moment is None else time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(moment))
