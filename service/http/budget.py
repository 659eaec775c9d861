"""What all of one worker's requests may hold together, and reading a body within that."""

import asyncio
from contextlib import nullcontext
from typing import Self

from starlette.types import Receive

from service.dialects.json_body import too_large
from service.errors import BadRequestError
from service.http.headers import Headers, single_header
from service.settings import Settings

_NO_DEADLINE = nullcontext()  # most bodies come with their head, and a timer is not free


class Budget:
    def __init__(self, settings: Settings) -> None:
        self.limits = settings.limits
        self.patience = settings.deadlines.client
        self.requests = 0
        self.bytes = 0

    def share(self) -> Share:
        return Share(self)


class Share:
    """One request's part of the budget. Use it in `with`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0

    def __enter__(self) -> Self:
        self._budget.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.requests -= 1
        self._budget.bytes -= self._held

    def hold(self, size: int) -> None:
        """Count this many more bytes until the request ends. Raises a 429 if there is no room."""
        budget, limits = self._budget, self._budget.limits
        self._held += size
        budget.bytes += size
        # A few huge bodies must not shut out the usual ones, nor a request shut out itself.
        fair_share = limits.buffered_bytes // limits.requests
        if budget.bytes > limits.buffered_bytes and fair_share < self._held < budget.bytes:
            raise _overloaded()

    async def read_body(self, headers: Headers, receive: Receive, arrived: bool = False) -> bytes:
        if self._budget.requests > self._budget.limits.requests:
            raise _overloaded()
        if single_header(headers, b"content-encoding").lower() not in (b"", b"identity"):
            raise BadRequestError(
                "A compressed body is not supported.", "unsupported_encoding", 415
            )
        try:
            async with _NO_DEADLINE if arrived else asyncio.timeout(self._budget.patience):
                return await self._receive(
                    int(single_header(headers, b"content-length") or 0), receive
                )
        except TimeoutError:
            raise BadRequestError("The request took too long to arrive.", "timeout", 408) from None

    async def _receive(self, declared: int, receive: Receive) -> bytes:
        # One buffer: many chunks would leave the heap in pieces that cannot be given back.
        body, limits = bytearray(), self._budget.limits
        while max(declared, len(body)) <= limits.body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise BadRequestError("The request was cut short.")
            body += message["body"]
            self.hold(len(message["body"]))
            if len(body) <= limits.body_bytes and not message["more_body"]:
                return bytes(body)
        raise too_large(limits)


def _overloaded() -> BadRequestError:
    return BadRequestError("The server is at its limit. Try again shortly.", "overloaded", 429)
