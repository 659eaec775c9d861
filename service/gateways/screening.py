"""What the routes that give a verdict without a reply have in common."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import orjson
from fastapi import Request

from service.dialects import CHAT
from service.dialects.json_body import Json, load_object
from service.errors import BadRequestError, UnavailableError
from service.http.budget import Share
from service.http.headers import Headers
from service.offload import offload
from service.pipeline.case import Case
from service.pipeline.record import Record
from service.pipeline.sources import Screening
from service.runtime import Runtime


def caller_headers(request: Request) -> Headers:
    """`Authorization` holds our own token here, and `X-Caller-Key` the caller's credential."""
    return [
        (b"x-api-key" if name == b"x-caller-key" else name, value)
        for name, value in request.headers.raw
        if name not in (b"authorization", b"x-api-key")
    ]


async def read_object(runtime: Runtime, share: Share, request: Request) -> Json:
    raw = await share.read_body(request.headers.raw, request.receive)
    return await offload(len(raw), lambda: load_object(raw, runtime.settings.limits))


@contextmanager
def recorded(runtime: Runtime, case: Case, route: str, always: bool = True) -> Iterator[None]:
    """Records the case when the block ends. An error that its mode tolerates ends here.

    Unless `always`, one in which nothing was found is not recorded.
    """
    status, started = 200, time.perf_counter()
    try:
        yield
    except (BadRequestError, UnavailableError) as error:
        if not case.mode.tolerates(error):
            case.fail(error)
            status = error.status if isinstance(error, BadRequestError) else 503
            raise
        case.finished = case.skipped_checks = True
    finally:
        case.spent("total", started)
        record = Record.of(case, route, status)
        if always or record.hits or record.failures:
            runtime.observe(record)


def chat_request(runtime: Runtime, model: str, chat: Json) -> bytes:
    """A request for the model that reads on behalf of the one that the gateway named."""
    own: Json = {"model": runtime.models.reader_for(model), "max_tokens": 1}
    if chat.get("tools"):
        own["tool_choice"] = "none"  # the model still sees them, and vLLM needs no tool parser
    return orjson.dumps(chat | own)


async def screen_chat(runtime: Runtime, case: Case, route: str, model: str, chat: Json) -> None:
    """The outcome is in `case`."""
    case.routable = False
    with recorded(runtime, case, route):
        source = Screening(runtime.settings, runtime.models, case)
        await runtime.pipeline.check_body(CHAT, chat_request(runtime, model, chat), case, source)
