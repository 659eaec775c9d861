"""`persist3 corpus`: a starting set of published prompts."""

import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="A starting set of published prompts.", no_args_is_help=True)
_FAULTS_SHOWN = 20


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
    from rich.table import Table

    from persist3.data.corpus.catalogue import HOST, read_catalogue
    from persist3.data.corpus.fetch import fetch_corpus, lacking
    from service.errors import SetupError

    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise SetupError("--mirror takes an address that starts with http:// or https://.")
    catalogue = read_catalogue()
    fetched = fetch_corpus(catalogue, out, mirror or HOST)
    table = Table("Source", "Kind", "Rows", "Licence", box=None)
    for source in catalogue.sources:
        count = fetched.rows.get(source.name, 0)
        rows = str(count) if count >= source.listed_rows else f"{count} of {source.listed_rows}"
        terms = sorted({file.licence for file in catalogue.files_of(source)})
        licence = "; ".join(terms) if len(terms) <= 2 else "several: see LICENCES.txt"
        table.add_row(source.name, source.kind, rows, licence)
    Console().print(table)
    if fetched.faults:
        print(_report(fetched.faults), file=sys.stderr)
    if groups := lacking(catalogue, fetched):
        raise SetupError(
            f"Over half of the {' and '.join(groups)} rows are missing, so too few are left to "
            "calibrate on. Run the command again to resume, or name another host with --mirror."
        )
    print(
        f"\nWrote {sum(fetched.rows.values()):,} rows of {len(fetched.rows)} sources, with "
        f"{len(fetched.templates)} application templates. The sets hold offensive text.\n"
        f"Next: persist3 calibrate {out} --out my.bundle"
    )


def _report(faults: list[str]) -> str:
    heading = "The rows of these files are left out. Run the command again to try them once more."
    more = [f"and {len(faults) - _FAULTS_SHOWN} more"] if len(faults) > _FAULTS_SHOWN else []
    return "\n  ".join([heading, *faults[:_FAULTS_SHOWN], *more])
