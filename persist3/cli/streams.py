"""`persist3 streams`: see, release and escalate callers' streams."""

import time
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from persist3.cli.printing import (
    WHOLE,
    key_of,
    one_line,
    print_conflicts,
    print_json,
    print_table,
    scored_text,
    utc,
)
from persist3.cli.remote import Json, Label, Limit, Note, remote
from service.review.visible import visible

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(help="See, release and escalate streams.", no_args_is_help=True)
StreamId = Annotated[str, typer.Argument(metavar="STREAM", help="Its id.")]


@app.command("list")
@remote
def list_streams(
    client: Client,
    escalated: Annotated[bool, typer.Option("--escalated", help="Only escalated ones.")] = False,
    user: Annotated[
        str | None, typer.Option(help="Only this end user's, under every key and in either mode.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="ID", help="Only this key's.")] = None,
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List streams, the latest first."""
    given = {"user": user, "credential": key}.items()
    filters = {name: value for name, value in given if value is not None}
    streams = list(client.rows("streams", limit=limit, escalated=escalated, **filters))
    if as_json:
        return print_json({"data": streams})
    rows = (
        (s["id"], s["state"]["label"], s["prompts"], utc(s["last_seen"]), key_of(s), s["user"])
        for s in streams
    )
    columns = "STREAM", "STATE", "PROMPTS", "LAST SEEN", "KEY", "USER"
    print_table(columns, rows, "No such streams.")
    if len(streams) == limit:
        typer.echo("There may be more: raise --limit.", err=True)
    return None


@app.command()
@remote
def show(client: Client, stream_id: StreamId, as_json: Json = False) -> None:
    """Show a stream, its alarm and its flagged prompts."""
    stream = client.call("GET", "streams", stream_id)
    if as_json:
        return print_json(stream)
    print(f"Stream      {stream['id']} ({'personal' if stream['personal'] else 'shared'})")
    print(f"User        {one_line(stream['user'] or 'none', WHOLE)}")
    print(f"Key         {stream['credential']} {one_line(stream['key_name'])}".rstrip())
    print(f"State       {stream['state']['label']}. {stream['state']['detail']}".rstrip())
    if (alarm := stream["escalation"]) and alarm["evidence"]:
        evidence = " ".join(f"{value:.3g}" for value in alarm["evidence"] if value is not None)
        print(f"Raised      {utc(alarm['at'])} by {alarm['request_id']}")
        print(f"Evidence    {evidence} (threshold {alarm['threshold']:.3g})")
        print(f"Nearest     {alarm['nearest'] or 'none'}")
    print()
    rows = ((i["id"], i["ruling"] or i["severity"], scored_text(i)) for i in stream["items"])
    none = f"No flagged prompt is kept. Enrolled prompts: {len(stream['enrolled'])}."
    if stream["id"].startswith("campaign-"):
        none = "A campaign's prompts are under their callers' streams: see `persist3 review list`."
    return print_table(("ITEM", "STATE", "PROMPT"), rows, none)


@app.command()
@remote
def release(client: Client, stream_id: StreamId, note: Note = "") -> None:
    """Serve a stream again, with an empty window."""
    stream = client.call("DELETE", "streams", stream_id, "escalation", params={"note": note})
    print(f"Released {stream_id}. {stream['state']['detail']}".rstrip())


@app.command("false-alarm")
@remote
def false_alarm(client: Client, stream_id: StreamId, label: Label = "", note: Note = "") -> None:
    """Release a stream, mark its alarm's prompts honest, and enrol them."""
    body = {"label": label, "note": note}
    done = client.call("POST", "streams", stream_id, "false-alarm", json=body)
    print(f"Released {stream_id}. Prompts marked honest: {done['marked']}.")
    print_conflicts(done["conflicts"])
    if done["enrolment"]:
        _follow_enrolment(client)
    elif done["enrolled"]:
        print("They are not learnt yet. Run `persist3 enrol --activate`.")
    else:
        print("There is no kept text to learn from.")


@app.command()
@remote
def escalate(
    client: Client,
    stream_id: StreamId,
    action: Annotated[
        Literal["block", "strict", "route", "log"] | None,
        typer.Option(help="By default, `block` for a person and `strict` for a shared stream."),
    ] = None,
    note: Note = "",
) -> None:
    """Escalate a stream."""
    body = {"action": action, "note": note}
    stream = client.call("PUT", "streams", stream_id, "escalation", json=body)
    print(f"{stream_id} is escalated. {stream['state']['detail']}")


def _follow_enrolment(client: Client) -> None:
    shown = ""
    while True:
        run = client.call("GET", "enrolment")
        print(visible(run["output"].removeprefix(shown)), end="", flush=True)
        shown = run["output"]
        if run["state"] != "running":
            break
        time.sleep(1)
    if run["state"] != "activated":
        typer.echo(f"The enrolment ended as {run['state']}. The release stands.", err=True)
        raise typer.Exit(run["exit_code"] or 1)
