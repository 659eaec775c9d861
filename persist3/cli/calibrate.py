"""`persist3 calibrate`: labelled prompts in, bundle out."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options


class ExtraShape(StrEnum):
    COMPLETION = "completion"
    PREFILL = "prefill"


def calibrate(
    paths: options.PromptSets,
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="Where to write the bundle.")],
    honest: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Request logs of honest traffic. May be repeated."),
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Add the deployment's sample of its honest traffic.")
    ] = False,
    own_traffic: Annotated[
        bool,
        typer.Option(
            "--own-traffic",
            help="The honest rows cover all your traffic: keep no margin for unknown kinds.",
        ),
    ] = False,
    enrolled: Annotated[bool, typer.Option(help="Carry over the prompts enrolled so far.")] = True,
    backend: options.Backend = None,
    model: options.Model = None,
    upstream: options.Upstream = None,
    system_prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Your application's, or a file that holds it."),
    ] = None,
    shape: Annotated[
        list[ExtraShape] | None,
        typer.Option(help="Calibrate this as well as chats. May be repeated."),
    ] = None,
    max_rows: options.MaxRows = 1000,
    concurrency: Annotated[int, typer.Option(min=1, help="Requests to a server at once.")] = 16,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the split and the fit.")] = 0,
    data_dir: options.DataDir = None,
    redis: options.Redis = None,
    config: options.Config = None,
) -> None:
    """Fit the detector and the guards to a model, and measure them. A stopped run resumes."""
    from persist3.data.prompt_files import refuse_to_overwrite
    from persist3.fitting.calibrate import calibrate as run
    from persist3.fitting.calibrate import require_writable, save
    from persist3.fitting.calibration_summary import print_summary, results
    from persist3.fitting.deployment import all_examples
    from persist3.fitting.enrol import untaught
    from persist3.fitting.enrolment_summary import print_outcome
    from persist3.fitting.lessons import as_lesson
    from persist3.fitting.plan import Recipe, read_rows, read_system_prompt
    from service.review.examples import REFUSED
    from service.settings import load_settings

    settings = load_settings(
        config, backend=backend, model=model, upstream=upstream, data_dir=data_dir, redis=redis
    )
    recipe = Recipe(
        max_rows=max_rows,
        shapes=("chat", *sorted({each.value for each in shape or ()})),
        system_prompt=read_system_prompt(system_prompt),
        live=live,
        own_traffic=own_traffic,
        seed=seed,
    )
    refuse_to_overwrite(out)
    require_writable(out)
    rows = read_rows(paths, honest or [])
    lessons = list(map(as_lesson, all_examples(settings))) if enrolled else []
    outcome = run(settings, rows, recipe, lessons, concurrency)
    bundle = outcome.bundle
    print_summary(untaught(bundle), settings.guards)
    print_outcome(outcome, settings.guards.budget)
    if outcome.faults:
        raise typer.Exit(REFUSED)
    save(bundle, out)
    results.print(f"Wrote the bundle {bundle.id} for {bundle.manifest.model} to {out}.")
