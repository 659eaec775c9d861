"""`persist3 bundles`: the versions of each model's bundle on a running server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from persist3.cli.printing import print_json, print_table, utc
from persist3.cli.remote import Json, remote

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(help="Upload, activate and roll back bundles.", no_args_is_help=True)
BundleId = Annotated[str, typer.Argument(metavar="BUNDLE", help="Its id.")]


@app.command("list")
@remote
def list_bundles(client: Client, as_json: Json = False) -> None:
    """List the stored bundles, the newest first."""
    bundles = client.call("GET", "bundles")
    if as_json:
        return print_json(bundles)
    rows = (
        (
            each["id"],
            "active" if each["active"] else "previous" if each["previous"] else "",
            each["manifest"]["model"],
            utc(each["at"]),
            each["actor"],
        )
        for each in bundles["data"]
    )
    return print_table(("BUNDLE", "STATE", "MODEL", "ADDED", "BY"), rows, "No bundle is stored.")


@app.command()
@remote
def upload(
    client: Client, file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
) -> None:
    """Store a bundle without activating it, and print its id."""
    print(_upload(client, file))


@app.command()
@remote
def activate(
    client: Client, bundle: Annotated[str, typer.Argument(help="An id, or a file.")]
) -> None:
    """Serve with a bundle, on every worker and replica."""
    bundle_id = _upload(client, Path(bundle)) if Path(bundle).is_file() else bundle
    client.call("POST", "bundles", bundle_id, "activate")
    print(f"Activated {bundle_id}. Undo with: persist3 bundles rollback")


@app.command()
@remote
def rollback(
    client: Client, model: Annotated[str, typer.Option(help="If several are served.")] = ""
) -> None:
    """Go back to the bundle that was active before."""
    answer = client.call("POST", "bundles", "rollback", params={"model": model})
    print(f"Rolled back to {answer['active']}.")


@app.command()
@remote
def download(
    client: Client, bundle_id: BundleId, out: Annotated[Path, typer.Option(dir_okay=False)]
) -> None:
    """Save a stored bundle as a file."""
    client.save(out, "bundles", bundle_id)


def _upload(client: Client, file: Path) -> str:
    return str(client.call("POST", "bundles", content=file.read_bytes())["id"])
