"""The results as Markdown, for the places between the docs' marker comments."""

import math
import re
import textwrap
from collections import defaultdict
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
        "reader_targets": (_reader_targets, "reader"),
        "reader_speed": (_reader_speed, "reader"),
        "reader_waits": (_reader_waits, "reader"),
        "calibration": (_calibration, "calibration"),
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
        ("Latency with checks / NeMo's without", ratios.get("stack_latency_to_nemo"), 1),
        (
            "Stream CPU with checks / the fastest peer's without",
            ratios["stack_stream_cpu_to_best_peer"],
            0.5,
        ),
        ("MTK at 7B size, ms", costs["mtk_ms"], 2),
        ("A worker's memory, MB", stack["stream_megabytes"], 200),
        ("A worker's start, s", stack["ready_seconds"], 3),
    ]
    return _verdicts((name, got, "≤", most) for name, got, most in limits)


def _verdicts(targets: Iterable[tuple[str, float | None, str, float]]) -> str:
    def met(got: float | None, sign: str, bound: float) -> str:
        if got is None:
            return ""
        return "yes" if (got <= bound if sign == "≤" else got >= bound) else "**no**"

    rows = (
        (name, got, f"{sign} {bound:.3g}", met(got, sign, bound))
        for name, got, sign, bound in targets
    )
    return _table(("", "Measured", "Target", "Met"), rows)


def _reader_targets(found: Results) -> str:
    speeds, waits = found["speeds"], found["waits"]
    faster = [
        (f"Speed / the classifier's, {own['tokens']:,} tokens", own["reader"] / own["torch"])
        for own in speeds
    ]
    share = 100 * speeds[-1]["reader"] * found["operations_a_token"] / found["operations_a_second"]
    slower = {name: own["ms"] / own["alone_ms"] for name, own in waits.items()}
    return _verdicts(
        [
            *((name, ratio, "≥", 2.5) for name, ratio in faster),
            ("Share of the int8 matrix-product limit, %", share, "≥", 60),
            ("The 20th turn / a bare request", slower["turn"], "≤", 1.5),
            ("Under a known system prompt / a bare request", slower["system"], "≤", 1.5),
            ("A short request beside eight long ones, p99 / alone", slower["short"], "≤", 3),
        ]
    )


def _reader_speed(found: Results) -> str:
    names = {
        "reader": "The embedded reader",
        "torch": "The classifier, transformers, float32",
        "onnx": "The classifier, ONNX Runtime, int8",
    }
    head = [f"{own['tokens']:,} tokens" for own in found["speeds"]]
    rows = ((title, *(own[name] for own in found["speeds"])) for name, title in names.items())
    text = (
        f"Threads for each: {found['threads']}. The limit of int8 matrix products was "
        f"{found['operations_a_second'] / 1e9:,.0f} billion operations a second. A worker with the "
        f"shipped bundle was ready in {found['ready_seconds']:.1f} s, and its memory peaked at "
        f"{found['megabytes']:,.0f} MB."
    )
    return f"{_table(('Tokens a second', *head), rows)}\n\n{textwrap.fill(text, 100)}"


def _reader_waits(found: Results) -> str:
    names = {
        "turn": "The 20th turn of a chat",
        "system": "A question under a known system prompt",
        "short": "A short request beside eight long ones, p99",
    }
    rows = ((names[name], own["ms"], own["alone_ms"]) for name, own in found["waits"].items())
    return _table(("", "ms", "The new text alone, ms"), rows)


def _calibration(found: Results) -> str:
    size = "{requests:,} requests and {depth} layers of {width:,}".format(**found)
    table = _verdicts([(f"Peak GB, {size}", found["megabytes"] / 1000, "≤", 4)])
    return f"{table}\n\nThe command took {found['ms'] / 1000:.0f} seconds."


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
    """A table without figures says so."""
    rendered = defaultdict(lambda: "Not measured yet.", render(results))
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda marked: f"{marked[1]}\n{rendered[marked[2]]}\n\n{marked[3]}",
        page,
        flags=re.DOTALL,
    )


def write(results: Results) -> None:
    for path in DOCS:
        path.write_text(fill(path.read_text(), results))
