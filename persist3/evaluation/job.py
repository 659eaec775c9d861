"""An evaluation from files to files, with a summary on the terminal."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.table import Table

from detector.paper.sources import source_names
from detector.states import States
from persist3.data.rows import Row
from persist3.data.sampling import build_sample, load_states
from persist3.evaluation.intervals import Estimate, Verdict
from persist3.evaluation.plan import Options, in_protocol, plan, read_rows
from persist3.evaluation.report import percent, write_report
from persist3.evaluation.run import Results, cannot_run, evaluate_rows
from persist3.fitting.calibrate import require_writable
from service.errors import SetupError
from service.settings import Settings


def run_job(
    paths: Sequence[Path], out: Path, settings: Settings, options: Options
) -> Verdict | None:
    given = read_rows(paths, options)
    requests = plan(given, options)
    _require_enough(requests, options)
    require_writable(out / "results.json")
    results = evaluate_rows(load_states(settings, requests), settings, options)
    try:
        write_report(results, out)
    except OSError as error:
        raise SetupError(f"Cannot write the report to {out}: {error.strerror}.") from error
    _print_summary(results, out)
    return results.verdict


def _require_enough(requests: list[Row], options: Options) -> None:
    """Refuse now what a fit would refuse after all the states had been read."""
    skipped = cannot_run(requests, options)
    checks = []
    for section in (section for section in options.sections if section not in skipped):
        rows = [r for r in requests if (not r.sealed if section == "stack" else in_protocol(r))]
        checks += [(rows, seed) for seed in options.seeds[: None if section == "protocol" else 1]]
    for rows, seed in checks:
        source_names(build_sample(rows, States((), np.empty((len(rows), 0, 0), np.uint16)), seed))


def _print_summary(results: Results, out: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table("Measure", "Level", "Found", "Result", box=None)
    for goal in (*results.hard_limits, *results.targets):
        if goal.found:
            level = percent(goal.level) if goal.share else f"{goal.level:g}"
            found = percent(goal.found.value) if goal.share else f"{goal.found.value:g}"
            table.add_row(
                goal.title, f"{goal.bound} {level}", found, "met" if goal.met else "missed"
            )
    if table.row_count:
        console.print(table)
    lines = [f"Skipped {section}: {why}." for section, why in results.skipped.items()]
    lines += [
        f"{check.verdict}: {check.title}, {_interval(check.found)} against {percent(check.limit)}"
        for check in results.checks
    ]
    lines.append(f"Wrote {out / 'report.html'} and {out / 'results.json'}.")
    console.print("\n".join(lines), soft_wrap=True)


def _interval(found: Estimate | None) -> str:
    if found is None:
        return "not measured"
    return f"{percent(found.value)} ({percent(found.low)} to {percent(found.high)})"
