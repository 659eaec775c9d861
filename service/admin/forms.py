"""What the console's buttons do."""

import hmac
import re
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field
from starlette.datastructures import FormData

from service.admin.access import COOKIE, SESSION_SECONDS, form_key
from service.admin.api import Escalate, Flip, Rule
from service.admin.operations import Actor, Ops
from service.admin.pages import render
from service.errors import BadRequestError

router = APIRouter()

_OWN_PATH = re.compile(r"(/[\w.-]+)+", re.ASCII)


class Erase(BaseModel):
    days: Annotated[float, Field(ge=0, allow_inf_nan=False)]


async def _fields(request: Request) -> FormData:
    return FormData([*parse_qsl((await request.body()).decode(errors="replace"))])


async def _own_form(request: Request) -> FormData:
    fields = await _fields(request)
    if not hmac.compare_digest(_text(fields, "key").encode(), form_key(request).encode()):
        raise BadRequestError("That form is out of date. Reload the page.", "cross_site", 403)
    return fields


Fields = Annotated[FormData, Depends(_own_form)]


def _text(fields: FormData, name: str) -> str:
    return str(fields.get(name, "")).strip()


def _given(fields: FormData, *names: str) -> dict[str, object]:
    return {name: fields[name] for name in names if name in fields}


def _back(fields: FormData, notice: str = "") -> Response:
    """To the page that held the form, and never to another site."""
    path = _text(fields, "next")
    path = path if _OWN_PATH.fullmatch(path) else "/"
    return RedirectResponse(f"{path}?done={notice}" if notice else path, 303)


@router.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return render(request, "sign_in", next="/", wrong=False)


@router.post("/sign-in")
async def sign_in(request: Request, ops: Ops) -> Response:
    fields = await _fields(request)
    if not await ops.access.accepts(_text(fields, "token")):
        return render(request, "sign_in", 401, next=_text(fields, "next"), wrong=True)
    response = _back(fields)
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    cookie = await ops.access.sign_in(_text(fields, "name"))
    # Lax, so that a link from a dashboard or a chat message arrives signed in.
    response.set_cookie(
        COOKIE, cookie, SESSION_SECONDS, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request, ops: Ops, _: Fields) -> Response:
    await ops.access.sign_out(request)
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE)
    return response


@router.post("/streams/{stream_id}/release")
async def release(ops: Ops, actor: Actor, fields: Fields, stream_id: str) -> Response:
    await ops.release(stream_id, actor, Escalate.model_validate(_given(fields, "note")).note)
    return _back(fields, "released")


@router.post("/streams/{stream_id}/escalate")
async def escalate(ops: Ops, actor: Actor, fields: Fields, stream_id: str) -> Response:
    body = Escalate.model_validate(_given(fields, "action", "note"))
    await ops.escalate(stream_id, body.action, actor, body.note)
    return _back(fields, "escalated")


@router.post("/streams/{stream_id}/erase")
async def erase_stream(ops: Ops, actor: Actor, fields: Fields, stream_id: str) -> Response:
    await ops.erase_stream(stream_id, actor)
    return _back(fields, "erased")


@router.post("/erase")
async def erase_older(ops: Ops, actor: Actor, fields: Fields) -> Response:
    days = Erase.model_validate(_given(fields, "days")).days
    await ops.erase_older(days, "enrolled" in fields, actor)
    return _back(fields, "erased")


@router.post("/enrolled/{example_id}/erase")
async def erase_example(ops: Ops, actor: Actor, fields: Fields, example_id: str) -> Response:
    await ops.erase_example(example_id, actor)
    return _back(fields, "erased")


@router.post("/review")
async def rule(ops: Ops, actor: Actor, fields: Fields) -> Response:
    if "id" not in fields:
        raise BadRequestError("Tick at least one prompt.")
    body = Rule.model_validate(_given(fields, "ruling", "label") | {"ids": fields.getlist("id")})
    enrolled = await ops.rule(body.ids, body.ruling, body.label, actor)
    return _back(fields, body.ruling if enrolled or body.ruling == "dismissed" else "textless")


@router.post("/enrol")
async def enrol(ops: Ops, actor: Actor, fields: Fields) -> Response:
    await ops.enrolment.start(ops.model(_text(fields, "model")), actor)
    return _back(fields)


@router.post("/bundles/{bundle_id}/activate")
async def activate(ops: Ops, actor: Actor, fields: Fields, bundle_id: str) -> Response:
    await ops.activate(bundle_id, actor)
    return _back(fields, "activated")


@router.post("/bundles/rollback")
async def roll_back(ops: Ops, actor: Actor, fields: Fields) -> Response:
    await ops.roll_back(_text(fields, "model"), actor)
    return _back(fields, "activated")


@router.post("/switches")
async def switch(ops: Ops, actor: Actor, fields: Fields) -> Response:
    body = Flip.model_validate(_given(fields, "scope", "name", "off", "note"))
    await ops.switch(body.scope, body.name, body.off, actor, body.note)
    return _back(fields, "switched")


@router.post("/shadow/reset")
async def reset_shadow(ops: Ops, actor: Actor, fields: Fields) -> Response:
    await ops.reset_shadow(actor)
    return _back(fields, "reset")
