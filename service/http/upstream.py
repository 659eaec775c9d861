"""The HTTP client for one model server."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import orjson
from multidict import CIMultiDict
from yarl import URL

from service.errors import BadRequestError, UnavailableError
from service.http.headers import Headers
from service.settings import Settings

NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.IncompleteReadError)
# A reply is read and passed on in pieces of this size. A slow client holds a few of them.
PIECE_BYTES = 2**15

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_SENT = _HOP_BY_HOP | {
    *(b"host", b"content-length", b"content-type", b"accept-encoding", b"expect"),
    b"proxy-authorization",
}
_NOT_RETURNED = _HOP_BY_HOP | {b"content-length", b"date", b"server"}
# The body goes as the JSON that we parsed, and the reply must come in a form that we can check.
_ALWAYS = {"content-type": "application/json", "accept-encoding": "identity"}


def unreachable(error: BaseException) -> UnavailableError:
    # Only the type: aiohttp's messages can quote headers and bodies.
    return UnavailableError("upstream", f"The model server failed ({type(error).__name__}).")


def passed_on(headers: Headers) -> Headers:
    """The reply headers that are the caller's business. Those of CORS are ours to set."""
    return [
        (name, value)
        for name, value in headers
        if name not in _NOT_RETURNED and not name.startswith(b"access-control-")
    ]


class HttpReply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response

    async def head(self) -> tuple[int, Headers]:
        raw = self.response.raw_headers
        return self.response.status, passed_on([(name.lower(), value) for name, value in raw])

    async def body(self) -> AsyncIterator[bytes]:
        read = self.response.content.read
        try:
            while chunk := await read(PIECE_BYTES):
                yield chunk
        except NETWORK_ERRORS as error:
            raise unreachable(error) from None

    def close(self) -> None:
        # A reply that was read to its end has given its connection back to the pool already.
        self.response.close()


class Upstream:
    def __init__(self, root: str, settings: Settings) -> None:
        self.root = root
        self._deadlines = settings.deadlines
        key = settings.upstream_key
        # A judge's key that was read from a file often ends in a line break.
        token = key.get_secret_value().strip().encode() if key else b""
        self.own_headers: Headers = [(b"authorization", b"Bearer " + token)] if token else []
        self._urls: dict[str, URL] = {}
        self._session: aiohttp.ClientSession | None = None

    async def send(
        self,
        path: str,
        body: bytes | None,
        headers: Headers,
        extra: Mapping[str, str] | None = None,
    ) -> HttpReply:
        """POST a caller's body, or GET without one. Only `extra` can set `X-Persist3-*`."""
        sent = CIMultiDict(
            (name.decode("latin-1"), value.decode(errors="replace"))  # aiohttp writes UTF-8
            for name, value in headers
            if name not in _NOT_SENT and not name.startswith(b"x-persist3-")
        )
        if sent.get("authorization"):
            # That one names the stream, so the upstream must not accept the request on the other.
            sent.popall("x-api-key", None)
        if extra:
            sent.update(extra)
        url = self._urls.get(path) or self._urls.setdefault(path, URL(self.root + path))
        try:
            response = await self._connect().request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=sent,
                allow_redirects=False,
            )
        except NETWORK_ERRORS as error:
            raise unreachable(error) from None
        except ValueError:
            raise BadRequestError("A request header holds a control character.") from None
        return HttpReply(response)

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
        url = URL(self.root)
        try:
            async with asyncio.timeout(self._deadlines.connect):
                _, writer = await asyncio.open_connection(url.host, url.port)
        except OSError as error:
            raise unreachable(error) from None
        writer.close()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _connect(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The proxy limits requests itself. uvicorn drops idle connections after 5 s, and
                # a POST sent just then would fail, so let go of them first.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=self._deadlines.connect, sock_read=self._deadlines.silence
                ),
                headers=_ALWAYS,
                cookie_jar=aiohttp.DummyCookieJar(),  # one caller's cookie is not another's
                auto_decompress=False,
                skip_auto_headers=("user-agent", "accept"),
                read_bufsize=PIECE_BYTES,
            )
        return self._session
