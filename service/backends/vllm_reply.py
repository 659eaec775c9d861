"""vLLM's reply, as it follows the add-on's states."""

from collections import deque
from collections.abc import AsyncIterator, Callable

import aiohttp

from service.backends import frames
from service.backends.base import Headers, Written
from service.errors import UnavailableError
from service.http.upstream import NETWORK_ERRORS, HttpReply, passed_on, unreachable


class FramedReply(HttpReply):
    """vLLM's own head in a frame, and then its body."""

    _head: tuple[int, Headers] | None = None

    async def head(self) -> tuple[int, Headers]:
        if self._head is None:
            try:
                status, headers = await frames.read_head(self.response.content)
            except NETWORK_ERRORS as error:
                raise unreachable(error) from None
            self._head = status, passed_on(headers)
        return self._head


class ScoredFramedReply(HttpReply):
    """A `ScoredReply`: the head and the body come in frames, among those of the tokens."""

    def __init__(self, response: aiohttp.ClientResponse, heads: int) -> None:
        super().__init__(response)
        self._frames = frames.ReplyFrames(heads)
        self._chunks = super().body()
        self._found: deque[bytes | Written | tuple[int, Headers]] = deque()
        self._listener: Callable[[Written], None] = lambda _: None
        self._head: tuple[int, Headers] | None = None

    def listen(self, listener: Callable[[Written], None]) -> None:
        self._listener = listener

    async def head(self) -> tuple[int, Headers]:
        while self._head is None:
            if not await self._read() or isinstance(found := self._found.popleft(), bytes):
                raise UnavailableError("states", "The vLLM add-on's answer has no head.")
            if isinstance(found, Written):
                self._listener(found)
            else:
                self._head = found[0], passed_on(found[1])
        return self._head

    async def body(self) -> AsyncIterator[bytes]:
        await self.head()
        while await self._read():
            pieces: list[bytes] = []
            # Bytes are passed on before the next tokens are heard of, which they would wait for.
            while self._found and not (pieces and isinstance(self._found[0], Written)):
                if isinstance(found := self._found.popleft(), Written):
                    self._listener(found)
                elif isinstance(found, bytes):
                    pieces.append(found)
            yield b"".join(pieces)

    async def _read(self) -> bool:
        """Whether another frame has come."""
        while not self._found:
            if (chunk := await anext(self._chunks, None)) is None:
                self._frames.end()
                return False
            self._found += self._frames.feed(chunk)
        return True
