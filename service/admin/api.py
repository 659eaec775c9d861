"""The operator API, under /admin."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from service.admin import views
from service.admin.export import Form, Subject, export
from service.admin.office import Actor, TheOffice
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
async def status(office: TheOffice) -> Data:
    return await views.status(office)


@router.get("/streams")
async def streams(
    office: TheOffice, escalated: bool = False, offset: Offset = 0, limit: Limit = 1000
) -> Data:
    return await views.streams(office, escalated, offset, limit)


@router.get("/streams/{stream_id}")
async def stream(office: TheOffice, stream_id: str) -> Data:
    return await views.stream(office, stream_id)


@router.delete("/streams/{stream_id}/escalation")
async def release(office: TheOffice, actor: Actor, stream_id: str, note: Note = "") -> Data:
    await office.release(stream_id, actor, note)
    return views.stream_data(await office.stream(stream_id))


@router.put("/streams/{stream_id}/escalation")
async def escalate(
    office: TheOffice, actor: Actor, stream_id: str, body: Escalate | None = None
) -> Data:
    body = body or Escalate()
    await office.escalate(stream_id, body.action, actor, body.note)
    return views.stream_data(await office.stream(stream_id))


@router.delete("/streams/{stream_id}/text")
async def erase_stream(office: TheOffice, actor: Actor, stream_id: str) -> Data:
    return {"erased": await office.erase_stream(stream_id, actor)}


@router.delete("/text")
async def erase_older(
    office: TheOffice,
    actor: Actor,
    older_than_days: Annotated[float, Query(ge=0, allow_inf_nan=False)],
    enrolled: bool = False,
) -> Data:
    return {"erased": await office.erase_older(older_than_days, enrolled, actor)}


@router.get("/requests/{request_id}")
async def look_up(office: TheOffice, request_id: str) -> Data:
    return await views.request(office, request_id)


@router.get("/alarms")
async def alarms(office: TheOffice, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.alarms(office, offset, limit)


@router.get("/review")
async def queue(office: TheOffice, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.queue(office, offset, limit)


@router.get("/review/{item_id}")
async def item(office: TheOffice, item_id: str) -> Data:
    return await views.item(office, (await office.find_items([item_id]))[0])


@router.post("/review")
async def rule(office: TheOffice, actor: Actor, body: Rule) -> Data:
    return {"enrolled": await office.rule(body.ids, body.ruling, body.label, actor)}


@router.get("/enrolled")
async def examples(office: TheOffice, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.examples(office, offset, limit)


@router.delete("/enrolled/{example_id}")
async def erase_example(office: TheOffice, actor: Actor, example_id: str) -> Data:
    await office.erase_example(example_id, actor)
    return {"erased": 1}


@router.get("/enrolment")
async def enrolment(office: TheOffice) -> Data | None:
    return await views.enrolment(office)


@router.post("/enrolment", status_code=202)
async def enrol(office: TheOffice, actor: Actor, model: str | None = None) -> Data | None:
    await office.enrolment.start(office.model(model), actor)
    return await views.enrolment(office)


@router.get("/shadow")
async def shadow_report(office: TheOffice, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.shadow_report(office, offset, limit)


@router.delete("/shadow")
async def reset_shadow(office: TheOffice, actor: Actor) -> Data:
    await office.reset_shadow(actor)
    return await views.shadow_report(office, 0, 1)


@router.get("/bundles")
async def bundles(office: TheOffice) -> Data:
    return {"data": await views.bundles(office)}


@router.post("/bundles", status_code=201)
async def upload(office: TheOffice, actor: Actor, request: Request) -> Data:
    bundle = await asyncio.to_thread(Bundle.from_bytes, await request.body(), "The upload")
    await office.runtime.check_bundle(bundle)
    return {"id": await office.bundles.add(bundle, actor), "model": bundle.manifest.model}


@router.get("/bundles/{bundle_id}")
async def download(office: TheOffice, bundle_id: str) -> Response:
    data = await asyncio.to_thread((await office.bundles.load(bundle_id)).to_bytes)
    return Response(data, media_type="application/octet-stream")


@router.post("/bundles/{bundle_id}/activate")
async def activate(office: TheOffice, actor: Actor, bundle_id: str) -> Data:
    await office.activate(bundle_id, actor)
    return {"active": bundle_id}


@router.post("/bundles/rollback")
async def roll_back(office: TheOffice, actor: Actor, model: str | None = None) -> Data:
    return {"active": await office.roll_back(model, actor)}


@router.get("/switches")
async def switches(office: TheOffice) -> Data:
    return {"data": await views.switches(office)}


@router.post("/switches")
async def switch(office: TheOffice, actor: Actor, body: Flip) -> Data:
    name = await office.switch(body.scope, body.name, body.off, actor, body.note)
    return {"scope": body.scope, "name": name, "off": body.off}


@router.get("/audit")
async def audit(office: TheOffice, offset: Offset = 0, limit: Limit = 100) -> Data:
    return await views.audit(office, offset, limit)


@router.get("/export/{subject}.{form}")
async def download_rows(office: TheOffice, actor: Actor, subject: Subject, form: Form) -> Response:
    return await export(office, subject, form, actor)
