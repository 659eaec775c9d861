"""Downloads, streamed as JSON Lines or CSV."""

import csv
import io
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Literal

import orjson
from starlette.responses import StreamingResponse

from guards.conversation import Conversation
from service.admin.operations import ServerOperations
from service.admin.views import Data, alarm_data, plain, refused_data
from service.review.kept import latest_text

Subject = Literal["items", "enrolled", "alarms", "shadow", "audit"]
Form = Literal["jsonl", "csv"]

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


async def export(
    ops: ServerOperations, subject: Subject, form: Form, actor: str
) -> StreamingResponse:
    await ops.audit.write(actor, "export", detail=subject)
    rows = _rows(ops, subject)
    return StreamingResponse(
        _csv(rows) if form == "csv" else (orjson.dumps(row) + b"\n" async for row in rows),
        media_type="text/csv" if form == "csv" else "application/jsonl",
        headers={"content-disposition": f'attachment; filename="persist3-{subject}.{form}"'},
    )


async def _rows(ops: ServerOperations, subject: Subject) -> AsyncIterator[Data]:
    match subject:
        case "items":
            async for item in ops.items.all.walk():
                text = await ops.items.texts.get(item.id)
                fields = item.model_dump(exclude={"format", "sketch", "excerpt"})
                who = {"stream": item.stream.id, "user": item.stream.user}
                yield fields | who | _prompt(text.conversation if text else None)
        case "enrolled":  # in the form of a prompt set
            async for example in ops.examples.walk(step=100):
                kind = "attack" if example.attack else "benign"
                source = example.label or f"reviewed-{kind}"
                row = {"id": example.id, "source": source, "kind": kind, "stream": example.stream}
                yield row | _prompt(example.conversation)
        case "alarms":
            async for raised in ops.traffic.alarms.walk():
                yield alarm_data(raised) | {"stream": raised.stream.id, "user": raised.stream.user}
        case "shadow":
            async for refused in ops.traffic.refused.walk():
                yield refused_data(refused)
        case "audit":
            async for act in ops.audit.walk():
                yield plain(act)


def _prompt(conversation: Conversation | None) -> Data:
    chat = conversation.as_chat() if conversation else {}
    last = latest_text(conversation) if conversation else None
    return {"latest": last, "messages": chat.get("messages"), "tools": chat.get("tools")}


async def _csv(rows: AsyncIterator[Data]) -> AsyncIterator[str]:
    header = "\ufeff"  # without it, Excel does not read UTF-8
    async for row in rows:
        text = io.StringIO(newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        if header:
            writer.writerow(row)
        writer.writerow(_cell(name, value) for name, value in row.items())
        yield header + text.getvalue()
        header = ""


def _cell(name: str, value: object) -> object:
    if isinstance(value, float) and name in ("at", "last_at", "expires"):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    if isinstance(value, dict | list):
        return orjson.dumps(value).decode()
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"  # a spreadsheet would run it
    return value
