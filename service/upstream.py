"""One model server, and which headers pass between it and a caller."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

import orjson

from service.backends.base import Headers
from service.http_client import Pool, Response
from service.settings import Settings

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_SENT = _HOP_BY_HOP | {
    *(b"host", b"content-length", b"content-type", b"accept-encoding", b"expect"),
    b"proxy-authorization",
}
# Authorization names the stream, so the upstream must not accept the request on another key.
_NOT_SENT_WITH_AUTHORIZATION = _NOT_SENT | {b"x-api-key"}
_NOT_RETURNED = _HOP_BY_HOP | {b"content-length", b"date", b"server"}
# The body goes as the JSON that we parsed, and the reply must come in a form that we can check.
_ALWAYS = [(b"content-type", b"application/json"), (b"accept-encoding", b"identity")]


def passed_on(headers: Headers) -> Headers:
    """The reply headers that are the caller's business."""
    return [header for header in headers if header[0] not in _NOT_RETURNED]


class HttpReply:
    def __init__(self, response: Response) -> None:
        self.response = response

    async def head(self) -> tuple[int, Headers]:
        return self.response.status, passed_on(self.response.headers)

    async def body(self) -> AsyncIterator[bytes]:
        read = self.response.read
        while chunk := await read():
            yield chunk

    def close(self) -> None:
        self.response.close()


class Upstream:
    def __init__(self, root: str, settings: Settings) -> None:
        self.root = root
        key = settings.upstream_key
        self.own_headers: Headers = (
            [(b"authorization", b"Bearer " + key.get_secret_value().encode())] if key else []
        )
        self._pool = Pool(root, settings.deadlines.connect, settings.deadlines.silence)

    async def send(
        self,
        path: str,
        body: bytes | None,
        headers: Headers,
        extra: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """POST a caller's body, or GET without one. Only `extra` can set `X-Persist3-*`."""
        authorized = dict(headers).get(b"authorization")
        left_out = _NOT_SENT_WITH_AUTHORIZATION if authorized else _NOT_SENT
        sent = [
            header
            for header in headers
            if header[0] not in left_out and not header[0].startswith(b"x-persist3-")
        ]
        sent += _ALWAYS
        if extra:
            sent += [(name.encode(), value.encode()) for name, value in extra.items()]
        return HttpReply(await self._pool.request(path, sent, body))

    async def json(
        self,
        path: str,
        body: object = None,
        headers: Headers | None = None,
        extra: Mapping[str, str] | None = None,
    ) -> tuple[int, Any]:
        """The status and the parsed answer, or None for one that is not JSON."""
        reply = await self.send(
            path,
            None if body is None else orjson.dumps(body),
            self.own_headers if headers is None else headers,
            extra,
        )
        try:
            return reply.response.status, orjson.loads(b"".join([c async for c in reply.body()]))
        except orjson.JSONDecodeError:
            return reply.response.status, None
        finally:
            reply.close()

    async def knock(self) -> None:
        """Raise unless the server accepts connections. It sees no request."""
        (await self._pool.connect()).drop("we hung up")

    async def close(self) -> None:
        self._pool.close()
