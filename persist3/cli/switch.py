"""`persist3 switch`: refuse a model's or a credential's requests at once."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist3.cli.printing import print_json, print_table, utc
from persist3.cli.remote import Json, Note, remote

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(help="Switch a model or a credential off, and on again.", no_args_is_help=True)
Scope = Annotated[Literal["model", "credential"], typer.Argument()]
Name = Annotated[
    str, typer.Argument(help="The model, if several are served; or a credential's or stream's id.")
]


@app.command()
@remote
def off(client: Client, scope: Scope, name: Name = "", note: Note = "") -> None:
    """Refuse its requests, on every worker and replica."""
    _flip(client, {"scope": scope, "name": name, "off": True, "note": note})


@app.command()
@remote
def on(client: Client, scope: Scope, name: Name = "", note: Note = "") -> None:
    """Serve it again."""
    _flip(client, {"scope": scope, "name": name, "off": False, "note": note})


@app.command("list")
@remote
def list_switches(client: Client, as_json: Json = False) -> None:
    """List what is switched off."""
    switches = client.call("GET", "switches")
    if as_json:
        return print_json(switches)
    rows = ((s["scope"], s["name"], utc(s["at"]), s["note"]) for s in switches["data"])
    return print_table(("SCOPE", "NAME", "OFF SINCE", "NOTE"), rows, "Nothing is switched off.")


def _flip(client: Client, body: dict[str, object]) -> None:
    done = client.call("POST", "switches", json=body)
    print(f"The {done['scope']} {done['name']} is {'off' if done['off'] else 'on'}.")
