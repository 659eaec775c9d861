"""The console's pages."""

import asyncio
import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from service.admin import views
from service.admin.api import download_rows
from service.admin.operations import Ops
from service.admin.pages import TEMPLATES, render
from service.errors import BadRequestError

router = APIRouter()
router.get("/export/{subject}.{form}")(download_rows)

ROWS = 50
GROUPS = 15
SEARCHED = 1000  # of the latest streams, and of the latest escalations
Page = Annotated[int, Query(ge=1, le=2**24)]


@router.get("/console.css")
async def styles() -> Response:
    return FileResponse(TEMPLATES / "console.css")


@router.get("/")
async def overview(request: Request, ops: Ops) -> Response:
    status, alarms = await views.status(ops), await views.alarms(ops, 0, 8)
    return render(request, "overview", server=status, alarms=alarms)


@router.get("/streams")
async def streams(request: Request, ops: Ops, escalated: bool = False, page: Page = 1) -> Response:
    found = await views.streams(ops, escalated, (page - 1) * ROWS, ROWS)
    return render(request, "streams", streams=found, escalated=escalated, page=page, query="")


@router.get("/streams/{stream_id}")
async def stream(request: Request, ops: Ops, stream_id: str) -> Response:
    found = await views.stream(ops, stream_id)
    off = ops.runtime.controls.is_off("", found["credential"])
    return render(request, "stream", stream=found, off=off)


@router.get("/find")
async def find(request: Request, ops: Ops, q: str = "") -> Response:
    q = q.strip()
    # A refusal's own id has a dialect's prefix before the same digits.
    digits = re.search(r"[0-9a-f]{24}$", q)
    if digits and await ops.traffic.requests.get(f"req_{digits[0]}"):
        return RedirectResponse(f"/requests/req_{digits[0]}", 303)
    if q.startswith("req_"):
        raise BadRequestError("No refused or flagged request has that id.", "not_found", 404)
    if info := await ops.store.stream(q):
        return RedirectResponse(f"/streams/{info.stream.id}", 303)
    rows = {
        info.stream.id: views.stream_data(info)
        for escalated in (True, False)
        for info in await ops.store.streams(escalated, 0, SEARCHED)
        if q.lower() in (info.stream.user or "").lower() or info.stream.id.startswith(q)
    }
    found = views.listing(list(rows.values())[:ROWS], 0, len(rows), len(rows))
    return render(request, "streams", streams=found, escalated=None, page=1, query=q)


@router.get("/requests/{request_id}")
async def look_up(request: Request, ops: Ops, request_id: str) -> Response:
    return render(request, "request", found=await views.request(ops, request_id))


@router.get("/review")
async def review(request: Request, ops: Ops, page: Page = 1) -> Response:
    queue = await views.queue(ops, (page - 1) * GROUPS, GROUPS)
    # Up to a thousand prompts: too long a job for the loop that also serves callers.
    return await asyncio.to_thread(render, request, "review", queue=queue, page=page)


@router.get("/review/{item_id}")
async def item(request: Request, ops: Ops, item_id: str) -> Response:
    found = (await ops.find_items([item_id]))[0]
    return render(request, "item", item=await views.item(ops, found))


@router.get("/shadow")
async def shadow(request: Request, ops: Ops, page: Page = 1) -> Response:
    report = await views.shadow_report(ops, (page - 1) * ROWS, ROWS)
    return render(request, "shadow", report=report, page=page)


@router.get("/bundles")
async def bundles(request: Request, ops: Ops, page: Page = 1) -> Response:
    return render(
        request,
        "bundles",
        bundles=await views.bundles(ops),
        models=list(ops.runtime.bundles),
        run=await views.enrolment(ops),
        enrolled=await views.examples(ops, (page - 1) * GROUPS, GROUPS),
        page=page,
    )


@router.get("/controls")
async def controls(request: Request, ops: Ops) -> Response:
    return render(request, "controls", server=await views.status(ops))


@router.get("/audit")
async def audit(request: Request, ops: Ops, page: Page = 1) -> Response:
    acts = await views.audit(ops, (page - 1) * ROWS, ROWS)
    return render(request, "audit", acts=acts, page=page)
