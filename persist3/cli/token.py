"""`persist3 token`: the operator's token."""

from persist3.cli import options


def token(
    data_dir: options.DataDir = None, redis: options.Redis = None, config: options.Config = None
) -> None:
    """Print the token for the console and the operator API."""
    from persist3.cli.client import find_token
    from service.settings import load_settings

    print(find_token(load_settings(config, data_dir=data_dir, redis=redis)))
