"""The operator API, under /admin."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from service.admin import views
from service.admin.export import Form, Subject, export
from service.admin.operations import Actor, Ops
from service.admin.views import Data
from service.models.bundle import Bundle
from service.review.controls import Scope
from service.review.items import Ruling
from service.store.base import Action

router = APIRouter()

Offset = Annotated[int, Query(ge=0, le=2**31)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Note = Annotated[str, Field(max_length=500)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class Escalate(Body):
    action: Action | None = None
    note: Note = ""


class Rule(Body):
    ids: Annotated[list[str], Field(min_length=1, max_length=views.GROUPED)]
    ruling: Ruling
    label: Annotated[str, Field(max_length=80)] = ""


class Flip(Body):
    scope: Scope
    name: str = ""
    off: bool
    note: Note = ""


@router.get("/status")
async def status(ops: Ops) -> Data:
    return await views.status(ops)


@router.get("/streams")
async def streams(
    ops: Ops, escalated: bool = False, offset: Offset = 0, limit: Limit = 1000
) -> Data:
    return await views.streams(ops, escalated, offset, limit)


@router.get("/streams/{stream_id}")
async def stream(ops: Ops, stream_id: str) -> Data:
    return await views.stream(ops, stream_id)


@router.delete("/streams/{stream_id}/escalation")
async def release(ops: Ops, actor: Actor, stream_id: str, note: Note = "") -> Data:
    await ops.release(stream_id, actor, note)
    return views.stream_data(await ops.stream(stream_id))


@router.put("/streams/{stream_id}/escalation")
async def escalate(ops: Ops, actor: Actor, stream_id: str, body: Escalate | None = None) -> Data:
    body = body or Escalate()
    await ops.escalate(stream_id, body.action, actor, body.note)
    return views.stream_data(await ops.stream(stream_id))


@router.delete("/streams/{stream_id}/text")
async def erase_stream(ops: Ops, actor: Actor, stream_id: str) -> Data:
    return {"erased": await ops.erase_stream(stream_id, actor)}


@router.delete("/text")
async def erase_older(
    ops: Ops,
    actor: Actor,
    older_than_days: Annotated[float, Query(ge=0, allow_inf_nan=False)],
    enrolled: bool = False,
) -> Data:
    return {"erased": await ops.erase_older(older_than_days, enrolled, actor)}


@router.get("/requests/{request_id}")
async def look_up(ops: Ops, request_id: str) -> Data:
    return await views.request(ops, request_id)


@router.get("/alarms")
async def alarms(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.alarms(ops, offset, limit)


@router.get("/review")
async def queue(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.queue(ops, offset, limit)


@router.get("/review/{item_id}")
async def item(ops: Ops, item_id: str) -> Data:
    return await views.item(ops, (await ops.find_items([item_id]))[0])


@router.post("/review")
async def rule(ops: Ops, actor: Actor, body: Rule) -> Data:
    return {"enrolled": await ops.rule(body.ids, body.ruling, body.label, actor)}


@router.get("/enrolled")
async def examples(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.examples(ops, offset, limit)


@router.delete("/enrolled/{example_id}")
async def erase_example(ops: Ops, actor: Actor, example_id: str) -> Data:
    await ops.erase_example(example_id, actor)
    return {"erased": 1}


@router.get("/enrolment")
async def enrolment(ops: Ops) -> Data | None:
    return await views.enrolment(ops)


@router.post("/enrolment", status_code=202)
async def enrol(ops: Ops, actor: Actor, model: str | None = None) -> Data | None:
    await ops.enrolment.start(ops.model(model), actor)
    return await views.enrolment(ops)


@router.get("/shadow")
async def shadow_report(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.shadow_report(ops, offset, limit)


@router.delete("/shadow")
async def reset_shadow(ops: Ops, actor: Actor) -> Data:
    await ops.reset_shadow(actor)
    return await views.shadow_report(ops, 0, 1)


@router.get("/bundles")
async def bundles(ops: Ops) -> Data:
    return {"data": await views.bundles(ops)}


@router.post("/bundles", status_code=201)
async def upload(ops: Ops, actor: Actor, request: Request) -> Data:
    bundle = await asyncio.to_thread(Bundle.from_bytes, await request.body(), "The upload")
    await ops.runtime.check_bundle(bundle)
    return {"id": await ops.bundles.add(bundle, actor), "model": bundle.manifest.model}


@router.get("/bundles/{bundle_id}")
async def download(ops: Ops, bundle_id: str) -> Response:
    data = await asyncio.to_thread((await ops.bundles.load(bundle_id)).to_bytes)
    return Response(data, media_type="application/octet-stream")


@router.post("/bundles/{bundle_id}/activate")
async def activate(ops: Ops, actor: Actor, bundle_id: str) -> Data:
    await ops.activate(bundle_id, actor)
    return {"active": bundle_id}


@router.post("/bundles/rollback")
async def roll_back(ops: Ops, actor: Actor, model: str | None = None) -> Data:
    return {"active": await ops.roll_back(model, actor)}


@router.get("/switches")
async def switches(ops: Ops) -> Data:
    return {"data": await views.switches(ops)}


@router.post("/switches")
async def switch(ops: Ops, actor: Actor, body: Flip) -> Data:
    name = await ops.switch(body.scope, body.name, body.off, actor, body.note)
    return {"scope": body.scope, "name": name, "off": body.off}


@router.get("/audit")
async def audit(ops: Ops, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.audit(ops, offset, limit)


@router.get("/export/{subject}.{form}")
async def download_rows(ops: Ops, actor: Actor, subject: Subject, form: Form) -> Response:
    return await export(ops, subject, form, actor)
