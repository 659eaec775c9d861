"""Runs the model's steps on a few threads, shortest request first and several at a time."""

import asyncio
import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from service.backends.embedded.engine import Engine, Output, Step
from service.errors import UnavailableError

T = TypeVar("T")

BATCH_TOKENS = 128  # more are no faster for each token, and make the first wait for the last
_SMOOTHING = 4096  # tokens over which the speed is averaged
_MOST_THREADS_PER_STEP = 4


def share_cores() -> tuple[int, int]:
    """How many steps run at once, and on how many threads each."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = max(1, int(asked) if asked.isdecimal() else usable or 1)
    threads = min(max(cores // 2, 1), _MOST_THREADS_PER_STEP)
    return cores // threads, threads


@dataclass(order=True)
class _Task:
    remaining: int  # tokens of its request, these included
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
        self._tokens = self._seconds = 0.0
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(workers)]
        for thread in self._threads:
            thread.start()

    @property
    def speed(self) -> float:
        """Tokens a second for one worker, of late. Infinite until it has been measured."""
        return self._tokens / self._seconds if self._seconds else float("inf")

    async def run(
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
            heapq.heappush(self._queue, task)
            self._changed.notify()
        result: T = await asyncio.wrap_future(task.result)
        return result

    def forget_speed(self) -> None:
        self._tokens = self._seconds = 0.0

    def close(self) -> None:
        with self._changed:
            self._closed = True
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
            self._run_batch(first.remaining / 4)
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
        self._count(sum(len(t.step.tokens) for t in batch), time.perf_counter() - started - paused)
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
        return batch

    def _count(self, tokens: int, seconds: float) -> None:
        if tokens >= BATCH_TOKENS // 2:  # a smaller step mostly waits for the weights
            kept = max(0.0, 1 - tokens / _SMOOTHING)
            self._tokens = kept * self._tokens + tokens
            self._seconds = kept * self._seconds + seconds
