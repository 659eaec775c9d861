"""`persist3 review`: the review queue, the reports, and what is kept."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from persist3.cli.printing import key_of, print_conflicts, print_json, print_table, scored_text, utc
from persist3.cli.remote import Json, Label, Limit, remote

if TYPE_CHECKING:
    from persist3.cli.client import Client

app = typer.Typer(
    help="Review flagged prompts; reports, exports and erasure.", no_args_is_help=True
)
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Of items or of requests.")]


@app.command("list")
@remote
def list_groups(client: Client, limit: Limit = 20, as_json: Json = False) -> None:
    """List the groups that wait for review, the most severe first."""
    groups = list(client.rows("review", limit=limit))
    if as_json:
        return print_json({"data": groups})
    rows = (
        (number, item["severity"], item["id"], scored_text(item))
        for number, group in enumerate(groups, 1)
        for item in group["items"]
    )
    return print_table(("GROUP", "SEVERITY", "ITEM", "PROMPT"), rows, "Nothing waits for review.")


@app.command()
@remote
def show(
    client: Client,
    key: Annotated[str, typer.Argument(metavar="ID", help="Of an item, or of a refused request.")],
) -> None:
    """Print an item or a request as JSON, with what each check said."""
    print_json(client.call("GET", "review" if "." in key else "requests", key))


@app.command()
@remote
def honest(client: Client, ids: Ids, label: Label = "") -> None:
    """Mark prompts honest."""
    _rule(client, ids, "honest", label)


@app.command()
@remote
def attack(client: Client, ids: Ids, label: Label = "") -> None:
    """Confirm prompts as an attack."""
    _rule(client, ids, "attack", label)


@app.command()
@remote
def dismiss(client: Client, ids: Ids) -> None:
    """Take prompts out of the queue, and learn nothing from them."""
    client.call("POST", "review", json={"ids": ids, "ruling": "dismissed"})
    print("Dismissed.")


@app.command()
@remote
def shadow(
    client: Client,
    reset: Annotated[bool, typer.Option("--reset", help="Start the report afresh.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="At most this many streams.")] = 50,
    as_json: Json = False,
) -> None:
    """Report who would have been refused in shadow mode."""
    report = client.call("DELETE" if reset else "GET", "shadow", params={"limit": limit})
    if as_json:
        return print_json(report)
    if not report["requests"]:
        return print("The report is empty: it no request has been seen in shadow mode.")
    refused, unchecked = (report["decisions"].get(name, 0) for name in ("refused", "unchecked"))
    print(
        f"Since {utc(report['since'])}: {refused:,} of {report['requests']:,} requests "
        f"({refused / report['requests']:.2%}) would have been refused, "
        f"in {report['total']:,} streams. {unchecked:,} could not be checked.\n"
    )
    for name, counts in sorted(report["policies"].items()):
        print(f"The policy {name}: {counts.get('refused', 0):,} of {sum(counts.values()):,}.")
    rows = (
        (s["id"], s["refused"], ", ".join(s["reasons"]), key_of(s), s["user"])
        for s in report["data"]
    )
    return print_table(("STREAM", "REFUSED", "CAUSES", "KEY", "USER"), rows, "Nobody.")


@app.command()
@remote
def audit(client: Client, limit: Limit = 50, as_json: Json = False) -> None:
    """Show who did what, the latest first."""
    acts = list(client.rows("audit", limit=limit))
    if as_json:
        return print_json({"data": acts})
    rows = ((utc(a["at"]), a["actor"], a["action"], _target(a), a["detail"]) for a in acts)
    return print_table(("WHEN", "WHO", "ACTION", "ON", "DETAIL"), rows, "Nothing so far.")


@app.command()
@remote
def export(
    client: Client,
    subject: Annotated[
        Literal["items", "enrolled", "exchanges", "alarms", "shadow", "audit"], typer.Argument()
    ],
    out: Annotated[Path, typer.Option(dir_okay=False, help="A .csv file, or else JSON Lines.")],
) -> None:
    """Save flagged prompts, ruled ones or their replies, alarms, or the shadow or audit list."""
    client.save(out, "export", f"{subject}.{'csv' if out.suffix.lower() == '.csv' else 'jsonl'}")


@app.command()
@remote
def erase(
    client: Client,
    stream: Annotated[str | None, typer.Option(help="All that is kept of this stream.")] = None,
    user: Annotated[
        str | None, typer.Option(help="All that is kept of this end user, under every key.")
    ] = None,
    older_than: Annotated[float | None, typer.Option(min=0, metavar="DAYS")] = None,
    enrolled: Annotated[
        bool, typer.Option("--enrolled", help="With --older-than: enrolled prompts too.")
    ] = False,
    prompt: Annotated[str | None, typer.Option(metavar="ID", help="One enrolled prompt.")] = None,
) -> None:
    """Erase kept prompts for good."""
    if [stream, user, older_than, prompt].count(None) != 3:
        raise typer.BadParameter("Give one of --stream, --user, --older-than and --prompt.")
    if stream is not None:
        answer = client.call("DELETE", "streams", stream, "text")
    elif user is not None:
        answer = client.call("DELETE", "users", params={"user": user})
    elif prompt is not None:
        answer = client.call("DELETE", "enrolled", prompt)
    else:
        params = {"older_than_days": older_than, "enrolled": enrolled}
        answer = client.call("DELETE", "text", params=params)
    print(f"Prompts erased: {answer['erased']}.")
    if traces := answer.get("traces"):
        print(
            f"Also erased: past alarms {traces['alarms']}, sampled states {traces['samples']}, "
            f"rows of the shadow report {traces['report_rows']}, user ids {traces['user_ids']}."
        )


def _target(act: dict[str, Any]) -> str:
    caller = act["caller"]
    known = caller and ", ".join(filter(None, (caller["user"], f"key {key_of(caller)}")))
    return f"{act['target']} ({known})" if known else str(act["target"])


def _rule(client: Client, ids: list[str], ruling: str, label: str) -> None:
    answer = client.call("POST", "review", json={"ids": ids, "ruling": ruling, "label": label})
    print(f"Prompts kept for `persist3 enrol` to learn from: {answer['enrolled']}.")
    print_conflicts(answer["conflicts"])
