"""`persist3 serve`: run the proxy."""

from typing import Annotated

import typer

from persist3.cli import options


def serve(
    port: Annotated[int | None, typer.Option(help="The callers' port, 8080 by default.")] = None,
    admin_port: options.AdminPort = None,
    host: Annotated[str | None, typer.Option(help="For callers, 127.0.0.1 by default.")] = None,
    upstream: options.Upstream = None,
    redis: options.Redis = None,
    bundle: options.Bundles = None,
    data_dir: options.DataDir = None,
    config: options.Config = None,
    workers: Annotated[int | None, typer.Option(help="Processes, 1 by default.")] = None,
    shadow: Annotated[
        bool | None, typer.Option("--shadow", help="Decide and record, but refuse nothing.")
    ] = None,
) -> None:
    """Run the proxy. Without --upstream, the embedded model writes the replies."""
    from service import server
    from service.settings import load_settings

    settings = load_settings(
        config,
        port=port,
        admin_port=admin_port,
        host=host,
        upstream=upstream,
        redis=redis,
        bundle=bundle or None,
        data_dir=data_dir,
        workers=workers,
        shadow=shadow or None,
    )
    server.serve(settings)
