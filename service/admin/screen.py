"""`POST /admin/screen`: a verdict without a reply, for a gateway that calls us as its guard."""

from typing import Literal

from fastapi import APIRouter, Request

from service.admin.schemas import Hit, Screened
from service.dialects import DIALECTS
from service.gateways.screening import caller_headers, recorded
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
    headers = caller_headers(request)
    with runtime.budget.share() as share:
        case = runtime.pipeline.begin(headers, share.hold)
        with recorded(runtime, case, "screen"):
            raw = await share.read_body(headers, request.receive)
            source = Screening(runtime.settings, runtime.models, case)
            await runtime.pipeline.check_body(_BY_NAME[dialect], raw, case, source)
    decision = case.decision()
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
