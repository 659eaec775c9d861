"""What one worker process holds, and the background work that keeps it ready."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from guards.base import GuardError
from service.errors import SetupError, UnavailableError
from service.http.budget import Budget
from service.http.upstream import Upstream
from service.models.bundle import Bundle
from service.models.registry import ModelRegistry
from service.pipeline.check import Pipeline
from service.pipeline.record import Record
from service.review.bundles import Bundles
from service.review.carry_over import CarryOver
from service.review.controls import Controls
from service.review.recorder import Recorder
from service.settings import Settings
from service.store import open_store
from service.telemetry import Telemetry

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Runtime:
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        self.settings = settings
        self.telemetry = telemetry
        self.store = open_store(settings, telemetry.count_loss)
        self.controls = Controls(self.store)
        self.models = ModelRegistry(settings, self.controls, Bundles(self.store))
        self.pipeline = Pipeline(settings, self.store)
        for policy in self.pipeline.policies.all[1:]:
            telemetry.expect(policy)
        self.budget = Budget(settings)
        self.upstream = Upstream(settings.upstream, settings) if settings.upstream else None
        self._recorder = Recorder(settings, self.store)
        self._carry_over = CarryOver(settings, self.store)
        self._risks_logged = False
        self._problems: dict[str, str] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Raises for what only the operator can mend. All else is retried, and we stay unready."""
        chores: dict[str, Callable[[], Awaitable[None]]] = {
            "guards": self.models.start_guards,
            "store": self._follow_store,
            "store writes": self._probe_store,
            "model": self._check_models,
            "bundle": self._follow_activations,
            "aliases": self.models.follow_aliases,
        }
        for name, chore in chores.items():
            await self._attempt(name, chore, fatal=(SetupError,))
        self.models.require_routes()
        self._tasks = [asyncio.create_task(self._repeat(*chore)) for chore in chores.items()]
        self._tasks.append(asyncio.create_task(self._recorder.run()))

    async def refresh(self) -> None:
        """Take up the operator's latest change now, not at the next poll."""
        await self._follow_store()
        await self._follow_activations(retry=True)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._recorder.close()
        await self.models.close()
        if self.upstream:
            await self.upstream.close()
        await self.store.close()

    def problems(self) -> list[str]:
        """Why this worker is not ready. Empty if it is."""
        if not (self._problems or self.models.settled):
            return ["bundle: The active bundle is being loaded."]
        return [f"{name}: {problem}" for name, problem in self._problems.items()]

    @property
    def store_writes(self) -> bool:
        return "store writes" not in self._problems

    @property
    def bundles(self) -> dict[str, Bundle]:
        return {model: served.bundle for model, served in self.models.served.items()}

    async def check_bundle(self, bundle: Bundle) -> None:
        """Raises `SetupError` unless this worker could serve with the bundle."""
        await self.models.try_bundle(bundle)

    def observe(self, record: Record) -> None:
        self.telemetry.observe(record)
        self._recorder.observe(record)

    async def _follow_store(self) -> None:
        await self.controls.poll()
        await self.store.recover()
        await self.pipeline.refresh()

    async def _probe_store(self) -> None:
        await self.store.probe()
        if not self._risks_logged:
            for risk in await self.store.risks():
                log.warning("%s", risk)
            self._risks_logged = True

    async def _follow_activations(self, retry: bool = False) -> None:
        if "store" not in self._problems:
            await self.models.follow_activations(
                lambda: self.telemetry.count_failure("bundle"), retry
            )
            await self._carry_over.advance(self.models.waiting)

    async def _check_models(self) -> None:
        await self.models.check_models()
        if self.upstream and self.models.any_embedded:  # no check of a model has reached it
            await self.upstream.knock()

    async def _repeat(self, name: str, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._attempt(name, chore)

    async def _attempt(
        self,
        name: str,
        chore: Callable[[], Awaitable[None]],
        fatal: tuple[type[Exception], ...] = (),
    ) -> None:
        try:
            await chore()
        except fatal:
            raise
        except Exception as error:
            ours = isinstance(error, SetupError | UnavailableError | GuardError)
            problem = str(error) if ours else f"Unexpected {type(error).__name__}."
            if self._problems.get(name) != problem:
                log.error("Not ready. %s: %s", name, problem, exc_info=not ours)
            self._problems[name] = problem
        else:
            if self._problems.pop(name, None):
                log.info("Recovered: %s", name)
