"""The console's pages."""

import asyncio
import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from service.admin import api, search, views
from service.admin.operations import Ops
from service.admin.pages import TEMPLATES, render

router = APIRouter()
router.get("/export/{subject}.{form}")(api.download_rows)
router.get("/bundles/{bundle_id}/download")(api.download)

ROWS = 50
GROUPS = 15
Page = Annotated[int, Query(ge=1, le=2**24)]


@router.get("/console.css")
async def styles() -> Response:
    return FileResponse(TEMPLATES / "console.css")


@router.get("/")
async def overview(request: Request, ops: Ops) -> Response:
    status, alarms = await views.status(ops), await views.alarms(ops, 0, 8)
    names = await ops.keys.names(switch.name for switch in status.switches)
    return render(request, "overview", server=status, alarms=alarms, key_names=names)


@router.get("/streams")
async def streams(request: Request, ops: Ops, escalated: bool = False, page: Page = 1) -> Response:
    found = await views.streams(ops, escalated, (page - 1) * ROWS, ROWS)
    return render(request, "streams", streams=found, escalated=escalated, page=page)


@router.get("/streams/{stream_id}")
async def stream(request: Request, ops: Ops, stream_id: str) -> Response:
    if not await ops.directory.describe([stream_id]) and await ops.keys.knows(stream_id):
        return RedirectResponse(f"/keys/{stream_id}", 303)  # a key whose users all have ids
    found = await views.whole_stream(ops, stream_id)
    usual = await ops.usual_action(found.credential, found.personal)
    return render(request, "stream", stream=found, usual=usual)


@router.get("/keys")
async def keys(request: Request, ops: Ops, page: Page = 1) -> Response:
    found = await search.keys(ops, (page - 1) * ROWS, ROWS)
    return render(request, "keys", keys=found, page=page)


@router.get("/keys/{credential}")
async def key(request: Request, ops: Ops, credential: str, page: Page = 1) -> Response:
    return render(
        request,
        "key",
        key=await search.key(ops, credential),
        streams=await search.of_key(ops, credential, (page - 1) * ROWS, ROWS),
        acts=await views.act_rows(ops, await ops.audit.about(credential)),
        page=page,
    )


@router.get("/find")
async def find(
    request: Request, ops: Ops, q: str = "", user: bool = False, page: Page = 1
) -> Response:
    """With `user`, the query is an end user's id even if it looks like one of our own."""
    words = q.strip()
    if not words:
        return RedirectResponse("/streams", 303)
    if not user and (named := await _page_named(ops, words)):
        return RedirectResponse(named, 303)
    exact = await search.of_user(ops, q, 0, search.RECENT)
    if not exact.total and words != q:  # a paste often brings a space along
        q, exact = words, await search.of_user(ops, words, 0, search.RECENT)
    return render(
        request,
        "found",
        query=q,
        exact=exact,
        similar=await search.resembling(ops, q, (page - 1) * ROWS, ROWS),
        keys=await search.keys(ops, 0, ROWS, words),
        recent=search.RECENT,
        page=page,
    )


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
    found = (await ops.rulings.find_items([item_id]))[0]
    return render(request, "item", item=await views.whole_item(ops, found))


@router.get("/rulings")
async def rulings(request: Request, ops: Ops, page: Page = 1) -> Response:
    disputed = await ops.examples.many([*await ops.examples.conflicts()][:ROWS])
    return render(
        request,
        "rulings",
        enrolled=await views.enrolled(ops, (page - 1) * ROWS, ROWS),
        conflicts=await views.enrolled_rows(ops, disputed),
        page=page,
    )


@router.get("/rulings/{example_id}")
async def ruling(request: Request, ops: Ops, example_id: str) -> Response:
    return render(request, "ruling", example=await views.whole_enrolled(ops, example_id))


@router.get("/shadow")
async def shadow(request: Request, ops: Ops, page: Page = 1) -> Response:
    report = await views.shadow_report(ops, (page - 1) * ROWS, ROWS)
    return render(request, "shadow", report=report, page=page)


@router.get("/bundles")
async def bundles(request: Request, ops: Ops) -> Response:
    return render(
        request,
        "bundles",
        # The run first: it activates its bundle before it reports that it has.
        run=await views.enrolment(ops),
        bundles=await views.bundles(ops),
        models=list(ops.runtime.bundles),
        enrolled=await ops.examples.count(),
    )


@router.get("/controls")
async def controls(request: Request, ops: Ops) -> Response:
    status = await views.status(ops)
    names = await ops.keys.names(switch.name for switch in status.switches)
    return render(request, "controls", server=status, key_names=names)


@router.get("/audit")
async def audit(request: Request, ops: Ops, page: Page = 1) -> Response:
    acts = await views.audit(ops, (page - 1) * ROWS, ROWS)
    return render(request, "audit", acts=acts, page=page)


async def _page_named(ops: Ops, words: str) -> str | None:
    """The page of the request, prompt, stream or key that has this id, or of this very key."""
    # A refusal's own id has a dialect's prefix before the same digits.
    digits = re.search(r"[0-9a-f]{24}$", words)
    if digits and await ops.traffic.requests.get(f"req_{digits[0]}"):
        return f"/requests/req_{digits[0]}"
    if await ops.examples.get(words):
        return f"/rulings/{words}"
    if await ops.items.all.get(words):
        return f"/review/{words}"
    if await ops.directory.describe([words]) or await ops.keys.knows(words):
        return f"/streams/{words}"
    credential = await ops.directory.key_id(words)
    return f"/keys/{credential}" if await ops.keys.knows(credential) else None
