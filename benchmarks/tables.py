"""The results as Markdown. Run as a module, it puts them between the docs' marker comments."""

import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results.json")
DOCS = [Path(__file__).parent.parent / "docs" / name for name in ("performance.md", "sizing.md")]

LOADED = 0.25  # cores that other programs used

Results = dict[str, Any]

_NAMES = {
    "relay": "persist3, relay alone",
    "stack": "persist3, default checks and Redis",
    "sqlite": "persist3, default checks and SQLite",
    "forwarder": "Bare FastAPI + aiohttp",
    "nemoguardrails": "NeMo Guardrails, IORails",
    "litellm": "LiteLLM",
}
_COLUMNS = {
    "latency_ms": "Added latency",
    "latency_p99_ms": "p99",
    "cpu_ms": "CPU",
    "chunk_delay_ms": "Added chunk delay",
    "chunk_delay_p99_ms": "p99",
    "stream_cpu_ms": "CPU, stream",
    "megabytes": "MB",
    "stream_megabytes": "MB, streams",
}


def render(results: Results) -> dict[str, str]:
    """The tables whose figures are there, by the name of their marker."""
    tables = {
        "machine": (_machine, "conditions"),
        "targets": (_targets, "targets", "ratios", "scoring"),
        "overhead": (_overhead, "targets", "peers"),
        "scoring": (_scoring, "scoring"),
        "cores": (_cores, "targets"),
        "bytes": (_bytes, "stream_bytes"),
        "requests": (_wide, "requests"),
        "pages": (_wide, "pages"),
        "commands": (_wide, "commands"),
        "stall": (_stall, "stall"),
    }
    return {
        name: table(*map(results.get, keys))
        for name, (table, *keys) in tables.items()
        if all(key in results for key in keys)
    }


def _number(value: float | None) -> str:
    if value is None:
        return "not measured"
    digits = 2 if abs(value) < 1 else max(0, 2 - int(math.log10(abs(value))))
    return f"{value:,.{digits}f}"


def _table(head: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    cells = ([cell if isinstance(cell, str) else _number(cell) for cell in row] for row in rows)
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *cells))


def _machine(conditions: Results) -> str:
    machines: dict[str, list[str]] = {}
    for section, each in conditions.items():
        name = "{cores} cores ({cpu}) with Python {python}".format(**each)
        machines.setdefault(name, []).append(f"`{section}`")
    where = " and ".join(
        f"{name} for {', '.join(sections)}" if len(machines) > 1 else name
        for name, sections in machines.items()
    )
    seconds = sum(each["seconds"] for each in conditions.values())
    others = {section: each["other_programs_cores"] for section, each in conditions.items()}
    text = (
        f"Measured on {where}, in {seconds / 60:.0f} minutes. Other programs used at most "
        f"{max(others.values()):.1f} cores, as an average over a section."
    )
    if loaded := [f"`{section}`" for section, cores in others.items() if cores > LOADED]:
        text += f" **The machine was not idle** during {', '.join(loaded)}."
        text += " That inflates their times, and can move a ratio either way."
    return textwrap.fill(text, 100)


def _targets(targets: Results, ratios: Results, costs: Results) -> str:
    stack = targets["stack"]
    limits = [
        ("Relay latency / the fastest peer's", ratios["relay_latency_to_best_peer"], 0.5),
        ("Relay CPU / the fastest peer's", ratios["relay_cpu_to_best_peer"], 0.5),
        ("Latency with checks / LiteLLM's without", ratios["stack_latency_to_litellm"], 1 / 3),
        (
            "Stream CPU with checks / the fastest peer's without",
            ratios["stack_stream_cpu_to_best_peer"],
            0.5,
        ),
        ("MTK at 7B size, ms", costs["mtk_ms"], 2),
        ("A worker's memory, MB", stack["stream_megabytes"], 200),
        ("A worker's start, s", stack["ready_seconds"], 3),
    ]
    rows = [(name, got, f"≤ {most:.3g}", got and got <= most) for name, got, most in limits]
    cheaper = costs["text_guard_ms"] and costs["text_guard_ms"] / costs["scoring_ms"]
    rows.append(("A text guard's time / our scoring's", cheaper, "≥ 30", cheaper and cheaper >= 30))
    verdicts = {True: "yes", False: "**no**", None: ""}
    return _table(("", "Measured", "Target", "Met"), ((*row[:3], verdicts[row[3]]) for row in rows))


def _overhead(targets: Results, versions: Results) -> str:
    rows = (
        (f"{title} {versions.get(name, '')}".strip(), *map(figures.get, _COLUMNS))
        for name, title in _NAMES.items()
        if (figures := targets.get(name))
    )
    return _table(("", *_COLUMNS.values()), rows)


def _scoring(costs: Results) -> str:
    rows = [
        (f"All default checks, on {costs['layers_read']} layers", costs["scoring_ms"]),
        ("Of which MTK", costs["mtk_ms"]),
        ("A classifier of DeBERTa-base's size, on 384 tokens", costs["text_guard_ms"]),
    ]
    return _table(("", "ms a prompt"), rows)


def _cores(targets: Results) -> str:
    stack = targets["stack"]
    rows = [
        ("Not streamed", 1000 / stack["cpu_ms"]),
        ("Streamed, 200 chunks", 1000 / stack["stream_cpu_ms"]),
    ]
    return _table(("Reply", "Requests a second for each core"), rows)


def _bytes(sizes: Results) -> str:
    rows = (
        (title, sizes[name]["one_prompt"], sizes[name]["full_window"])
        for name, title in (("redis", "Redis, in memory"), ("sqlite", "SQLite, on disk"))
    )
    return _table(("Bytes for each stream", "After one prompt", "With a full window"), rows)


def _wide(cases: list[Results]) -> str:
    rows = (
        (
            case["case"],
            f"{case['size']:,} → {10 * case['size']:,}",
            *(
                f"{_number(case['usual'][figure])} → {_number(case['large'][figure])}"
                for figure in ("ms", "megabytes")
            ),
        )
        for case in cases
    )
    return _table(("", "Size", "ms", "Peak MB"), rows)


def _stall(stalls: list[Results]) -> str:
    rows = ((row["case"], f"{row['bytes']:,}", row["ms"], row["direct_ms"]) for row in stalls)
    return _table(("The other request", "Its bytes", "Through persist3, ms", "Direct, ms"), rows)


def fill(page: str, results: Results) -> str:
    rendered = render(results)
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda marked: f"{marked[1]}\n{rendered[marked[2]]}\n\n{marked[3]}",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in DOCS:
        path.write_text(fill(path.read_text(), json.loads(RESULTS.read_text())))
