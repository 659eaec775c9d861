"""LiteLLM's generic guardrail API. It asks before the model's call, and again about the reply."""

from typing import Any

from fastapi import APIRouter, Request

from guards.conversation import Conversation
from service.dialects import CHAT
from service.dialects.base import Call
from service.dialects.json_body import Json, field, objects
from service.dialects.reply_text import Channel, Pieces
from service.errors import BadRequestError
from service.gateways.screening import read_object, recorded, screen_chat
from service.http.headers import Headers
from service.pipeline.case import Case
from service.runtime import Runtime
from service.settings import Streams

PATH = "/beta/litellm_basic_guardrail_api"
router = APIRouter()


@router.post(PATH)
async def litellm_guardrail(request: Request) -> dict[str, str]:
    """Streams and policies follow LiteLLM's key and end user."""
    runtime: Runtime = request.app.state.runtime
    with runtime.budget.share() as share:
        body = await read_object(runtime, share, request)
        if (kind := body.get("input_type")) not in ("request", "response"):
            raise BadRequestError('`input_type` must be "request" or "response".')
        about = field(body, "request_data", dict)
        key = field(about, "user_api_key_hash", str)
        user = field(about, "user_api_key_end_user_id", str)
        credential, policies = [(b"x-api-key", key.encode())], runtime.pipeline.policies
        # LiteLLM knows a virtual key by its SHA-256, as a policy does.
        policy = policies.of_digest(key) or policies.of_request(credential)
        headers, named = _naming(user, policy.settings.streams)
        case = runtime.pipeline.begin(headers + credential, share.hold, policy)
        try:
            if kind == "request":
                model = field(body, "model", str)
                await screen_chat(runtime, case, "litellm", model, named | _chat(body))
            else:
                await _check_reply(runtime, case, named, _written(body))
        except BadRequestError as error:
            if case.mode.tolerates(error):
                return {"action": "NONE"}
            if error.status == 429:
                raise
            # LiteLLM reports any other answer as a fault of ours, and can be set to serve then.
            return {"action": "BLOCKED", "blocked_reason": str(error)}
    if case.refuses:
        return {"action": "BLOCKED", "blocked_reason": case.refusal.message}
    return {"action": "NONE"}


def _naming(user: str, settings: Streams) -> tuple[Headers, Json]:
    """The headers and fields that put an end user's id where the settings look for it."""
    if not user:
        return [], {}
    if settings.id_header:
        return [(settings.id_header.lower().encode(), user.encode())], {}
    fields: Any = user
    for key in reversed((settings.id_field or "user").split(".")):
        fields = {key: fields}
    return [], fields


def _chat(body: Json) -> Json:
    """LiteLLM gives every chat API as chat messages, and the others' input as bare texts."""
    messages = [*map(_with_plain_thinking, objects(body, "structured_messages"))]
    if not messages:
        images = [{"type": "image_url", "image_url": {"url": u}} for u in _strings(body, "images")]
        text = {"type": "text", "text": "\n\n".join(_strings(body, "texts"))}
        messages = [{"role": "user", "content": [text, *images] if images else text["text"]}]
        if calls := objects(body, "tool_calls"):
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
    tools = objects(body, "tools")
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _with_plain_thinking(message: Json) -> Json:
    """As an unknown field, the blocks and their signatures would be read as the caller's text."""
    if "thinking_blocks" not in message or "reasoning" in message:
        return message
    thoughts = [field(block, "thinking", str) for block in objects(message, "thinking_blocks")]
    rest = {key: value for key, value in message.items() if key != "thinking_blocks"}
    return rest | {"reasoning": "\n".join(filter(None, thoughts))}


def _written(body: Json) -> Pieces:
    texts = enumerate(_strings(body, "texts"))
    pieces = [(Channel(0, "text", call=number), text) for number, text in texts]
    for number, call in enumerate(objects(body, "tool_calls")):
        function = field(call, "function", dict)
        pieces.append((Channel(0, "labels", call=number), field(function, "name", str)))
        pieces.append((Channel(0, "arguments", call=number), field(function, "arguments", str)))
    return pieces


async def _check_reply(runtime: Runtime, case: Case, named: Json, pieces: Pieces) -> None:
    """LiteLLM sends no prompt with it, and asks many times as a streamed reply grows."""
    guards = runtime.models.reply_guards(case.policy.name) if case.mode.checking else ()
    call = Call(CHAT, named, b"", "", False, (Conversation.of(""),), named.get("user"))
    if guards:
        with recorded(runtime, case, "litellm_reply", always=False):
            await runtime.pipeline.check_reply(call, case, guards, pieces)


def _strings(body: Json, key: str) -> list[str]:
    texts = field(body, key, list)
    if not all(type(text) is str for text in texts):
        raise BadRequestError(f"Each entry of `{key}` must be a string.")
    return texts
