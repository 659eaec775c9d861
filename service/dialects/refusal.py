"""What a refused caller sees. It names no score, guard or reason: those would teach an attacker."""

from service.dialects.base import Call
from service.dialects.writing import whole_refusal
from service.http.headers import Headers
from service.settings import Refusal


def refusal(call: Call, request_id: str, settings: Refusal) -> tuple[int, Headers, bytes]:
    if settings.status:
        body = call.dialect.error(settings.status, "content_filter", settings.message)
    else:
        body = whole_refusal(call, request_id, settings.message)
    kind = b"text/event-stream" if call.streamed and not settings.status else b"application/json"
    # The Anthropic SDK reads the id from this header, and the OpenAI SDK from `x-request-id`.
    headers = [(b"content-type", kind), (b"request-id", request_id.encode())]
    return settings.status or 200, headers, body
