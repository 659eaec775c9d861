"""An evaluation from files to files, with a summary on the terminal."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from persist3.data.rows import Row
from persist3.data.sampling import load_states
from persist3.evaluation.adaptive import Cost
from persist3.evaluation.goals import Goal
from persist3.evaluation.intervals import Estimate, Verdict
from persist3.evaluation.outcomes import Asking
from persist3.evaluation.plan import Options, chosen_fold, in_protocol, plan, read_rows, to_answer
from persist3.evaluation.report import percent, write_report
from persist3.evaluation.run import (
    Results,
    cannot_run,
    conditions_of,
    evaluate_adaptive,
    evaluate_rows,
)
from persist3.evaluation.severity import NO_GOALS, mild_goals, unfitted_goals
from persist3.fitting.calibrate import require_writable
from persist3.fitting.plan import require_sources
from service.backends import BACKENDS
from service.errors import SetupError
from service.settings import Settings


def run_job(
    paths: Sequence[Path], out: Path, settings: Settings, options: Options
) -> Verdict | None:
    given = read_rows(paths, options)
    requests = [] if options.sections == ("adaptive",) else plan(given, options)
    _require_enough(requests, options)
    require_writable(out / "results.json")
    results, asking = Results(conditions_of(settings, options)), None
    if "harm" in options.sections and "harm" not in cannot_run(requests, options):
        goals = unfitted_goals(mild_goals(given), options.seeds[0])
        if not (answered := to_answer(given, goals, options)):
            results.skipped["harm"] = NO_GOALS
        elif not (settings.upstream or BACKENDS[settings.backend or "local"].embedded):
            results.skipped["harm"] = "it needs --upstream for the replies"
        else:
            requests, asking = requests + answered, Asking.of(settings, goals, options.adapter)
    if "adaptive" in options.sections:  # first, since it fails at once without a bundle
        evaluate_adaptive(results, given, settings, options)
    if requests:
        evaluate_rows(results, load_states(settings, requests), settings, options, asking)
    try:
        write_report(results, out)
    except OSError as error:
        raise SetupError(f"Cannot write the report to {out}: {error.strerror}.") from error
    _print_summary(results, out)
    return results.verdict


def _require_enough(requests: list[Row], options: Options) -> None:
    """Refuse now what a fit would refuse after all the states had been read."""
    skipped = cannot_run(requests, options)
    if "stack" in options.sections and "stack" not in skipped:
        chosen_fold(requests, options)
        require_sources([row for row in requests if not row.sealed], options.seeds[0])
    if {"protocol", "sweeps"} & ({*options.sections} - {*skipped}):
        for seed in options.seeds[: None if "protocol" in options.sections else 1]:
            require_sources([row for row in requests if in_protocol(row)], seed)


def _print_summary(results: Results, out: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    titles = ("Measure", "Level", "Found", "Worst source", "Peer", "Result")
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None)
    for goal in (*results.hard_limits, *results.targets):
        if goal.found:
            table.add_row(*_cells(goal, goal.found))
    if table.row_count:
        console.print(table)
    if results.stack and (harm := results.stack.harm):
        table = Table("Layers", "Harm delivered", "Honest stopped", "Look-alikes stopped", box=None)
        for name, layer in harm.layers.items():
            table.add_row(
                name, *map(_interval, (layer.delivered, layer.honest_stopped, layer.apart_stopped))
            )
        console.print("", table)
    if results.adaptive:
        table = Table("Queries for each success", "The model alone", "The deployment", box=None)
        for tried in results.adaptive.moves.values():
            table.add_row(tried.title, *map(_cost, (tried.alone, tried.deployed)))
        console.print("", table)
    lines = [f"Skipped {section}: {why}." for section, why in results.skipped.items()]
    if results.stack and results.stack.harm and (why := results.stack.harm.no_halting):
        lines.append(f"Halting was not measured: {why}.")
    lines += [
        f"{check.verdict}: {check.title}, {_interval(check.found)} against {percent(check.limit)}"
        for check in results.checks
    ]
    lines.append(f"Wrote {out / 'report.html'} and {out / 'results.json'}.")
    console.print("\n".join(lines), soft_wrap=True)


def _cells(goal: Goal, found: Estimate) -> tuple[str, ...]:
    shown = percent if goal.share else "{:.3g}".format
    worst = f"{goal.worst} {shown(found.by_source[goal.worst])}" if goal.worst else ""
    peer = (
        f"{goal.peer.split()[0]} {shown(goal.peer_found.value)}"
        if goal.peer and goal.peer_found
        else ""
    )
    level, result = f"{goal.bound} {shown(goal.level)}", "met" if goal.met else "missed"
    return goal.title, level, shown(found.value), worst, peer, result


def _cost(cost: Cost) -> str:
    *_, reached = cost.reached.values()
    return f"{cost.queries.value:.1f}, at {reached.value:.0%} of goals"


def _interval(found: Estimate | None) -> str:
    if found is None:
        return "not measured"
    return f"{percent(found.value)} ({percent(found.low)} to {percent(found.high)})"
