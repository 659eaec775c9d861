"""HTTP headers, as ASGI has them."""

from service.errors import BadRequestError

Headers = list[tuple[bytes, bytes]]  # with lower-case names


def single_header(headers: Headers, name: bytes) -> bytes:
    values = [value for key, value in headers if key == name]
    if len(values) > 1:  # we might read one and the upstream another
        raise BadRequestError(f"The header {name.decode()} is given more than once.")
    return values[0].strip() if values else b""


def is_event_stream(headers: Headers) -> bool:
    return dict(headers).get(b"content-type", b"").lower().startswith(b"text/event-stream")
