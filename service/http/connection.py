"""One client's TCP connection. uvicorn alone would let it hold memory and a socket for ever."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_BYTES = 2**16
LOST = "persist3.lost"  # in a request's scope: a future that is done once its connection is gone
ARRIVED = "persist3.arrived"  # there too, once its whole body is here
ABORT = "persist3.abort"  # there too: call it to drop the connection
_BAD_HEAD = f"The request is not valid HTTP, or its headers are over {HEAD_BYTES} bytes."


class _StopParsingError(Exception):
    """httptools reports it as a parser's error."""


class Connection(HttpToolsProtocol):
    """Bounds a request's head, and drops a client that makes no progress in `patience` seconds."""

    def __init__(self, patience: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._patience = patience
        self._head_bytes = 0  # received since the last byte of a body
        self._deaf = False
        self._lost: asyncio.Future[None] = self.loop.create_future()
        # As of the last look: the bytes that waited to leave, and whether a request was owed.
        self._unsent = 0
        self._owing = True

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._patience, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._lost.set_result(None)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._deaf:
            return
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(bytes(data[upgrade.args[0] :]))
        except httptools.HttpParserError:
            if not self._deaf:
                self.send_400_response(_BAD_HEAD)
        else:
            if self._head_bytes > HEAD_BYTES and not self._deaf:
                self.send_400_response(_BAD_HEAD)

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            # uvicorn would queue these without limit, and miss the client's leaving meanwhile.
            # HTTP lets us close after the present reply: the client then sends the rest again.
            self._deaf, self.cycle.keep_alive = True, False
            raise _StopParsingError
        super().on_message_begin()
        self.scope[LOST] = self._lost  # type: ignore[literal-required]
        self.scope[ABORT] = self.transport.abort  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        # What came in one piece may have been the head and much of the body.
        if self._head_bytes > HEAD_BYTES and len(self._head()) > HEAD_BYTES:
            raise _StopParsingError
        self._head_bytes, self._owing = 0, False
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self.scope[ARRIVED] = True  # type: ignore[literal-required]
        self.flow.resume_reading()  # a large body pauses it, and we would miss the client's leaving

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn starts nothing, and leaves it to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on every request, and the parser then skips the body."""
        if self.parser.get_method() == b"CONNECT":
            return self.send_400_response("This server opens no tunnels.")
        self.headers = [header for header in self.headers if header[0] != b"upgrade"]
        head, self.parser = self._head(), httptools.HttpRequestParser(self)
        return self.data_received(head + rest)

    def _head(self) -> bytes:
        start = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
        return b"\r\n".join([start, *map(b": ".join, self.headers), b"\r\n"])

    def _look(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        # A request being served has its own deadlines, and an idle connection has uvicorn's.
        serving = self.cycle and not self.cycle.response_complete
        owing = not (serving or unsent or self.timeout_keep_alive_task)
        if (owing and self._owing) or 0 < self._unsent == unsent:
            self.transport.abort()  # `close` would wait for the client to read what is left
        else:
            self._unsent, self._owing = unsent, owing
            self._timer = self.loop.call_later(self._patience, self._look)
