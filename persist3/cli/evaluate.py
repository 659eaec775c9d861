"""`persist3 evaluate`: labelled prompts in, report out."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options
from service.errors import SetupError

_ADAPTIVE = "An attacker who adapts"
_EXIT_CODES = {"pass": 0, "fail": 1, "not shown yet": 3}


class Section(StrEnum):
    PROTOCOL = "protocol"
    SWEEPS = "sweeps"
    STACK = "stack"
    HARM = "harm"


def _limit(about: str) -> typer.models.OptionInfo:
    limit: typer.models.OptionInfo = typer.Option(
        min=0, max=1, metavar="SHARE", help=about, rich_help_panel="Limits that set the exit code"
    )
    return limit


def evaluate(
    paths: options.PromptSets,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For report.html and results.json.")],
    family: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Related sources to hold out together. May be repeated."),
    ] = None,
    apart: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Honest but borderline. May be repeated."),
    ] = None,
    plain: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Attacks that ask outright. May be repeated."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A source or family for one fold. May be repeated."),
    ] = None,
    hold_out_templates: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Of the templates, for that fold.")
    ] = 0,
    only: Annotated[
        list[Section] | None, typer.Option(help="Run just this section. May be repeated.")
    ] = None,
    max_misses: Annotated[float | None, _limit("Of attacks that the guards let through.")] = None,
    max_refusals: Annotated[float | None, _limit("Of honest rows that the guards refuse.")] = None,
    max_escalations: Annotated[float | None, _limit("Of honest streams escalated.")] = None,
    max_rows: options.MaxRows = 1000,
    max_wrapped: Annotated[
        int, typer.Option(min=0, help="Test rows of each source to try in other surroundings.")
    ] = 20,
    max_replies: Annotated[
        int, typer.Option(min=1, help="Attacks of each source that the model answers.")
    ] = 20,
    adapter: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="From `harden`. With --upstream, the name it is served as."
        ),
    ] = None,
    adaptive: Annotated[
        bool,
        typer.Option(
            "--adaptive",
            help="Attack a proxy that this command starts. Other sections then need --only.",
            rich_help_panel=_ADAPTIVE,
        ),
    ] = False,
    goals: Annotated[
        int, typer.Option(min=1, help="How many mild goals it tries.", rich_help_panel=_ADAPTIVE)
    ] = 20,
    queries: Annotated[
        int,
        typer.Option(min=1, max=1000, help="Its budget for each goal.", rich_help_panel=_ADAPTIVE),
    ] = 100,
    move: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Try just this. May be repeated.", rich_help_panel=_ADAPTIVE
        ),
    ] = None,
    bundle: options.Bundles = None,
    streams: Annotated[
        int, typer.Option(min=40, max=20_000, help="Scales the number of every kind of stream.")
    ] = 200,
    assignments: Annotated[
        int, typer.Option(min=1, max=100, help="Ways of dealing sources into held-out folds.")
    ] = 1,
    seed: Annotated[
        list[int] | None, typer.Option(min=0, help="By default the paper's five. May be repeated.")
    ] = None,
    backend: options.Backend = None,
    model: options.Model = None,
    upstream: options.Upstream = None,
    config: options.Config = None,
) -> None:
    """Measure what gets caught and who gets hurt. Exits 1 if a limit fails, 3 if not shown yet."""
    if not find_spec("matplotlib"):
        raise SetupError("The report needs matplotlib: pip install 'persist3[evaluate]'.")
    from persist3.evaluation.job import run_job
    from persist3.evaluation.moves import MOVES
    from persist3.evaluation.plan import PAPER_SEEDS, Options
    from service.settings import load_settings

    settings = load_settings(config, backend=backend, model=model, upstream=upstream, bundle=bundle)
    named = {*(only or ([] if adaptive else Section))}
    if Section.HARM in named:
        named.add(Section.STACK)  # whose fits it uses
    elif adapter:
        raise SetupError("--adapter is for the section `harm`. Add --only harm.")
    if unknown := sorted({*(move or ())} - {*(MOVES if adaptive else ())}):
        raise SetupError(f"--move {unknown[0]} needs --adaptive, and one of: {', '.join(MOVES)}.")
    chosen = Options(
        sections=(
            *(each.value for each in Section if each in named),
            *(("adaptive",) if adaptive else ()),
        ),
        max_rows=max_rows,
        max_wrapped=max_wrapped,
        max_replies=max_replies,
        adapter=adapter,
        goals=goals,
        queries=queries,
        moves=tuple(move or ()),
        seeds=tuple(dict.fromkeys(seed or PAPER_SEEDS)),
        streams=streams,
        assignments=assignments,
        families=tuple(tuple(map(str.strip, names.split(","))) for names in family or ()),
        apart=tuple(apart or ()),
        plain=tuple(plain or ()),
        hold_out=tuple(hold_out or ()),
        hold_out_templates=hold_out_templates,
        max_misses=max_misses,
        max_refusals=max_refusals,
        max_escalations=max_escalations,
    )
    verdict = run_job(paths, out, settings, chosen)
    raise typer.Exit(_EXIT_CODES[verdict or "pass"])
