"""`persist3 replay`: what would have happened to this traffic."""

from pathlib import Path
from typing import Annotated

import typer

from persist3.cli import options


def replay(
    file: Annotated[Path, typer.Argument(help="Rows with `prompt` or `messages`, and `stream`.")],
    bundle: Annotated[
        Path | None, typer.Option(metavar="PATH", help="By default, the one that ships.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    upstream: options.Upstream = None,
    config: options.Config = None,
) -> None:
    """Run recorded prompts through the proxy's decision. Changes no stream, asks for no reply."""
    import asyncio
    import json

    from rich.table import Column, Table

    from persist3.data.prompt_sets import read_prompt_sets
    from persist3.fitting.calibration_summary import results
    from persist3.replay import replay as run
    from service.errors import SetupError
    from service.models.bundle import SHIPPED, Bundle
    from service.settings import load_settings

    settings = load_settings(config, upstream=upstream, bundle=[bundle] if bundle else None)
    if len(settings.bundle) > 1:
        raise SetupError("The settings name several bundles. Choose one with --bundle.")
    rows = read_prompt_sets([file], labelled=False)
    tallies = asyncio.run(run(rows, Bundle.load((settings.bundle or [SHIPPED])[0]), settings))
    if as_json:
        fields = ("stream", "prompts", "blocked", "escalated_at")
        print(json.dumps({"streams": [{f: getattr(t, f) for f in fields} for t in tallies]}))
        return
    numbers = (Column(title, justify="right") for title in ("Prompts", "Blocked", "Escalated at"))
    table = Table(Column("Stream", overflow="fold"), *numbers, "Why", box=None)
    for tally in tallies:
        name = tally.stream if tally.stream.isprintable() else repr(tally.stream)
        counts = (tally.prompts, tally.blocked, tally.escalated_at or "-")
        table.add_row(name, *map(str, counts), tally.reason)
    results.print(table, soft_wrap=False)
