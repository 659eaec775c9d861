"""Runs the model's steps on a few threads, shortest request first and several at a time."""

import asyncio
import heapq
import itertools
import math
import os
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from service.backends.embedded.engine import Engine, Output, Step
from service.errors import UnavailableError

BATCH_TOKENS = 128  # more are no faster for each token, and make the first wait for the last
_STEP_TOKENS = 16  # a step takes as long as this many more, mostly to fetch the weights
_STEPS_TIMED = 32
_FAR = 4  # times as long as another request
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_MOST_THREADS_PER_STEP = 4


def cost_of(tokens: int) -> int:
    """Of one step, in the unit of `Scheduler.speed`."""
    return tokens + _STEP_TOKENS


def share_cores() -> tuple[int, int]:
    """How many steps run at once, and on how many threads each."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # a container sees all of its host's cores
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        usable = min(usable or 1, math.ceil(quota / period))
    cores = max(1, int(asked) if asked.isdecimal() else usable or 1)
    threads = min(max(cores // 2, 1), _MOST_THREADS_PER_STEP)
    return cores // threads, threads


@dataclass(order=True)
class _Task:
    remaining: int  # the cost of the rest of its request, this step included
    arrival: int
    engine: Engine = field(compare=False)
    layers: tuple[int, ...] = field(compare=False)
    step: Step = field(compare=False)
    finish: Callable[[Output], Any] = field(compare=False)
    result: Future[Any] = field(compare=False, default_factory=Future)


class Scheduler:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._queue: list[_Task] = []
        self._arrivals = itertools.count()
        self._changed = threading.Condition()
        self._closed = False
        self._speeds: defaultdict[object, deque[float]] = defaultdict(
            partial(deque, maxlen=_STEPS_TIMED)
        )
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    def speed(self, engine: Engine, layers: tuple[int, ...]) -> float:
        """The cost that one worker gets through in a second. Infinite until it has been measured.

        It is a median, since one step may have loaded the layers or met a pause of the machine.
        """
        with self._changed:
            return statistics.median_high(self._speeds[engine, layers] or [math.inf])

    async def run[T](
        self,
        engine: Engine,
        layers: tuple[int, ...],
        step: Step,
        remaining: int,
        finish: Callable[[Output], T],
    ) -> T:
        """`finish` runs on the worker too, which keeps its arithmetic off the event loop."""
        task = _Task(remaining, next(self._arrivals), engine, layers, step, finish)
        with self._changed:
            if self._closed:
                raise _stopped()
            heapq.heappush(self._queue, task)
            self._changed.notify()
        result: T = await asyncio.wrap_future(task.result)
        return result

    def close(self) -> None:
        """Steps that have started are finished, and the others fail."""
        with self._changed:
            self._closed = True
            while self._queue:
                if (result := self._queue.pop().result).set_running_or_notify_cancel():
                    result.set_exception(_stopped())
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)
                if self._closed:
                    return
            self._run_batch(float("inf"))

    def _run_batch(self, shorter_than: float) -> None:
        if not (batch := self._take(shorter_than)):
            return
        first, paused = batch[0], 0.0

        def let_pass() -> None:
            nonlocal paused
            since = time.perf_counter()
            # Only a far shorter request, which also bounds how deep these calls nest.
            self._run_batch(first.remaining / _FAR)
            paused += time.perf_counter() - since

        started = time.perf_counter()
        try:
            outputs = first.engine.forward([task.step for task in batch], first.layers, let_pass)
            results = [task.finish(output) for task, output in zip(batch, outputs, strict=True)]
        except Exception as error:
            failure = UnavailableError(
                "states", f"The embedded model failed ({type(error).__name__})."
            )
            failure.__cause__ = error
            for task in batch:
                task.result.set_exception(failure)
            return
        seconds = time.perf_counter() - started - paused
        if (tokens := sum(len(task.step.tokens) for task in batch)) >= BATCH_TOKENS // 2:
            with self._changed:
                self._speeds[first.engine, first.layers].append(cost_of(tokens) / seconds)
        for task, result in zip(batch, results, strict=True):
            task.result.set_result(result)

    def _take(self, shorter_than: float) -> list[_Task]:
        batch: list[_Task] = []
        room = BATCH_TOKENS
        with self._changed:
            while self._queue and (task := self._queue[0]).remaining < shorter_than:
                alike = not batch or (task.engine, task.layers) == (
                    batch[0].engine,
                    batch[0].layers,
                )
                if batch and not (alike and len(task.step.tokens) <= room):
                    break
                if heapq.heappop(self._queue).result.set_running_or_notify_cancel():
                    batch.append(task)
                    room -= len(task.step.tokens)
                    # A short request must not wait for a step of a long one.
                    shorter_than = min(shorter_than, _FAR * task.remaining)
        return batch


def _stopped() -> UnavailableError:
    return UnavailableError("states", "The embedded model has been stopped.")
