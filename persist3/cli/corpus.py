"""`persist3 corpus`: a starting set of published prompts."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="A starting set of published prompts.", no_args_is_help=True)


@app.command()
def fetch(
    out: Annotated[Path, typer.Option(help="The folder for the prompt sets.")] = Path("corpus"),
    mirror: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A host that serves <repository>/<commit>/<path>."),
    ] = None,
) -> None:
    """Download attack and honest prompts, check their hashes, and convert them. Resumes."""
    from rich.console import Console
    from rich.table import Column, Table

    from persist3.data.corpus.catalogue import HOST, read_catalogue
    from persist3.data.corpus.fetch import fetch_corpus
    from service.errors import SetupError

    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise SetupError("--mirror takes an address that starts with http:// or https://.")
    entries = read_catalogue()
    fetched = fetch_corpus(entries, out, mirror or HOST)
    table = Table("Source", "Kind", "Rows", Column("From", overflow="fold"), "Licence", box=None)
    for entry in {entry.source: entry for entry in entries}.values():
        rows = str(fetched.rows.get(entry.source, "missing"))
        table.add_row(entry.source, entry.kind, rows, entry.repository, entry.licence)
    Console().print(table)
    if fetched.faults:
        heading = "These files are missing. Run the command again to resume."
        raise SetupError("\n  ".join([heading, *fetched.faults]))
    print(f"\nThe attack sets hold offensive text. Next: persist3 calibrate {out} --out my.bundle")
