"""Renders the console's templates. Every value is escaped, and no page has a script."""

import time
from pathlib import Path
from typing import Any

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from service.admin import charts
from service.admin.access import form_key
from service.admin.operations import operations_of
from service.review.visible import visible

TEMPLATES = Path(__file__).with_name("templates")
# A link can choose among these, but cannot put words of its own on a page.
NOTICES = {
    "released": "Released. The stream starts again with an empty window.",
    "escalated": "Escalated.",
    "honest": "Marked honest. Enrol, under Bundles, to put this into effect.",
    "attack": "Confirmed as an attack. Enrol, under Bundles, to put this into effect.",
    "dismissed": "Dismissed.",
    "textless": "Recorded. No text was kept, so there is nothing to enrol.",
    "erased": "Erased.",
    "activated": "Activated. Every worker follows within a few seconds.",
    "switched": "Switched. Every worker follows within a second or two.",
    "reset": "The report starts again from now.",
}


def render(request: Request, name: str, status: int = 200, **values: Any) -> HTMLResponse:
    page = _environment.get_template(f"{name}.html").render(
        request=request,
        actor=getattr(request.state, "actor", None),
        form_key=form_key(request),
        settings=operations_of(request).settings,
        notice=NOTICES.get(request.query_params.get("done", "")),
        **values,
    )
    return HTMLResponse(page, status)


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    if status == 401:
        wanted = request.scope["path"] if request.method == "GET" else "/"
        return render(request, "sign_in", status, next=wanted, wrong=False)
    return render(request, "error", status, message=message)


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
_environment.globals["charts"] = charts
_environment.filters |= {
    "ago": _ago,
    "utc": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
    "number": "{:,}".format,
    "figure": "{:.3g}".format,
    "visible": visible,
}
