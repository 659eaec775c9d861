"""Rulings, and what follows from them, for both the API and the console."""

from contextlib import suppress

from service.admin import schemas, views
from service.admin.operations import ServerOperations
from service.errors import BadRequestError
from service.review.collection import UNBOUNDED
from service.review.rulings import Seen


async def rule(ops: ServerOperations, body: schemas.Rule, actor: str) -> schemas.Ruled:
    enrolled = await ops.rulings.rule(body.ids, body.ruling, body.label, actor, body.seen)
    conflicts = await ops.rulings.contradicted(body.ids) if enrolled else []
    return schemas.Ruled(enrolled=enrolled, conflicts=conflicts)


async def false_alarm(
    ops: ServerOperations,
    stream_id: str,
    body: schemas.FalseAlarm,
    actor: str,
    seen: Seen | None = None,
) -> schemas.Corrected:
    """Mark a stream's prompts honest, release it, and start an enrolment."""
    await ops.stream(stream_id, body.seen)
    if body.ids:
        items = await ops.rulings.find_items(body.ids)
    else:
        kept = await ops.items.of_stream(stream_id, UNBOUNDED)
        items = [item for item in kept if item.severity == "alarm" and not item.ruling]
        seen = {item.id: None for item in items}
    if any(item.stream.id != stream_id for item in items):
        raise BadRequestError("One of those prompts is another stream's.")
    ids = [item.id for item in items]
    enrolled = await ops.rulings.rule(ids, "honest", body.label, actor, seen)
    await ops.release(stream_id, actor, body.note or "false alarm", body.seen)
    conflicts, run = await ops.rulings.contradicted(ids), None
    if enrolled and not conflicts:
        with suppress(BadRequestError):  # one is running, or the model is no longer served
            run = await ops.enrolment.start(ops.model(items[0].model), actor)
    return schemas.Corrected(
        stream=await views.stream(ops, stream_id),
        marked=len(items),
        enrolled=enrolled,
        conflicts=conflicts,
        enrolment=schemas.Run.model_validate(run) if run else None,
    )
