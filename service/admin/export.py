"""Downloads, streamed as JSON Lines or CSV, in the order of the console's pages."""

import csv
import io
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import orjson
from pydantic import BaseModel
from starlette.responses import StreamingResponse

from guards.conversation import Conversation
from service.admin import schemas, views
from service.admin.operations import ServerOperations
from service.review.collection import Collection, Stored
from service.review.examples import Example
from service.review.kept import latest_text

Subject = Literal["items", "enrolled", "exchanges", "alarms", "shadow", "audit"]
Form = Literal["jsonl", "csv"]
Row = dict[str, Any]

_STEP = 100
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_PROMPT = "latest", "messages", "tools"
_KEY = "credential", "key_name"
# New columns go last, so that a program that counts them keeps working.
_COLUMNS: dict[Subject, tuple[str, ...]] = {
    "items": (
        *("id", "at", "request_id", "stream", "model", "shadow", "severity", "hits", "ruling"),
        *("label", "user", *_PROMPT, *_KEY, "scored", "excerpt", "policy"),
    ),
    "enrolled": (
        "id",
        "source",
        "kind",
        "stream",
        *_PROMPT,
        "policy",
    ),  # in the form of a prompt set
    "exchanges": ("id", "source", "kind", "stream", *_PROMPT, "reply"),  # likewise
    "alarms": (*schemas.Escalation.model_fields, "stream", "shadow", "user", *_KEY, "stands"),
    "shadow": (
        *("id", "credential", "personal", "user", "refused", "causes", "last_at"),
        *("key_name", "reasons", "policy"),
    ),
    "audit": ("id", "at", "actor", "action", "target", "detail", "user", *_KEY),
}


async def export(
    ops: ServerOperations, subject: Subject, form: Form, actor: str
) -> StreamingResponse:
    await ops.audit.write(actor, "export", detail=subject)
    columns = _COLUMNS[subject]
    rows = ({name: row.get(name) for name in columns} async for row in _rows(ops, subject))
    return StreamingResponse(
        _csv(columns, rows) if form == "csv" else (orjson.dumps(row) + b"\n" async for row in rows),
        media_type="text/csv" if form == "csv" else "application/jsonl",
        headers={"content-disposition": f'attachment; filename="persist3-{subject}.{form}"'},
    )


async def _rows(ops: ServerOperations, subject: Subject) -> AsyncIterator[Row]:
    match subject:
        case "items":  # those that wait, as the review page has them, and then the ruled ones
            grouped = [item.id for group in await views.groups(ops) for item in group]
            waiting = [*grouped, *reversed(await ops.items.queue.ranks())]
            async for items in _batches(ops.items.all, waiting):
                texts = await ops.items.texts.many([item.id for item in items])
                kept = {text.id: text.conversation for text in texts}
                for item in await views.item_rows(ops, items):
                    yield _flat(item, item.stream) | _prompt(kept.get(item.id))
        case "enrolled":
            async for examples in _batches(ops.examples):
                for example in examples:
                    yield _labelled(example)
        case "exchanges":  # an item has its reply if a guard stopped that
            async for examples in _batches(ops.examples):
                texts = await ops.items.texts.many([example.id for example in examples])
                replies = {text.id: text.reply for text in texts}
                for example in examples:
                    if reply := replies.get(example.id):
                        yield _labelled(example) | {"reply": reply}
        case "alarms":
            async for alarms in _batches(ops.traffic.alarms):
                for alarm in await views.alarm_rows(ops, alarms):
                    yield _flat(alarm, alarm.stream)
        case "shadow":
            async for streams in _batches(ops.traffic.refused):
                for refused in await views.refused_rows(ops, streams):
                    yield refused.model_dump()
        case "audit":
            async for acts in _batches(ops.audit):
                for act in await views.act_rows(ops, acts):
                    yield _flat(act, act.caller)


async def _batches[T: Stored](
    collection: Collection[T], first: Iterable[str] = ()
) -> AsyncIterator[list[T]]:
    """Each record once: those with the `first` keys, and then the rest, the highest first."""
    keys = list(dict.fromkeys([*first, *reversed(await collection.ranks())]))
    for start in range(0, len(keys), _STEP):
        yield await collection.many(keys[start : start + _STEP])


def _flat(row: BaseModel, caller: schemas.Caller | None) -> Row:
    return dict(caller or {}) | row.model_dump() | {"stream": caller and caller.id}


def _labelled(example: Example) -> Row:
    kind = "topic" if example.topic else "attack" if example.attack else "benign"
    row = dict(example) | {"source": example.label or f"reviewed-{kind}"}
    return row | {"kind": kind} | _prompt(example.conversation)


def _prompt(conversation: Conversation | None) -> Row:
    return conversation.as_chat() | {"latest": latest_text(conversation)} if conversation else {}


async def _csv(columns: Sequence[str], rows: AsyncIterator[Row]) -> AsyncIterator[str]:
    yield "\ufeff" + _line(columns)  # without that mark, Excel does not read UTF-8
    async for row in rows:
        yield _line(_cell(name, value) for name, value in row.items())


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO(newline="")
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(cells)
    return text.getvalue()


def _cell(name: str, value: object) -> object:
    if isinstance(value, float) and name in ("at", "last_at", "expires"):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    if isinstance(value, dict | list):
        return orjson.dumps(value).decode()
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"  # a spreadsheet would run it
    return value
