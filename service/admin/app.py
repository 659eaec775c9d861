"""Puts the operator port together."""

from contextlib import suppress
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service import gateways
from service.admin import api, console, forms, screen
from service.admin.access import is_cross_site
from service.admin.operations import ServerOperations, operations_of
from service.admin.pages import error_page
from service.admin.schemas import Error
from service.errors import BadRequestError, SetupError, UnavailableError
from service.review.operator_token import PORT_HEADER
from service.runtime import Runtime
from service.telemetry import CONTENT_TYPE, ESCALATED_STREAMS, Status

PUBLIC = ("/healthz", "/readyz", "/metrics", "/sign-in", "/console.css")
PUBLIC_BODY_BYTES = 2**13
BUNDLE_BYTES = 2**29
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; "
        b"frame-ancestors 'none'; base-uri 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
    (PORT_HEADER.encode(), b"1"),
]
# These two only describe the API in its schema. `RequireOperator` checks the token.
_TOKEN = Security(HTTPBearer(auto_error=False, description="What `persist3 token` prints."))
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request was not carried out."},
    503: {"model": Error, "description": "The store or the model is down."},
}
_EXPECTED = (
    BadRequestError,
    SetupError,
    UnavailableError,
    RequestValidationError,
    ValidationError,
    HTTPException,
)


def create_admin_app(runtime: Runtime) -> FastAPI:
    app = FastAPI(
        title="persist3 operator API",
        version=version("persist3"),
        openapi_url="/admin/openapi.json",
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.runtime, app.state.operations = runtime, ServerOperations(runtime)

    @app.get("/healthz", include_in_schema=False)
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", include_in_schema=False)
    async def readyz() -> Response:
        problems = runtime.problems()
        body = {"status": "unready" if problems else "ok", "problems": problems}
        return JSONResponse(body, 503 if problems else 200)

    @app.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        count, escalated, operator = None, [], False
        with suppress(UnavailableError):
            operator = bool(await operations_of(request).access.bearer(request))
            newest = await runtime.store.streams(escalated=True, limit=ESCALATED_STREAMS)
            escalated = [
                (s.stream.id, s.standing.escalation) for s in newest if s.standing.escalation
            ]
            count = (await runtime.store.counts()).escalated
        ready, bundles = not runtime.problems(), list(runtime.bundles.values())
        writes, waiting = runtime.store_writes, runtime.controls.waiting
        status = Status(ready, runtime.settings.shadow, bundles, count, escalated, writes, waiting)
        return Response(runtime.telemetry.scrape(status, operator), media_type=CONTENT_TYPE)

    for router in (api.router, screen.router):
        app.include_router(router, prefix="/admin", dependencies=[_TOKEN], responses=_ERRORS)
    for router in (console.router, forms.router, *gateways.ROUTERS):
        app.include_router(router, include_in_schema=False)
    for kind in _EXPECTED:
        app.add_exception_handler(kind, _explain)
    app.add_middleware(RequireOperator)
    return app


class RequireOperator:
    """Every path needs the token unless listed, and no body is read before it is shown."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        request = Request(scope)
        try:
            most = await _admit(request)
        except _EXPECTED as error:
            return await (await _explain(request, error))(scope, receive, send_guarded)
        return await self._app(scope, _at_most(most, receive), send_guarded)


async def _admit(request: Request) -> int:
    """Returns the largest body that this request may have."""
    ops, path = operations_of(request), request.scope["path"]
    if request.method not in ("GET", "HEAD") and is_cross_site(request):
        raise BadRequestError("That request came from another site.", "cross_site", 403)
    if path in PUBLIC:
        return PUBLIC_BODY_BYTES
    if path in gateways.PATHS:
        if not await ops.access.is_gateway(request):
            message = "Send the gateways' token. `persist3 token --gateway` prints it."
            raise BadRequestError(message, "unauthorized", 401)
        return ops.settings.limits.body_bytes
    actor = await ops.access.bearer(request)
    if actor is None and not _is_api(request):
        actor = await ops.access.signed_in(request)
    if actor is None:
        message = "Send the operator's token as a bearer token. `persist3 token` prints it."
        raise BadRequestError(message, "unauthorized", 401)
    request.state.actor = actor
    return (
        BUNDLE_BYTES if path in ("/admin/bundles", forms.UPLOAD) else ops.settings.limits.body_bytes
    )


def _at_most(most: int, receive: Receive) -> Receive:
    read = 0

    async def counting() -> Message:
        nonlocal read
        message = await receive()
        read += len(message.get("body", b""))
        if read > most:  # FastAPI turns any other error into a 400
            raise HTTPException(413, f"The body is larger than {most} bytes.")
        return message

    return counting


def _is_api(request: Request) -> bool:
    path = request.scope["path"]
    return bool(path.split("/")[1:2] == ["admin"] or path in gateways.PATHS)


async def _explain(request: Request, error: Exception) -> Response:
    status, code, message = 400, "invalid_request", str(error)
    headers: dict[str, str] = {}
    if isinstance(error, BadRequestError):
        status, code = error.status, error.code
    elif isinstance(error, UnavailableError):
        status, code, headers["retry-after"] = 503, "service_unavailable", "1"
    elif isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, RequestValidationError | ValidationError):
        # Without the values, which may be prompts.
        message = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    if status == 429:
        headers["retry-after"] = "1"
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    response: Response
    if _is_api(request):
        response = JSONResponse({"error": {"code": code, "message": message}}, status)
    else:
        response = error_page(request, status, message)
    response.headers.update(headers)
    return response
