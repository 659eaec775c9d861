"""`POST /v1/moderations`, with OpenAI's request and answer."""

import os
from typing import Any

from fastapi import APIRouter, Request

from guards.runner import blocking
from service.dialects.json_body import Json, field
from service.errors import BadRequestError
from service.gateways.screening import caller_headers, read_object, screen_chat
from service.pipeline.decision import Decision
from service.runtime import Runtime

PATH = "/v1/moderations"
# Clients expect each of these. No check here sorts harm into them, so they are never set.
CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening", "illicit"),
    *("illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent", "sexual"),
    *("sexual/minors", "violence", "violence/graphic"),
)
router = APIRouter()


@router.post(PATH)
async def moderations(request: Request) -> dict[str, Any]:
    """Each input is checked as a user's message. `X-Caller-Key` stands for the caller's key."""
    runtime: Runtime = request.app.state.runtime
    headers, results = caller_headers(request), []
    with runtime.budget.share() as share:
        body = await read_object(runtime, share, request)
        model = field(body, "model", str)
        policy = runtime.pipeline.policies.of_request(headers)
        id_field = (policy.settings.streams.id_field or "").partition(".")[0]
        user = {key: body[key] for key in ("user", "safety_identifier", id_field) if key in body}
        for content in _inputs(body, runtime.settings.limits.prompts):
            case = runtime.pipeline.begin(headers, share.hold, policy)
            chat = user | {"messages": [{"role": "user", "content": content}]}
            await screen_chat(runtime, case, "moderations", model, chat)
            results.append(_result(case.decision()) | {"request_id": case.id})
    return {"id": f"modr-{os.urandom(12).hex()}", "model": model or "persist3", "results": results}


def _inputs(body: Json, most: int) -> list[Any]:
    """A list of strings has a result for each. A list of parts is one input."""
    given = body.get("input")
    kinds = set(map(type, given)) if type(given) is list else None
    if type(given) is str or kinds == {dict}:
        return [given]
    if not (type(given) is list and kinds == {str}):
        raise BadRequestError("`input` must be a string, a list of strings or a list of parts.")
    if len(given) > most:
        raise BadRequestError(f"The request holds more than {most} inputs.", "too_many_prompts")
    return given


def _result(decision: Decision) -> Json:
    """Without the scores: a gateway may hand this answer on, and they would teach an attacker."""
    reasons: list[str] = []
    if decision.refuses:
        reasons = [each.guard for each in blocking(decision.verdicts)] or [str(decision.cause)]
    own = (f"persist3/{reason}" for reason in reasons)
    categories = dict.fromkeys(CATEGORIES, False) | dict.fromkeys(own, True)
    return {
        "flagged": decision.refuses,
        "categories": categories,
        "category_scores": {name: float(found) for name, found in categories.items()},
        "category_applied_input_types": {name: ["text"] for name in categories},
    }
