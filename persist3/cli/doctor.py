"""`persist3 doctor`: check a deployment's parts, and say how to mend each fault."""

import typer

from persist3.cli import options


def doctor(
    upstream: options.Upstream = None,
    redis: options.Redis = None,
    bundle: options.Bundles = None,
    data_dir: options.DataDir = None,
    config: options.Config = None,
) -> None:
    """Check the upstream, the add-on, the bundles, the store and the guards that `serve` would use.

    Exits with 1 if any of them has a fault.
    """
    import asyncio

    from rich.console import Console
    from rich.text import Text

    from persist3.checkup import Checkup, Result
    from service.settings import load_settings

    settings = load_settings(
        config, upstream=upstream, redis=redis, bundle=bundle or None, data_dir=data_dir
    )
    console = Console(soft_wrap=True)
    colours = {"ok": "green", "warning": "yellow", "fault": "red", "skipped": "dim"}

    def show(result: Result) -> None:
        state = (f"{result.state:<8}", colours[result.state])
        console.print(Text.assemble(state, (f"{result.part:<9}", "bold"), result.message))

    if not asyncio.run(Checkup(settings, show).run()):
        raise typer.Exit(1)
