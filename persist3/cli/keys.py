"""`persist3 keys`: callers' API keys, which the server knows by their ids alone."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from persist3.cli.printing import print_json, print_table
from persist3.cli.remote import Json, Limit, remote

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(help="List, identify and name callers' API keys.", no_args_is_help=True)


@app.command("list")
@remote
def list_keys(client: Client, limit: Limit = 100, as_json: Json = False) -> None:
    """List keys: those switched off, then the named ones, then the busiest."""
    keys = list(client.rows("keys", limit=limit))
    return print_json({"data": keys}) if as_json else _print(keys)


@app.command()
@remote
def identify(client: Client, as_json: Json = False) -> None:
    """Find a key's id. It is read from standard input, so that no shell history holds it."""
    key = typer.prompt("API key", hide_input=True) if sys.stdin.isatty() else sys.stdin.readline()
    found = client.call("POST", "keys", "identify", json={"key": key.strip()})
    return print_json(found) if as_json else _print([found])


@app.command()
@remote
def name(
    client: Client,
    key: Annotated[str, typer.Argument(metavar="ID", help="The key's id.")],
    name: Annotated[str, typer.Argument(help="Such as its application. Empty for none.")],
) -> None:
    """Name a key, for the console and the commands to show."""
    _print([client.call("PUT", "keys", key, json={"name": name})])


def _print(keys: list[dict[str, Any]]) -> None:
    rows = ((k["id"], "off" if k["switch"] else "on", k["streams"], k["name"]) for k in keys)
    print_table(("KEY", "STATE", "STREAMS", "NAME"), rows, "No key has been used yet.")
