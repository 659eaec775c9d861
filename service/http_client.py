"""HTTP/1.1 to one server, over connections that are kept open. httptools does the parsing.

A general client cost as much as all the rest of the relay. This one has no redirects, cookies,
compression or retries, none of which a relay may apply.
"""

import asyncio
import math
import re
import ssl
from time import monotonic
from typing import cast

import httptools
from yarl import URL

from service.backends.base import Headers
from service.errors import BadRequestError, UnavailableError

# uvicorn drops an idle connection after 5 s, and a request sent just then would fail.
IDLE_SECONDS = 3
BUFFERED_BYTES = 2**19  # of a body; past this, the server has to wait for our reader
HEAD_BYTES = 2**16
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def unreachable(cause: str) -> UnavailableError:
    return UnavailableError("upstream", f"The model server failed: {cause}.")


class Response:
    """Reading raises `UnavailableError` if the body is cut short or the server falls silent."""

    def __init__(self, connection: "_Connection") -> None:
        self.status = 0
        self.headers: Headers = []
        self._connection: _Connection | None = connection  # None once no more will come
        self._failure = ""
        self._pieces: list[bytes | memoryview] = []
        self._size = 0
        self._waiter: asyncio.Future[None] | None = None

    def header(self, name: bytes) -> str:
        return dict(self.headers).get(name, b"").decode("latin-1")

    async def read(self) -> bytes:
        """All that has arrived, or nothing at the end."""
        while not self._pieces and await self.wait():
            pass
        data = b"".join(self._pieces)
        self._pieces, self._size = [], 0
        return data

    async def readexactly(self, n: int) -> bytes:
        while self._size < n:
            if not await self.wait():
                raise asyncio.IncompleteReadError(b"", n)
        self._size -= n
        count = 0
        while n > 0:
            n -= len(self._pieces[count])
            count += 1
        taken, self._pieces = self._pieces[:count], self._pieces[count:]
        if n:  # the last piece is that much too long
            last = memoryview(taken[-1])
            taken[-1] = last[:n]
            self._pieces.insert(0, last[n:])
        return b"".join(taken)

    async def wait(self) -> bool:
        """Wait for more. False if the response is complete."""
        if self._connection is None:
            if self._failure:
                raise unreachable(self._failure)
            return False
        self._waiter = self._connection.listen()
        await self._waiter
        return True

    def close(self) -> None:
        """Hang up, which stops the model. A complete response has no connection any more."""
        if self._connection:
            self._connection.drop("we hung up")

    def feed(self, data: bytes) -> bool:
        """Returns whether there is room for more."""
        self._pieces.append(data)
        self._size += len(data)
        return self._size < BUFFERED_BYTES

    def end(self, failure: str = "") -> None:
        self._connection, self._failure = None, failure
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Pool:
    """Opens as many connections as there are requests: the proxy limits those itself."""

    def __init__(self, root: str, connect_seconds: float, silence_seconds: float) -> None:
        self.silence_seconds = silence_seconds
        self.idle: dict[_Connection, None] = {}  # the last one in is the first one out
        self.open: set[_Connection] = set()
        self._connect_seconds = connect_seconds
        self._url = url = URL(root)
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._prefix = url.raw_path.rstrip("/")
        self._host = url.host_port_subcomponent

    async def request(self, path: str, headers: Headers, body: bytes | None) -> Response:
        """POST the body, or GET without one. Returns when the headers have come."""
        if _CONTROL.search(b"".join([value for _, value in headers])):
            raise BadRequestError("A request header holds a control character.")
        start = f"{self._prefix}{path} HTTP/1.1\r\nhost: {self._host}"
        start = f"GET {start}" if body is None else f"POST {start}\r\ncontent-length: {len(body)}"
        head = b"\r\n".join([start.encode(), *map(b": ".join, headers), b"\r\n"])
        connection = self._reuse() or await self.connect()
        response = connection.send(head, body or b"")
        try:
            while not response.status:
                await response.wait()
        except BaseException:
            response.close()
            raise
        return response

    async def connect(self) -> "_Connection":
        host, port = self._url.raw_host or "", self._url.port or 0
        try:
            async with asyncio.timeout(self._connect_seconds):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self), host, port, ssl=self._tls
                )
        except OSError as error:
            raise unreachable(f"no connection ({type(error).__name__})") from None
        return connection

    def close(self) -> None:
        for connection in list(self.open):
            connection.drop("we hung up")

    def _reuse(self) -> "_Connection | None":
        while self.idle:
            connection, _ = self.idle.popitem()
            if monotonic() < connection.deadline:  # its timer is late if the loop was busy
                return connection
        return None


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the methods that start with `on_`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._response: Response | None = None
        self._head_bytes = 0
        self._paused = False
        self.deadline = math.inf  # for the server's next byte, or if idle, for our next request

    def send(self, head: bytes, body: bytes) -> Response:
        self._response = response = Response(self)
        self._head_bytes = 0
        self.deadline = monotonic() + self._pool.silence_seconds
        if self in self._pool.open and not self._transport.is_closing():
            self._transport.writelines((head, body))
        else:
            self.drop("it hung up")
        return response

    def listen(self) -> "asyncio.Future[None]":
        if self._paused:
            self._resume()
        return self._loop.create_future()

    def drop(self, why: str) -> None:
        self._pool.idle.pop(self, None)
        if self in self._pool.open:
            self._pool.open.remove(self)
            self._timer.cancel()
            self._transport.abort()
        if self._response:
            self._response.end(why)
            self._response = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        response = self._response
        # Only a body of no stated length ends with its connection.
        complete = (
            not exc
            and response
            and response.status
            and not (response.header(b"content-length") or response.header(b"transfer-encoding"))
        )
        self.drop("" if complete else "it hung up")

    def data_received(self, data: bytes) -> None:
        response = self._response
        if response is None:
            return self.drop("it spoke out of turn")
        if not self._paused:
            self.deadline = monotonic() + self._pool.silence_seconds
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.drop("its answer is not HTTP")
        if not response.status:
            self._head_bytes += len(data)
            if self._head_bytes > HEAD_BYTES:
                self.drop("its headers are too long")
        return response.wake()

    def on_message_begin(self) -> None:
        if self._response is None:  # a second answer, which must not go to the next caller
            self.drop("it spoke out of turn")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._response and not self._response.status:  # later ones are trailers
            self._response.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self._response:
            if (status := self._parser.get_status_code()) >= 200:
                self._response.status = status
            else:  # an interim answer
                self._response.headers = []

    def on_body(self, body: bytes) -> None:
        if self._response and not self._response.feed(body) and not self._paused:
            self._paused, self.deadline = True, math.inf
            self._transport.pause_reading()

    def on_message_complete(self) -> None:
        if not (self._response and self._response.status):
            return
        # A server can answer before it has read the whole request.
        if not self._parser.should_keep_alive() or self._transport.get_write_buffer_size():
            self.drop("")
            return
        self._response.end()
        self._response = None
        if self._paused:
            self._resume()
        self.deadline = monotonic() + IDLE_SECONDS
        self._pool.idle[self] = None

    def _resume(self) -> None:
        self._paused, self.deadline = False, monotonic() + self._pool.silence_seconds
        self._transport.resume_reading()

    def _look(self) -> None:
        """One timer that looks often enough costs less than a new one for every chunk."""
        left, silence = self.deadline - monotonic(), self._pool.silence_seconds
        if left > 0:
            self._timer = self._loop.call_later(min(left, silence, IDLE_SECONDS), self._look)
        else:
            self.drop(f"it was silent for {silence:g} s")
