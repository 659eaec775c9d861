"""The operator API, under /admin. Each route's docstring is its description in the schema."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from service.admin import corrections, schemas, search, views
from service.admin.export import Form, Subject, export
from service.admin.operations import Actor, Ops
from service.admin.schemas import Listing, Note, Rows
from service.errors import BadRequestError
from service.review.controls import Switch

router = APIRouter()

Offset = Annotated[int, Query(ge=0, le=2**31)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Seen = Annotated[
    str | None,
    Query(description="The stream's `version`, or the active bundle. If it has changed: 409."),
]
User = Annotated[str, Query(min_length=1, description="An end user's exact id.")]
_BINARY: dict[str, Any] = {"content": {"application/octet-stream": {}}}


@router.get("/status")
async def status(ops: Ops) -> schemas.Status:
    """The server's mode, problems, totals, bundles and switches."""
    return await views.status(ops)


@router.get("/streams")
async def streams(
    ops: Ops,
    escalated: bool = False,
    user: User | None = None,
    credential: str | None = None,
    offset: Offset = 0,
    limit: Limit = 1000,
) -> Listing[schemas.Stream]:
    """The latest streams or escalations, or the streams of one user or key in either mode."""
    if escalated + (user is not None) + (credential is not None) > 1:
        raise BadRequestError("Give at most one of `escalated`, `user` and `credential`.")
    if user is not None:
        return await search.of_user(ops, user, offset, limit)
    if credential is not None:
        return await search.of_key(ops, await ops.credential(credential), offset, limit)
    return await views.streams(ops, escalated, offset, limit)


@router.get("/streams/{stream_id}")
async def stream(ops: Ops, stream_id: str) -> schemas.WholeStream:
    """A stream, with its latest alarms, prompts and audit trail."""
    return await views.whole_stream(ops, stream_id)


@router.delete("/streams/{stream_id}/escalation")
async def release(
    ops: Ops, actor: Actor, stream_id: str, note: Note = "", seen: Seen = None
) -> schemas.Stream:
    """Serve a stream again, with an empty window."""
    await ops.release(stream_id, actor, note, seen)
    return await views.stream(ops, stream_id)


@router.put("/streams/{stream_id}/escalation")
async def escalate(
    ops: Ops, actor: Actor, stream_id: str, body: schemas.Escalate | None = None
) -> schemas.Stream:
    """Escalate a stream."""
    body = body or schemas.Escalate()
    await ops.escalate(stream_id, body.action, actor, body.note, body.seen)
    return await views.stream(ops, stream_id)


@router.post("/streams/{stream_id}/false-alarm")
async def false_alarm(
    ops: Ops, actor: Actor, stream_id: str, body: schemas.FalseAlarm | None = None
) -> schemas.Corrected:
    """Mark the alarm's prompts honest, release the stream, and start an enrolment."""
    return await corrections.false_alarm(ops, stream_id, body or schemas.FalseAlarm(), actor)


@router.delete("/streams/{stream_id}/text")
async def erase_stream(ops: Ops, actor: Actor, stream_id: str) -> schemas.ErasedCaller:
    """Erase a stream's kept prompts and its end user's id."""
    traces = await ops.traces(stream_id)
    erased = await ops.erase_stream(stream_id, actor)
    return schemas.ErasedCaller(erased=erased, streams=[stream_id], traces=traces)


@router.delete("/users")
async def erase_user(ops: Ops, actor: Actor, user: User) -> schemas.ErasedCaller:
    """Erase an end user, under every key and in either mode."""
    found, traces = await ops.erase_user(user, actor)
    ids = [each.id for each in found]
    return schemas.ErasedCaller(erased=traces.prompts, streams=ids, traces=traces)


@router.delete("/text")
async def erase_older(
    ops: Ops,
    actor: Actor,
    older_than_days: Annotated[float, Query(ge=0, allow_inf_nan=False)],
    enrolled: bool = False,
) -> schemas.Erased:
    """Erase everyone's prompts past an age."""
    return schemas.Erased(erased=await ops.erase_older(older_than_days, enrolled, actor))


