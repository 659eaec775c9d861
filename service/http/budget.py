"""What all of one worker's requests may hold together, and reading a body within that."""

import asyncio
from contextlib import nullcontext
from typing import Self

from starlette.types import Receive

from service.backends.base import Headers
from service.dialects.json_body import MAX_VALUES, too_large
from service.errors import BadRequestError
from service.offload import offload
from service.pipeline.identity import single_header
from service.settings import Settings

# Parsed, a JSON value takes about this much memory, however short it is.
_VALUE_BYTES = 64
_WEIGHED_FROM = 2**13  # bytes
_NO_DEADLINE = nullcontext()  # most bodies come with their head, and a timer is not free


class Budget:
    def __init__(self, settings: Settings) -> None:
        self.limits = settings.limits
        self.patience = settings.deadlines.client
        self.requests = 0
        self.bytes = 0

    def share(self) -> "Share":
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
                raw = await self._receive(
                    int(single_header(headers, b"content-length") or 0), receive
                )
        except TimeoutError:
            raise BadRequestError("The request took too long to arrive.", "timeout", 408) from None
        if len(raw) > _WEIGHED_FROM:
            values = await offload(len(raw), lambda: sum([raw.count(mark) for mark in b"{[,"]))
            self.hold(_VALUE_BYTES * min(values, MAX_VALUES))
        return raw

    async def _receive(self, declared: int, receive: Receive) -> bytes:
        chunks, size, limits = [], 0, self._budget.limits
        while max(declared, size) <= limits.body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise BadRequestError("The request was cut short.")
            chunks.append(message["body"])
            size += len(chunks[-1])
            self.hold(len(chunks[-1]))
            if size <= limits.body_bytes and not message["more_body"]:
                return b"".join(chunks)
        raise too_large(limits)


def _overloaded() -> BadRequestError:
    return BadRequestError("The server is at its limit. Try again shortly.", "overloaded", 429)
