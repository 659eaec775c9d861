import asyncio
import threading

import pytest

from service.backends.embedded import scheduler as module
from service.backends.embedded.engine import Step
from service.backends.embedded.scheduler import Scheduler, share_cores
from service.errors import UnavailableError


class HeldEngine:
    """Waits in its first step until it is let go."""

    def __init__(self):
        self.entered, self.go, self.batches = threading.Event(), threading.Event(), []

    def forward(self, steps, layers, between):
        self.entered.set()
        self.go.wait(30)
        between()
        self.batches.append([step.tokens[0] for step in steps])
        return steps


async def held(*remaining):
    """A scheduler that is in a step of the first request, with the others queued."""
    scheduler, engine, tasks = Scheduler(1), HeldEngine(), []
    for own in remaining:
        running = scheduler.run(engine, (1,), Step([own], None), own, lambda step: step.tokens[0])
        tasks.append(asyncio.create_task(running))
        await asyncio.to_thread(engine.entered.wait)
    await asyncio.sleep(0)
    return scheduler, engine, tasks


async def test_short_requests_run_together_in_the_middle_of_a_long_ones_step():
    scheduler, engine, tasks = await held(9000, 8000, 2000, 30, 20)
    engine.go.set()
    assert await asyncio.gather(*tasks) == [9000, 8000, 2000, 30, 20]
    assert engine.batches[:2] == [[20, 30], [9000]]
    scheduler.close()


async def test_closing_leaves_nothing_waiting():
    scheduler, engine, (running, queued, cancelled) = await held(10, 20, 30)
    cancelled.cancel()
    closing = asyncio.create_task(asyncio.to_thread(scheduler.close))
    with pytest.raises(UnavailableError, match="stopped"):
        await queued
    engine.go.set()
    await closing
    assert await running == 10
    with pytest.raises(UnavailableError, match="stopped"):
        await scheduler.run(engine, (1,), Step([1], None), 1, id)


async def test_a_failed_step_quotes_nothing_and_the_next_one_runs():
    scheduler, engine = Scheduler(1), HeldEngine()
    engine.go.set()
    with pytest.raises(UnavailableError, match=r"failed \(KeyError\)\.$"):
        await scheduler.run(engine, (1,), Step([1], None), 1, lambda _: {}["a prompt"])
    assert await scheduler.run(engine, (1,), Step([1], None), 1, lambda _: "done") == "done"
    scheduler.close()


@pytest.mark.parametrize(("limit", "shared"), [("150000 100000", (2, 1)), ("max 100000", (16, 4))])
def test_a_container_uses_the_cores_that_it_may(monkeypatch, tmp_path, limit, shared):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(module, "_CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr(module.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert share_cores() == shared
