"""Keeps the work on one large body from stalling the worker's other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

LARGE = 128 * 2**10  # bytes; below this the work is over in about the time that a thread takes
# The loop gives up the interpreter at every system call, and by default would then wait 5 ms for
# a busy thread to give it back.
SWITCH_SECONDS = 0.0002
# One, since the work holds the interpreter anyway, and needs several times its body in memory.
_THREAD = ThreadPoolExecutor(1, "large-body")


async def offload[T](size: int, work: Callable[[], T]) -> T:
    """Do work whose cost grows with a body of this many bytes."""
    if size <= LARGE:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
