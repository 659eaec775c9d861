"""A deadline for the store's answer, which our own busy event loop cannot use up."""

import asyncio
from typing import Any

_STEPS = 20


class Deadline:
    """As `asyncio.timeout`, but one turn of the loop, however long, counts as one step at most.

    In a burst a turn can take a second, while the store's answer lies ready to be read.
    """

    def __init__(self, seconds: float) -> None:
        self._step = seconds / _STEPS
        self._timeout = asyncio.timeout(None)
        self._loop = asyncio.get_running_loop()

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._count_down(_STEPS)

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def _count_down(self, steps: int) -> None:
        if steps:
            self._timer: asyncio.TimerHandle = self._loop.call_later(
                self._step, self._count_down, steps - 1
            )
        else:
            self._timeout.reschedule(0)
