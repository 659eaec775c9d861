"""From rows and their states to the results of an evaluation."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from persist3.data.progress import progress
from persist3.data.rows import Row
from persist3.data.sampling import Loaded, build_sample
from persist3.evaluation import goals
from persist3.evaluation.adaptive import Adaptive, run_adaptive
from persist3.evaluation.intervals import Verdict, overall
from persist3.evaluation.outcomes import Asking
from persist3.evaluation.plan import Options, in_protocol
from persist3.evaluation.protocol import (
    LEAST_SOURCES,
    Protocol,
    Summary,
    folds,
    run_protocol,
    run_sweeps,
)
from persist3.evaluation.request_set import RequestSet
from persist3.evaluation.stack import Stack, run_stack
from service.errors import SetupError
from service.settings import Settings

FORMAT = 2


@dataclass(slots=True)
class Results:
    conditions: dict[str, Any]
    format: int = FORMAT
    verdict: Verdict | None = None  # None if no limit was given
    checks: list[goals.Check] = field(default_factory=list)
    hard_limits: list[goals.Goal] = field(default_factory=list)
    targets: list[goals.Goal] = field(default_factory=list)
    protocol: Protocol | None = None
    sweeps: dict[str, dict[str, dict[str, Summary]]] | None = None
    stack: Stack | None = None
    adaptive: Adaptive | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # sections, and why
    seconds: dict[str, float] = field(default_factory=dict)


def evaluate_rows(
    results: Results, loaded: Loaded, settings: Settings, options: Options, asking: Asking | None
) -> None:
    """The sections that work on hidden states."""
    results.conditions |= {
        "model": loaded.info.name,
        "backend": loaded.backend,
        "layers": list(loaded.states.layers),
        "requests": len(loaded.rows),
        "sources": _sources(loaded.rows),
    }
    results.skipped |= cannot_run(loaded.rows, options)
    sections = [section for section in options.sections if section not in results.skipped]

    if {"protocol", "sweeps"} & {*sections}:
        kept = np.flatnonzero([in_protocol(row) for row in loaded.rows])
        rows, states = [loaded.rows[row] for row in kept], loaded.states.take(kept)
        samples = {seed: build_sample(rows, states, seed) for seed in options.seeds}
        sources = len({row.source for row in rows})
        if "protocol" in sections:
            with _timed(results, "protocol"), progress("Protocol", sources * len(samples)) as step:
                each = folds(samples, options.streams, step)
                results.protocol = run_protocol(each)
        if "sweeps" in sections:
            with _timed(results, "sweeps"), progress("Sweeps", sources) as step:
                first = {options.seeds[0]: samples[options.seeds[0]]}
                each = folds(first, options.streams, step)
                results.sweeps = run_sweeps(each, states.layers)

    if "stack" in sections:
        with _timed(results, "stack"):
            requests = RequestSet(loaded.rows, loaded.states, options.seeds[0])
            results.stack = run_stack(requests, settings, options, asking)
        results.hard_limits += goals.hard_limits(results.stack)
        results.targets += goals.targets(results.stack)
        if results.stack.harm:
            results.targets += goals.harm_targets(results.stack.harm)
        elif asking:
            results.skipped["harm"] = "no source with a mild goal is held out"
        results.checks += goals.gate(results.stack, options)
    if results.checks:
        results.verdict = overall(check.verdict for check in results.checks)


def evaluate_adaptive(
    results: Results, rows: Sequence[Row], settings: Settings, options: Options
) -> None:
    with _timed(results, "adaptive"):
        results.adaptive = run_adaptive(rows, settings, options)
    results.targets.append(goals.adaptive_target(results.adaptive))


def cannot_run(rows: Sequence[Row], options: Options) -> dict[str, str]:
    """The sections that these rows cannot support. Raises if that leaves nothing to show."""
    reasons = {}
    if len({row.source for row in rows if in_protocol(row)}) < LEAST_SOURCES:
        why = f"it needs {LEAST_SOURCES} attack sources of single prompts"
        reasons = {"protocol": why, "sweeps": why}
    if len({row.attack for row in rows if not row.sealed}) < 2:
        why = "it needs both attacks and honest prompts that are not sealed"
        reasons |= {"stack": why, "harm": why}
    skipped: dict[str, str] = {
        name: why for name, why in reasons.items() if name in options.sections
    }
    limited = {options.max_misses, options.max_refusals, options.max_escalations} != {None}
    if limited and ("stack" in skipped or "stack" not in options.sections):
        why = skipped.get("stack", "--only leaves it out")
        raise SetupError(f"Limits apply to the section `stack`, but {why}.")
    if skipped.keys() == {*options.sections}:
        faults = "; ".join(f"{name}: {why}" for name, why in skipped.items())
        raise SetupError(f"There is nothing to evaluate ({faults}).")
    return skipped


@contextmanager
def _timed(results: Results, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    results.seconds[name] = round(time.perf_counter() - started, 1)


def conditions_of(settings: Settings, options: Options) -> dict[str, Any]:
    return {
        "version": version("persist3"),
        "date": datetime.now(UTC).date().isoformat(),
        "options": options,
        "guards": {name: own.action for name, own in settings.guards.prompt_guards().items()},
        "guard_budget": settings.guards.budget,
    }


def _sources(rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
    given = {row.id: row for row in rows if not row.context}
    counts = Counter(row.source for row in given.values())
    examples = {row.source: row for row in given.values()}
    kinds = defaultdict(set)
    for row in given.values():
        kinds[row.source].add("attack" if row.attack else "benign")
    return {
        source: {
            "kind": " and ".join(sorted(kinds[source])),
            "rows": counts[source],
            "family": row.family,
            "apart": row.apart,
            "sealed": row.sealed,
        }
        for source, row in sorted(examples.items())
    }
