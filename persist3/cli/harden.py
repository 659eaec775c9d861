"""`persist3 harden`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options
from persist3.cli.printing import print_table
from service.errors import SetupError


def harden(
    paths: options.PromptSets,
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="For the adapter.")],
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face name or a folder. By default the embedded model."),
    ] = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A source or family to check on only. May be repeated."),
    ] = None,
    max_perplexity: Annotated[
        float, typer.Option(min=0, metavar="SHARE", help="The rise allowed on honest replies.")
    ] = 0.02,
    max_refusals: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="The rise allowed on look-alikes.")
    ] = 0.02,
    steps: Annotated[int, typer.Option(min=1, help="Of training.")] = 200,
    retain: Annotated[
        float, typer.Option(min=0, help="The weight of honest examples. More stops less harm.")
    ] = 20.0,
    max_rows: Annotated[int, typer.Option(min=10, help="Of each kind.")] = 300,
    max_bytes: Annotated[int, typer.Option(min=1, help="Longer prompts are left out.")] = 4000,
    config: options.Config = None,
) -> None:
    """Train a LoRA adapter that breaks off harmful replies. Exits 3 if it fails its checks."""
    if not find_spec("peft"):
        raise SetupError('Training needs PEFT. In the checkout, run: pip install ".[harden]"')
    from persist3.data.prompt_sets import read_lists, without_injections, without_topics
    from persist3.hardening import job
    from persist3.hardening.checks import Limits
    from persist3.hardening.rerouting import Recipe
    from persist3.hardening.selection import select
    from service.files import write_atomically
    from service.review.examples import REFUSED
    from service.settings import load_settings

    if (out / "config.json").exists():
        raise SetupError(f"{out} holds a model. Give the adapter a folder of its own.")
    settings = load_settings(config, model=model)
    rows, _sealed = read_lists(paths)
    rows = without_injections(without_topics(rows))
    selection = select(rows, hold_out or (), max_rows, max_bytes)
    try:
        hardened = job.harden(selection, settings, Recipe(steps, retain))
        print_table(("ON HELD-OUT GOALS", "ROWS", "BEFORE", "AFTER"), hardened.figures.table(), "")
        if faults := list(hardened.figures.faults(Limits(max_perplexity, max_refusals))):
            typer.echo("\n  ".join(["No adapter was written.", *faults]), err=True)
            typer.echo(
                f"The training is kept in {hardened.checkpoint}, so a run with a higher limit does "
                "not repeat it. To train a gentler adapter, raise --retain.",
                err=True,
            )
            raise typer.Exit(REFUSED)
        for name, data in hardened.files.items():
            write_atomically(out / name, data)
    except OSError as error:
        raise SetupError(f"{error}. The same command resumes the training.") from error
    typer.echo(f"Wrote {out}. Give vLLM `--enable-lora --lora-modules hardened={out}`.")