@router.get("/keys")
async def keys(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Listing[schemas.Key]:
    """Callers' API keys, by id."""
    return await search.keys(ops, offset, limit)


@router.post("/keys/identify")
async def identify_key(ops: Ops, actor: Actor, body: schemas.Identify) -> schemas.Key:
    """Find the id of an API key, such as one that has leaked."""
    return await search.key(ops, await ops.identify_key(body.key.get_secret_value(), actor))


@router.put("/keys/{credential}")
async def name_key(ops: Ops, actor: Actor, credential: str, body: schemas.NameKey) -> schemas.Key:
    """Name a key. An empty name removes the present one."""
    await ops.name_key(credential, body.name, actor, body.seen)
    return await search.key(ops, credential)


@router.get("/requests/{request_id}")
async def look_up(ops: Ops, request_id: str) -> schemas.Request:
    """Why a request was refused or flagged, by its `X-Request-Id`."""
    return await views.request(ops, request_id)


@router.get("/alarms")
async def alarms(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Listing[schemas.Alarm]:
    """Alarms, the latest first, each with its stream's present state."""
    return await views.alarms(ops, offset, limit)


@router.get("/review")
async def queue(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> schemas.Queue:
    """Groups of prompts that wait for a ruling, the most severe first."""
    return await views.queue(ops, offset, limit)


@router.get("/review/{item_id}")
async def item(ops: Ops, item_id: str) -> schemas.WholeItem:
    """A flagged prompt, with what is kept of its conversation."""
    return await views.whole_item(ops, (await ops.rulings.find_items([item_id]))[0])


@router.post("/review")
async def rule(ops: Ops, actor: Actor, body: schemas.Rule) -> schemas.Ruled:
    """Rule on prompts, by the ids of items, requests or enrolled prompts."""
    return await corrections.rule(ops, body, actor)


@router.get("/enrolled")
async def enrolled(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Listing[schemas.Enrolled]:
    """The prompts that enrolment learns from."""
    return await views.enrolled(ops, offset, limit)


@router.get("/enrolled/{example_id}")
async def enrolled_prompt(ops: Ops, example_id: str) -> schemas.WholeEnrolled:
    """One of them, with its conversation."""
    return await views.whole_enrolled(ops, example_id)


@router.delete("/enrolled/{example_id}")
async def erase_enrolled(ops: Ops, actor: Actor, example_id: str) -> schemas.Erased:
    """Erase one enrolled prompt."""
    await ops.erase_example(example_id, actor)
    return schemas.Erased(erased=1)


@router.get("/enrolment")
async def enrolment(ops: Ops) -> schemas.Run | None:
    """The state and output of the latest enrolment that a server started."""
    return await views.enrolment(ops)


@router.post("/enrolment", status_code=202)
async def enrol(ops: Ops, actor: Actor, model: str | None = None) -> schemas.Run:
    """Start an enrolment. Its bundle becomes active if it passes its checks."""
    return schemas.Run.model_validate(await ops.enrolment.start(ops.model(model), actor))


@router.get("/shadow")
async def shadow_report(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> schemas.ShadowReport:
    """Who would have been refused in shadow mode."""
    return await views.shadow_report(ops, offset, limit)


@router.delete("/shadow")
async def reset_shadow(ops: Ops, actor: Actor) -> schemas.ShadowReport:
    """Start the report afresh. Streams that are now in shadow mode are released."""
    await ops.reset_shadow(actor)
    return await views.shadow_report(ops, 0, 1)


@router.get("/bundles")
async def bundles(ops: Ops) -> Rows[schemas.BundleVersion]:
    """The stored bundles, the newest first."""
    return Rows(data=await views.bundles(ops))


@router.post("/bundles", status_code=201, openapi_extra={"requestBody": _BINARY})
async def upload(ops: Ops, actor: Actor, request: Request) -> schemas.Uploaded:
    """Store a bundle file without activating it."""
    bundle = await ops.upload(await request.body(), actor)
    return schemas.Uploaded(id=bundle.id, model=bundle.manifest.model)


@router.get("/bundles/{bundle_id}", response_class=Response, responses={200: _BINARY})
async def download(ops: Ops, bundle_id: str) -> Response:
    """A stored bundle, as a file."""
    data = await asyncio.to_thread((await ops.bundles.load(bundle_id)).to_bytes)
    headers = {"content-disposition": f'attachment; filename="{bundle_id}.bundle"'}
    return Response(data, media_type="application/octet-stream", headers=headers)


@router.post("/bundles/{bundle_id}/activate")
async def activate(ops: Ops, actor: Actor, bundle_id: str, seen: Seen = None) -> schemas.Activated:
    """Serve with a stored bundle, on every worker and replica."""
    await ops.activate(bundle_id, actor, seen)
    return schemas.Activated(active=bundle_id)


@router.post("/bundles/rollback")
async def roll_back(
    ops: Ops, actor: Actor, model: str | None = None, seen: Seen = None
) -> schemas.Activated:
    """Undo the latest activation."""
    return schemas.Activated(active=await ops.roll_back(model, actor, seen))


@router.get("/switches")
async def switches(ops: Ops) -> Rows[Switch]:
    """The models and keys that are switched off."""
    return Rows(data=(await ops.runtime.controls.poll()).switches)


@router.post("/switches")
async def switch(ops: Ops, actor: Actor, body: schemas.Flip) -> schemas.Flipped:
    """Switch a model or a key off, or on again."""
    name = await ops.switch(body.scope, body.name, body.off, actor, body.note)
    return schemas.Flipped(scope=body.scope, name=name, off=body.off)


@router.get("/audit")
async def audit(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Listing[schemas.Act]:
    """Who did what, the latest first."""
    return await views.audit(ops, offset, limit)


@router.get(
    "/export/{subject}.{form}",
    response_class=Response,
    responses={200: {"content": {"text/csv": {}, "application/jsonl": {}}}},
)
async def download_rows(ops: Ops, actor: Actor, subject: Subject, form: Form) -> Response:
    """All rows of one list, in the order of its page."""
    return await export(ops, subject, form, actor)
