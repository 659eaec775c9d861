"""Commands that act on a running server, and the flags that say which one."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from persist3.cli import options

if TYPE_CHECKING:
    from persist3.cli.client import Client

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Label = Annotated[str, typer.Option(help="A name for this kind of prompt.")]
Limit = Annotated[int, typer.Option(min=1, help="At most this many.")]
Note = Annotated[str, typer.Option(help="Why, for the audit trail.")]
Url = Annotated[
    str | None,
    typer.Option(envvar="PERSIST3_ADMIN_URL", help="The operator port of a server elsewhere."),
]


def _connect(
    *,
    admin_port: options.AdminPort = None,
    url: Url = None,
    data_dir: options.DataDir = None,
    redis: options.Redis = None,
    config: options.Config = None,
) -> Client:
    from persist3.cli.client import Client
    from service.settings import load_settings

    return Client(load_settings(config, admin_port=admin_port, data_dir=data_dir, redis=redis), url)


def remote(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, its `Client`, with the flags that make one."""
    # `Client` is imported only once a command runs.
    flags = inspect.signature(_connect, annotation_format=Format.FORWARDREF).parameters
    _, *own = inspect.signature(command, annotation_format=Format.FORWARDREF).parameters.values()

    def run(**given: Any) -> None:
        client = _connect(**{name: given.pop(name) for name in flags})
        command(client, **given)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature([*own, *flags.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags.values())}
    return run
