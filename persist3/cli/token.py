"""`persist3 token`: the operator's token."""

from typing import Annotated

import typer

from persist3.cli import options


def token(
    gateway: Annotated[
        bool, typer.Option("--gateway", help="Print the token that can only ask for verdicts.")
    ] = False,
    data_dir: options.DataDir = None,
    redis: options.Redis = None,
    config: options.Config = None,
) -> None:
    """Print the token for the console and the operator API."""
    from persist3.cli.client import find_token
    from service.review.operator_token import gateway_token
    from service.settings import load_settings

    settings = load_settings(config, data_dir=data_dir, redis=redis)
    operators = find_token(settings)
    print(gateway_token(settings, operators) if gateway else operators)
