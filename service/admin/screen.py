"""`POST /admin/screen`: a verdict without a reply, for a gateway that calls us as its guard."""

import time
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request

from service.dialects import DIALECTS, parse_call
from service.errors import BadRequestError, UnavailableError
from service.http.client import read_body
from service.pipeline.gate import Gate
from service.pipeline.record import Record
from service.runtime import Runtime

router = APIRouter()
_BY_NAME = {dialect.name: dialect for dialect in DIALECTS.values()}


@router.post("/screen")
async def screen(
    request: Request, dialect: Literal["chat", "completions", "responses", "messages"] = "chat"
) -> dict[str, Any]:
    """The body is the caller's request. `X-Caller-Key` stands for the caller's credential."""
    runtime: Runtime = request.app.state.runtime
    settings, started = runtime.settings, time.perf_counter()
    record = Record.begin("screen", settings.shadow)
    # `Authorization` holds the operator's token here, which names no caller.
    headers = [
        (b"x-api-key" if name == b"x-caller-key" else name, value)
        for name, value in request.headers.raw
        if name not in (b"authorization", b"x-api-key")
    ]
    record.status = 200
    gate, escalation = Gate(runtime, record, headers), None
    try:
        raw = await read_body(headers, request.receive, settings)
        escalation = await gate.screen(parse_call(_BY_NAME[dialect], raw, settings.limits))
    except (BadRequestError, UnavailableError) as error:
        record.fail(error)
        if not gate.tolerates(error):
            record.status = error.status if isinstance(error, BadRequestError) else 503
            retry = {"Retry-After": "1"} if record.status == 503 else None
            raise HTTPException(record.status, str(error), retry) from None
        record.decision = "unchecked"
    finally:
        gate.close()
        record.spent("total", started)
        runtime.observe(record)
    reading = record.reading
    return {
        "allow": record.decision != "refused" or settings.shadow,
        "decision": record.decision,
        "cause": record.cause,
        "request_id": record.id,
        "stream": record.stream and record.stream.id,
        "action": escalation and escalation.action,
        "evidence": reading and reading.evidence,
        "threshold": reading and reading.threshold,
        "verdicts": {verdict.guard: verdict.outcome for verdict in record.verdicts},
    }
