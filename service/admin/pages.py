"""Renders the console's templates. Every value is escaped, and no page has a script."""

import re
import time
from pathlib import Path
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from service.admin import charts, notices
from service.admin.access import form_key
from service.admin.operations import operations_of
from service.review.kept import Passage, transcript
from service.review.visible import visible

TEMPLATES = Path(__file__).with_name("templates")
_OWN_PATH = re.compile(r"/([\w.-]+(/[\w.-]+)*)?(\?[!-~]*)?", re.ASCII)


def own_path(wanted: str) -> str:
    """A page of the console, and never another site."""
    return wanted if _OWN_PATH.fullmatch(wanted) else "/"


def render(request: Request, name: str, status: int = 200, **values: Any) -> HTMLResponse:
    actor = getattr(request.state, "actor", None)
    page = _environment.get_template(f"{name}.html").render(
        request=request,
        here=_here(request),
        actor=actor,
        form_key=form_key(request),
        settings=operations_of(request).settings,
        notice=notices.Notice.received(request) if actor else None,
        **values,
    )
    response = HTMLResponse(page, status)
    if notices.COOKIE in request.cookies:
        response.delete_cookie(notices.COOKIE)
    return response


def error_page(request: Request, status: int, message: str) -> Response:
    if status == 401:
        lost = request.method == "POST" and request.scope["path"] != "/sign-out"
        # The body of a form is not read without a session, so only this header names its page.
        wanted = _here(request) if request.method == "GET" else _referring_path(request)
        return render(request, "sign_in", status, next=wanted, wrong=False, lost=lost)
    back = own_path(getattr(request.state, "next", "/"))
    if status == 409:  # on the form's own page, which now shows what changed
        response = RedirectResponse(back, 303)
        notices.Notice(text=message, tone="bad").send(request, response)
        return response
    return render(request, "error", status, message=message, back=back)


def _here(request: Request) -> str:
    query = request.scope["query_string"].decode(errors="replace")
    return own_path(request.scope["path"] + f"?{query}" * bool(query))


def _referring_path(request: Request) -> str:
    return own_path("/" + "".join(request.headers.get("referer", "").split("/", 3)[3:]))


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"


_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals |= {"charts": charts, "transcript": transcript, "Passage": Passage}
_environment.filters |= {
    "ago": _ago,
    "utc": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
    "number": "{:,}".format,
    "figure": "{:.3g}".format,
    "counted": notices.count,
    "visible": visible,
}
