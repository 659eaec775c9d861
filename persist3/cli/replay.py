"""`persist3 replay`: what would have happened to this traffic."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from persist3.cli import options

if TYPE_CHECKING:
    from guards.base import Verdict
    from persist3.replay import Refused


def replay(
    file: Annotated[Path, typer.Argument(help="Rows with `prompt` or `messages`, and `stream`.")],
    bundle: Annotated[
        Path | None, typer.Option(metavar="PATH", help="By default, the one that ships.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    upstream: options.Upstream = None,
    config: options.Config = None,
) -> None:
    """Run recorded prompts through the proxy's decision. Changes no stream, asks for no reply."""
    import asyncio
    import json

    from rich.table import Column, Table

    from persist3.data.prompt_sets import read_prompt_sets
    from persist3.fitting.calibration_summary import results
    from persist3.replay import replay as run
    from service.errors import SetupError
    from service.models.bundle import SHIPPED, Bundle
    from service.settings import load_settings

    settings = load_settings(config, upstream=upstream, bundle=[bundle] if bundle else None)
    if len(settings.bundle) > 1:
        raise SetupError("The settings name several bundles. Choose one with --bundle.")
    rows = read_prompt_sets([file], labelled=False)
    loaded = Bundle.load((settings.bundle or [SHIPPED])[0])
    tallies, refused = asyncio.run(run(rows, loaded, settings))
    if as_json:
        fields = ("stream", "prompts", "blocked", "escalated_at")
        streams = [{f: getattr(t, f) for f in fields} for t in tallies]
        print(json.dumps({"streams": streams, "refused": [*map(_as_json, refused)]}))
        return
    for row in refused:
        why = "; ".join(map(_described, row.hits)) or row.cause
        print(f"{_printable(row.place)}: refused for {_printable(row.stream)}: {why}")
    numbers = (Column(title, justify="right") for title in ("Prompts", "Blocked", "Escalated at"))
    table = Table(Column("Stream", overflow="fold"), *numbers, "Why", box=None)
    for tally in tallies:
        counts = (tally.prompts, tally.blocked, tally.escalated_at or "-")
        table.add_row(_printable(tally.stream), *map(str, counts), tally.reason)
    results.print(table, soft_wrap=False)


def _as_json(row: Refused) -> dict[str, Any]:
    file, _, line = row.place.rpartition(":")
    where = {"item" if line.startswith("item") else "line": int(line.removeprefix("item"))}
    hits = [{"guard": hit.guard, **hit.details()} for hit in row.hits]
    return {"file": file, **where, "stream": row.stream, "cause": row.cause, "hits": hits}


def _described(hit: Verdict) -> str:
    parts = [f"guard {hit.guard}", hit.head and f"head {hit.head}"]
    if at := hit.stretch:
        parts.append(f"characters {at.start} to {at.end} of text {at.text}")
    return ", ".join(filter(None, parts))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
