"""What the operator can read, as plain data. The API sends it, and the console draws it."""

import asyncio
from collections import Counter
from dataclasses import asdict
from typing import Any

from service.admin.operations import ServerOperations
from service.review.collection import Stored
from service.review.grouping import group
from service.review.items import Item
from service.review.kept import excerpt
from service.review.operations import not_found
from service.review.traffic import Raised, Refused
from service.store.base import Escalation
from service.store.engine import StreamInfo

Data = dict[str, Any]
GROUPED = 1000  # the most urgent items; the rest move up as these are ruled on
_HOURS = 24 * 400


def plain(stored: Stored) -> Data:
    return stored.model_dump(exclude={"format", "sketch"})


def listing(rows: list[Data], offset: int, limit: int, total: int) -> Data:
    return {"data": rows, "total": total, "has_more": offset + limit < total}


def escalation_data(escalation: Escalation) -> Data:
    alarm = escalation.alarm
    fields = {name: getattr(escalation, name) for name in Escalation.__slots__ if name != "alarm"}
    return fields | {name: getattr(alarm, name) for name in alarm.__slots__ if name != "cluster"}


def stream_data(info: StreamInfo) -> Data:
    escalation = info.standing.escalation
    return asdict(info.stream) | {
        "escalated": escalation is not None,
        "escalation": escalation and escalation_data(escalation),
        "closed_conversations": len(info.standing.closed),
        "prompts": info.prompts,
        "first_seen": info.first_seen,
        "last_seen": info.last_seen,
    }


def alarm_data(raised: Raised) -> Data:
    who = {"stream": asdict(raised.stream), "shadow": raised.shadow}
    return escalation_data(raised.escalation) | who


def refused_data(refused: Refused) -> Data:
    counts = {"refused": refused.total, "causes": dict(refused.counts), "last_at": refused.at}
    return asdict(refused.stream) | counts


async def streams(ops: ServerOperations, escalated: bool, offset: int, limit: int) -> Data:
    found = await ops.store.streams(escalated, offset, limit)
    counts = await ops.store.counts()
    total = counts.escalated if escalated else counts.streams
    return listing([stream_data(info) for info in found], offset, limit, total)


async def stream(ops: ServerOperations, stream_id: str) -> Data:
    info = await ops.store.stream(stream_id)
    alarms = await ops.traffic.alarms.many(await ops.traffic.alarms.under(stream_id, 20))
    items = await ops.items.of_stream(stream_id)
    if info:
        data = stream_data(info)
    elif known := [each.stream for each in alarms] + [each.stream for each in items]:
        # It has expired, or was seen in the other of shadow mode and enforcement.
        data = asdict(known[0]) | {"escalated": False, "escalation": None}
    else:
        raise not_found("stream")
    return data | {
        "alarms": [alarm_data(raised) for raised in alarms],
        "items": [plain(item) for item in items],
        "audit": [plain(act) for act in await ops.audit.about(stream_id)],
    }


async def item(ops: ServerOperations, found: Item) -> Data:
    text = await ops.items.texts.get(found.id)
    return plain(found) | {
        "conversation": text and asdict(text.conversation),
        "reply": text and text.reply,
    }


async def request(ops: ServerOperations, request_id: str) -> Data:
    found = await ops.traffic.requests.get(request_id)
    if found is None:
        raise not_found("refused or flagged request")
    items = await ops.items.all.many(found.items)
    return plain(found) | {"items": [await item(ops, each) for each in items]}


async def queue(ops: ServerOperations, offset: int, limit: int) -> Data:
    """Groups of like items, the most severe first."""
    waiting = await ops.items.queue.page(0, GROUPED)
    groups = await asyncio.to_thread(group, waiting)
    rows = [
        {
            "severity": items[0].severity,
            "streams": len({each.stream.id for each in items}),
            "items": [plain(each) for each in items],
        }
        for items in groups[offset : offset + limit]
    ]
    counts = {"waiting": await ops.items.queue.count(), "grouped": len(waiting)}
    return listing(rows, offset, limit, len(groups)) | counts


async def shadow_report(ops: ServerOperations, offset: int, limit: int) -> Data:
    hours = await ops.traffic.hours[True].page(0, _HOURS)
    decisions = sum((hour.counts for hour in hours), Counter[str]())
    rows = [refused_data(each) for each in await ops.traffic.refused.page(offset, limit)]
    return listing(rows, offset, limit, await ops.traffic.refused.count()) | {
        "since": hours[-1].at if hours else None,
        "requests": decisions.total(),
        "decisions": dict(decisions),
    }


async def status(ops: ServerOperations) -> Data:
    runtime, shadow = ops.runtime, ops.settings.shadow
    return {
        "shadow": shadow,
        "problems": runtime.problems(),
        **(await ops.store.counts())._asdict(),
        "waiting": await ops.items.queue.count(),
        "enrolled": await ops.examples.count(),
        "sampled": await ops.sample.count(),
        "bundles": {model: bundle.id for model, bundle in runtime.bundles.items()},
        "switches": await switches(ops),
        "hours": [plain(hour) for hour in await ops.traffic.hours[shadow].page(0, 24)],
    }


async def switches(ops: ServerOperations) -> list[Data]:
    return [switch.model_dump() for switch in (await ops.runtime.controls.poll()).switches]


async def bundles(ops: ServerOperations) -> list[Data]:
    histories = (await ops.runtime.controls.poll()).history.values()
    active = {history[-1] for history in histories}
    previous = {key for history in histories for key in history[-2:-1]}
    return [
        plain(version) | {"active": version.id in active, "previous": version.id in previous}
        for version in await ops.bundles.versions.page(0, 1000)
    ]


async def alarms(ops: ServerOperations, offset: int, limit: int) -> Data:
    rows = [alarm_data(raised) for raised in await ops.traffic.alarms.page(offset, limit)]
    return listing(rows, offset, limit, await ops.traffic.alarms.count())


async def audit(ops: ServerOperations, offset: int, limit: int) -> Data:
    rows = [plain(act) for act in await ops.audit.page(offset, limit)]
    return listing(rows, offset, limit, await ops.audit.count())


async def examples(ops: ServerOperations, offset: int, limit: int) -> Data:
    rows = [
        example.model_dump(exclude={"format", "conversation"})
        | {"excerpt": excerpt(example.conversation).text}
        for example in await ops.examples.page(offset, limit)
    ]
    return listing(rows, offset, limit, await ops.examples.count())


async def enrolment(ops: ServerOperations) -> Data | None:
    run = await ops.enrolment.latest()
    return plain(run) | {"state": run.state} if run else None
