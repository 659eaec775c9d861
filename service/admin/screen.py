"""`POST /admin/screen`: a verdict without a reply, for a gateway that calls us as its guard."""

import time
from typing import Literal

from fastapi import APIRouter, HTTPException, Request

from service.admin.schemas import Hit, Screened
from service.dialects import DIALECTS
from service.errors import BadRequestError, UnavailableError
from service.pipeline.record import Record
from service.pipeline.sources import Screening
from service.runtime import Runtime

router = APIRouter()
_ANY_JSON = {"content": {"application/json": {"schema": {"type": "object"}}}, "required": True}
_BY_NAME = {dialect.name: dialect for dialect in DIALECTS.values()}


@router.post("/screen", openapi_extra={"requestBody": _ANY_JSON})
async def screen(
    request: Request, dialect: Literal["chat", "completions", "responses", "messages"] = "chat"
) -> Screened:
    """The body is the caller's request. `X-Caller-Key` stands for the caller's credential."""
    runtime: Runtime = request.app.state.runtime
    # `Authorization` holds the operator's token here, which names no caller.
    headers = [
        (b"x-api-key" if name == b"x-caller-key" else name, value)
        for name, value in request.headers.raw
        if name not in (b"authorization", b"x-api-key")
    ]
    share, status, started = runtime.budget.share(), 200, time.perf_counter()
    case = runtime.pipeline.begin(headers, share.hold)
    try:
        with share:
            raw = await share.read_body(headers, request.receive)
            source = Screening(runtime.settings, runtime.models, case)
            decision = await runtime.pipeline.check_body(_BY_NAME[dialect], raw, case, source)
    except (BadRequestError, UnavailableError) as error:
        if not case.mode.tolerates(error):
            case.fail(error)
            status = error.status if isinstance(error, BadRequestError) else 503
            retry = {"Retry-After": "1"} if status in (429, 503) else None
            raise HTTPException(status, str(error), retry) from None
        case.finished = case.skipped_checks = True
        decision = case.decision()
    finally:
        case.spent("total", started)
        runtime.observe(Record.of(case, "screen", status))
    reading = decision.reading
    return Screened(
        allow=not decision.refuses,
        decision=decision.result,
        cause=decision.cause,
        request_id=case.id,
        stream=decision.stream.id if decision.stream else None,
        action=decision.escalation.action if decision.escalation else None,
        evidence=reading.evidence if reading else None,
        threshold=reading.threshold if reading else None,
        verdicts={verdict.guard: verdict.outcome for verdict in decision.verdicts},
        hits=[
            Hit(prompt=index, guard=verdict.guard, outcome=verdict.outcome, **verdict.details())
            for index, prompt in enumerate(decision.prompts)
            for verdict in prompt.verdicts
            if verdict.hit
        ],
    )
