"""`persist3 streams`: see, release and escalate callers' streams."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist3.cli.printing import one_line, print_json, print_table, utc
from persist3.cli.remote import Json, Limit, Note, remote

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(help="See, release and escalate streams.", no_args_is_help=True)
StreamId = Annotated[str, typer.Argument(metavar="STREAM", help="Its id.")]


@app.command("list")
@remote
def list_streams(
    client: "Client",
    escalated: Annotated[bool, typer.Option("--escalated", help="Only escalated ones.")] = False,
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List streams, the latest first."""
    streams = list(client.rows("streams", limit=limit, escalated=escalated))
    if as_json:
        return print_json({"data": streams})
    rows = (
        (s["id"], _state(s["escalation"]), s["prompts"], utc(s["last_seen"]), s["user"])
        for s in streams
    )
    print_table(("STREAM", "STATE", "PROMPTS", "LAST SEEN", "USER"), rows, "No such streams.")
    if len(streams) == limit:
        typer.echo("There may be more: raise --limit.", err=True)
    return None


@app.command()
@remote
def show(client: "Client", stream_id: StreamId, as_json: Json = False) -> None:
    """Show a stream, its alarm and its flagged prompts."""
    stream = client.call("GET", "streams", stream_id)
    if as_json:
        return print_json(stream)
    print(f"Stream      {stream['id']} ({'personal' if stream['personal'] else 'shared'})")
    print(f"User        {one_line(stream['user'] or 'none')}")
    print(f"Credential  {stream['credential']}")
    print(f"State       {_state(stream['escalation'])}")
    if (alarm := stream["escalation"]) and alarm["evidence"]:
        evidence = " ".join(f"{value:.3g}" for value in alarm["evidence"] if value is not None)
        print(f"Raised      {utc(alarm['at'])} by {alarm['request_id']}")
        print(f"Evidence    {evidence} (threshold {alarm['threshold']:.3g})")
        print(f"Nearest     {alarm['nearest'] or 'none'}")
    print()
    rows = ((i["id"], i["ruling"] or i["severity"], i["excerpt"]) for i in stream["items"])
    none = "No flagged prompt is kept."
    if stream["id"].startswith("campaign-"):
        none = "A campaign's prompts are under their callers' streams: see `persist3 review list`."
    return print_table(("ITEM", "STATE", "PROMPT"), rows, none)


@app.command()
@remote
def release(client: "Client", stream_id: StreamId, note: Note = "") -> None:
    """Serve a stream again, with an empty window."""
    client.call("DELETE", "streams", stream_id, "escalation", params={"note": note})
    print(f"Released {stream_id}.")


@app.command()
@remote
def escalate(
    client: "Client",
    stream_id: StreamId,
    action: Annotated[
        Literal["block", "strict", "route", "log"] | None,
        typer.Option(help="By default, what an alarm would do."),
    ] = None,
    note: Note = "",
) -> None:
    """Escalate a stream."""
    body = {"action": action, "note": note}
    stream = client.call("PUT", "streams", stream_id, "escalation", json=body)
    print(f"{stream_id} is {_state(stream['escalation'])}.")


def _state(escalation: dict[str, str] | None) -> str:
    return "escalated ({reason}, {action})".format_map(escalation) if escalation else "served"
