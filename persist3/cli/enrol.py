"""`persist3 enrol`: learn from reviewed prompts."""

from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options


def enrol(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Labelled prompts and examples of topics, to enrol beside the reviewed ones."
        ),
    ] = None,
    activate: Annotated[
        bool, typer.Option("--activate", help="Serve with the new bundle if it passes its checks.")
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="BUNDLE", help="Write it here, and leave the deployment as it is."),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Start from this, not the active bundle.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="If several are served.")] = None,
    policy: Annotated[
        str,
        typer.Option(metavar="NAME", help="Teach the files to this policy alone."),
    ] = "",
    upstream: options.Upstream = None,
    data_dir: options.DataDir = None,
    redis: options.Redis = None,
    config: options.Config = None,
) -> None:
    """Teach the guards your attacks, honest prompts and topics, and check the result."""
    from persist3.data.prompt_files import refuse_to_overwrite
    from persist3.fitting import deployment
    from persist3.fitting import enrol as job
    from persist3.fitting.calibrate import require_writable, save
    from persist3.fitting.calibration_summary import results
    from persist3.fitting.enrolment_summary import print_outcome
    from persist3.fitting.lessons import as_lesson, large_enough
    from service.errors import SetupError
    from service.models.bundle import SHIPPED, Bundle
    from service.review.examples import REFUSED
    from service.settings import load_settings

    settings = load_settings(config, model=model, upstream=upstream, data_dir=data_dir, redis=redis)
    if policy and not (paths and policy in settings.policies):
        raise SetupError(
            "--policy needs a file of honest prompts, and a policy that the settings have "
            f"({', '.join(settings.policies) or 'they have none: give --config'})."
        )
    stored = activate or out is None
    active = deployment.bundle_to_teach(settings)
    if stored and active is None:
        raise SetupError(
            "No server has run here with that model. Give its --data-dir, --redis or --config, or "
            "write a file with --out."
        )
    if out:
        refuse_to_overwrite(out)
        require_writable(out)
    base = (
        active if active and not bundle else Bundle.load(bundle or [*settings.bundle, SHIPPED][0])
    )
    wanted = active.manifest.model if stored and active else model
    if wanted not in (None, base.manifest.model):
        raise SetupError(f"The bundle {base.id} is for {base.manifest.model}, not for {wanted}.")
    added = deployment.read_examples(paths, policy) if paths else []
    lessons = list(map(as_lesson, deployment.all_examples(settings, added)))
    if not lessons and job.untaught(base).id == base.id:
        raise SetupError(
            "There is nothing to learn from. Confirm prompts as attacks or mark them honest, in "
            "the console or with `persist3 review`, or name a file of labelled prompts."
        )

    outcome = job.enrol(settings, base, lessons)
    print_outcome(outcome, settings.guards.budget)
    if outcome.faults:
        raise typer.Exit(REFUSED)
    known = {source.name for source in base.manifest.sources}
    large = large_enough(lessons, base.manifest.recipe.get("seed", 0))
    for name in sorted({row.source for row in large} - known):
        results.print(
            f"{name!r} is large enough to be one of the detector's sources. To make it one, run "
            "`persist3 calibrate` on your prompt sets with the same --data-dir, --redis or "
            "--config, and activate its bundle."
        )
    new = outcome.bundle
    if out:
        save(new, out)
        results.print(f"Wrote the bundle {new.id} to {out}.")
    if stored and active:
        deployment.publish(settings, new, added, replacing=active if activate else None)
        results.print(
            f"Activated {new.id}. Undo with: persist3 bundles rollback"
            if activate
            else f"Stored {new.id}. Serve with it: persist3 bundles activate {new.id}"
        )
