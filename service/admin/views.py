"""What the operator can read. The API sends it, and the console draws it."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence

from service.admin import schemas
from service.admin.callers import Callers, caller_of
from service.admin.operations import ServerOperations
from service.admin.schemas import MOST_IDS, Listing
from service.review.audit import Act
from service.review.bundles import prompts_taught
from service.review.errors import not_found
from service.review.examples import Example
from service.review.grouping import group
from service.review.items import Item
from service.review.kept import excerpt
from service.review.traffic import Raised, Refused
from service.store.base import Stream

_HOURS = 24 * 400
_OF_ONE_STREAM = 100


def listing[T](rows: list[T], offset: int, limit: int, total: int) -> Listing[T]:
    return Listing(data=rows, total=total, has_more=offset + limit < total)


async def stream_rows(ops: ServerOperations, streams: Sequence[Stream]) -> list[schemas.Stream]:
    return list(map((await Callers.read(ops, streams)).stream, streams))


async def alarm_rows(ops: ServerOperations, alarms: Sequence[Raised]) -> list[schemas.Alarm]:
    return list(map((await Callers.read(ops, (each.stream for each in alarms))).alarm, alarms))


async def item_rows(ops: ServerOperations, items: Sequence[Item]) -> list[schemas.Item]:
    callers = await _named(ops, (each.stream for each in items))
    return [schemas.Item.model_validate(dict(it, stream=callers[it.stream])) for it in items]


async def act_rows(ops: ServerOperations, acts: Sequence[Act]) -> list[schemas.Act]:
    """Callers are looked up, and not stored in the trail, so that erasure removes them from it."""
    callers = await _callers(ops, (act.target for act in acts))
    return [schemas.Act(**dict(act), caller=callers.get(act.target)) for act in acts]


async def enrolled_rows(
    ops: ServerOperations, examples: Sequence[Example]
) -> list[schemas.Enrolled]:
    callers, rows = await _callers(ops, (example.stream for example in examples)), []
    for example in examples:
        shown = excerpt(example.conversation, example.scored.stretch if example.scored else None)
        caller, marked = callers.get(example.stream), (shown.start, shown.end)
        rows.append(
            schemas.Enrolled(**dict(example), caller=caller, excerpt=shown.text, marked=marked)
        )
    return rows


async def refused_rows(ops: ServerOperations, rows: Sequence[Refused]) -> list[schemas.Refused]:
    def causes(refused: Refused) -> Counter[str]:
        counts = refused.counts.items()
        return sum((Counter({key.partition(":")[0]: n}) for key, n in counts), Counter[str]())

    callers = await _named(ops, (each.stream for each in rows))
    return [
        schemas.Refused(
            **dict(callers[each.stream]),
            refused=each.total,
            causes=causes(each),
            reasons=dict(each.counts.most_common()),
            last_at=each.at,
        )
        for each in rows
    ]


async def streams(
    ops: ServerOperations, escalated: bool, offset: int, limit: int
) -> Listing[schemas.Stream]:
    found, total = await ops.modes.page(escalated, offset, limit)
    return listing(await stream_rows(ops, [info.stream for info in found]), offset, limit, total)


async def stream(ops: ServerOperations, stream_id: str) -> schemas.Stream:
    """It may have expired, or have been seen only in the other mode."""
    if known := await ops.directory.describe([stream_id]):
        return (await stream_rows(ops, [known[stream_id]]))[0]
    raise not_found("stream")


async def whole_stream(ops: ServerOperations, stream_id: str) -> schemas.WholeStream:
    alarms, examples = ops.traffic.alarms, ops.examples
    return schemas.WholeStream(
        **dict(await stream(ops, stream_id)),
        alarms=await alarm_rows(ops, await alarms.many(await alarms.under(stream_id, 20))),
        items=await item_rows(ops, await ops.items.of_stream(stream_id, _OF_ONE_STREAM)),
        enrolled=await enrolled_rows(
            ops, await examples.many(await examples.under(stream_id, _OF_ONE_STREAM))
        ),
        audit=await act_rows(ops, await ops.audit.about(stream_id)),
    )


async def whole_item(ops: ServerOperations, item: Item) -> schemas.WholeItem:
    text = await ops.items.texts.get(item.id)
    return schemas.WholeItem(
        **dict((await item_rows(ops, [item]))[0]),
        conversation=text.conversation if text else None,
        reply=text.reply if text else None,
    )


async def whole_enrolled(ops: ServerOperations, example_id: str) -> schemas.WholeEnrolled:
    example = await ops.examples.get(example_id)
    if example is None:
        raise not_found("enrolled prompt")
    return schemas.WholeEnrolled(
        **dict((await enrolled_rows(ops, [example]))[0]),
        conversation=example.conversation,
        conflicts=await ops.rulings.contradicted([example_id]),
    )


async def request(ops: ServerOperations, request_id: str) -> schemas.Request:
    found = await ops.traffic.requests.get(request_id)
    if found is None:
        raise not_found("refused or flagged request")
    callers = await _callers(ops, [found.stream, found.credential])
    items = [await whole_item(ops, each) for each in await ops.items.all.many(found.items)]
    caller = callers.get(found.stream) or callers.get(found.credential)
    return schemas.Request.model_validate(dict(found, items=items, caller=caller))


async def groups(ops: ServerOperations) -> list[list[Item]]:
    """Of the most urgent items. The rest move up as these are ruled on."""
    return await asyncio.to_thread(group, await ops.items.queue.page(0, MOST_IDS))


async def queue(ops: ServerOperations, offset: int, limit: int) -> schemas.Queue:
    """Groups of like items, the most severe first."""
    found = await groups(ops)
    shown = found[offset : offset + limit]
    items = {row.id: row for row in await item_rows(ops, [i for own in shown for i in own])}
    rows = [
        schemas.Group(
            severity=own[0].severity,
            streams=len({each.stream.id for each in own}),
            items=[items[each.id] for each in own],
        )
        for own in shown
    ]
    return schemas.Queue(
        **dict(listing(rows, offset, limit, len(found))),
        waiting=await ops.items.queue.count(),
        grouped=sum(map(len, found)),
    )


async def shadow_report(ops: ServerOperations, offset: int, limit: int) -> schemas.ShadowReport:
    hours = await ops.traffic.hours[True].page(0, _HOURS)
    decisions = sum((hour.counts for hour in hours), Counter[str]())
    rows = await refused_rows(ops, await ops.traffic.refused.page(offset, limit))
    return schemas.ShadowReport(
        **dict(listing(rows, offset, limit, await ops.traffic.refused.count())),
        since=await ops.shadow_start(),
        requests=decisions.total(),
        decisions=decisions,
        policies={each.id: each.counts async for each in ops.traffic.policies.walk()},
    )


async def status(ops: ServerOperations) -> schemas.Status:
    runtime, shadow = ops.runtime, ops.settings.shadow
    orders = await runtime.controls.poll()
    return schemas.Status(
        shadow=shadow,
        policies={each.name: each.mode.name for each in runtime.pipeline.policies.all[1:]},
        problems=runtime.problems(),
        streams=(await ops.modes.page(False, 0, 1))[1],
        escalated=(await ops.modes.page(True, 0, 1))[1],
        waiting=await ops.items.queue.count(),
        rulings=await ops.examples.count(),
        enrolled=min((prompts_taught(b.manifest) for b in runtime.bundles.values()), default=0),
        sampled=await ops.sample.count(),
        bundles={model: bundle.id for model, bundle in runtime.bundles.items()},
        bundles_waiting={m: orders.waiting[m] for m in runtime.bundles if m in orders.waiting},
        switches=orders.switches,
        hours=[*map(schemas.Hour.model_validate, await ops.traffic.hours[shadow].page(0, 24))],
    )


async def bundles(ops: ServerOperations) -> list[schemas.BundleVersion]:
    stored = (await ops.runtime.controls.poll()).history
    histories = [stored[model] for model in ops.runtime.bundles if model in stored]
    active = {history[-1] for history in histories}
    previous = {key for history in histories for key in history[-2:-1]}
    return [
        schemas.BundleVersion(**dict(each), active=each.id in active, previous=each.id in previous)
        for each in await ops.bundles.versions.page(0, 1000)
    ]


async def alarms(ops: ServerOperations, offset: int, limit: int) -> Listing[schemas.Alarm]:
    rows = await alarm_rows(ops, await ops.traffic.alarms.page(offset, limit))
    return listing(rows, offset, limit, await ops.traffic.alarms.count())


async def audit(ops: ServerOperations, offset: int, limit: int) -> Listing[schemas.Act]:
    rows = await act_rows(ops, await ops.audit.page(offset, limit))
    return listing(rows, offset, limit, await ops.audit.count())


async def enrolled(ops: ServerOperations, offset: int, limit: int) -> Listing[schemas.Enrolled]:
    rows = await enrolled_rows(ops, await ops.examples.page(offset, limit))
    return listing(rows, offset, limit, await ops.examples.count())


async def enrolment(ops: ServerOperations) -> schemas.Run | None:
    run = await ops.enrolment.latest()
    return schemas.Run.model_validate(run) if run else None


async def _named(ops: ServerOperations, streams: Iterable[Stream]) -> dict[Stream, schemas.Caller]:
    distinct = set(streams)
    names = await ops.keys.names(stream.credential for stream in distinct)
    policies = await ops.modes.policies(stream.credential for stream in distinct)
    return {stream: caller_of(stream, names, policies) for stream in distinct}


async def _callers(ops: ServerOperations, ids: Iterable[str]) -> dict[str, schemas.Caller]:
    """Of those ids that name a known stream or key."""
    wanted = set(filter(None, ids))
    known = await ops.directory.describe(wanted)
    known |= {
        key: Stream(key, key, False) for key in wanted - known.keys() if await ops.keys.knows(key)
    }
    callers = await _named(ops, known.values())
    return {key: callers[stream] for key, stream in known.items()}
