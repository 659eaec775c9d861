"""What one worker process holds, and the background work that keeps it ready."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from guards.base import GuardError
from service.backends import open_backend
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.upstream import Upstream
from service.models.bundle import SHIPPED, Bundle
from service.models.guard_models import GuardModels
from service.models.served import ServedModel, check_match
from service.pipeline.decision import Decider
from service.pipeline.record import Record
from service.replies.checks import ReplyChecks, open_reply_checks
from service.review.bundles import Bundles
from service.review.controls import Controls
from service.review.recorder import Recorder
from service.settings import Settings
from service.store import open_store
from service.telemetry import Telemetry

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 30  # for a stored bundle that could not be used: it may have been added again


class Runtime:
    def __init__(self, settings: Settings, telemetry: Telemetry) -> None:
        self.settings = settings
        self.telemetry = telemetry
        self.store = open_store(settings)
        self.controls = Controls(self.store)
        self.decider = Decider(settings, self.store, b"")
        self.upstream = Upstream(settings.upstream, settings) if settings.upstream else None
        self.served: dict[str, ServedModel] = {}
        self.reply_checks: ReplyChecks | None = None
        self._files = load_bundles(settings)
        self._backends = {
            model: open_backend(settings, bundle.manifest.backend, model)
            for model, bundle in self._files.items()
        }
        self._guard_models = GuardModels(settings.guards)
        self._guards_work = False
        self._recorder = Recorder(settings, self.store)
        self._versions = Bundles(self.store)
        self._adopted: set[str] = set()  # models whose start-up bundle is in the store
        self._unusable: dict[str, float] = {}  # activated bundles that failed here, and when
        self._swapping = asyncio.Lock()
        self._secret = b""
        self._problems: dict[str, str] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Raises for what only the operator can mend. All else is retried, and we stay unready."""
        chores: dict[str, Callable[[], Awaitable[None]]] = {
            "guards": self._start_guards,
            "store": self._follow_store,
            "model": self._check_models,
            "bundle": self._follow_activations,
        }
        for name, chore in chores.items():
            await self._attempt(name, chore, fatal=(SetupError,))
        self._tasks = [asyncio.create_task(self._repeat(*chore)) for chore in chores.items()]
        self._tasks.append(asyncio.create_task(self._recorder.run()))

    async def refresh(self) -> None:
        """Take up the operator's latest change now, not at the next poll."""
        self._unusable.clear()
        await self._follow_store()
        await self._follow_activations()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._recorder.close()
        for backend in self._backends.values():
            await backend.close()
        if self.upstream:
            await self.upstream.close()
        await self._guard_models.close()
        await self.store.close()

    def problems(self) -> list[str]:
        """Why this worker is not ready. Empty if it is."""
        return [f"{name}: {problem}" for name, problem in self._problems.items()]

    @property
    def bundles(self) -> dict[str, Bundle]:
        return {model: served.bundle for model, served in self.served.items()}

    def find(self, name: str) -> ServedModel | None:
        if name in self.served or len(self.served) != 1:
            return self.served.get(name)
        (only,) = self.served.values()
        # The embedded model reads for any model. Other back ends read the one that answers.
        return only if not name or only.backend.name == "local" else None

    def model(self, name: str) -> ServedModel:
        """What checks a request for the named model."""
        if not (self._guards_work or (self.served and self.settings.lenient)):
            raise UnavailableError("guard", "A guard has not passed its self-test.")
        served = self.find(name)
        if served is None:
            known = ", ".join(self.served)
            raise BadRequestError(
                f"That model has no guardrail bundle here. Use one of: {known}.",
                "model_not_found",
                404,
            )
        return served

    async def check_bundle(self, bundle: Bundle) -> ServedModel:
        """Raises `SetupError` unless this worker could serve with the bundle."""
        backend = self._backends.get(bundle.manifest.model)
        if backend is None:
            raise SetupError(
                f"The bundle is for {bundle.manifest.model}, and this server has "
                f"{', '.join(self._backends)}."
            )
        await check_match(bundle, backend, self.settings)
        served = ServedModel(self.settings, bundle, backend, self._guard_models)
        served.matches = True
        return served

    def observe(self, record: Record) -> None:
        self.telemetry.observe(record)
        self._recorder.observe(record)

    async def _start_guards(self) -> None:
        if self._guards_work:
            return
        if not self.served:  # before the self-tests, so that failing open has the other checks
            await self._load_checks()
        await self._guard_models.start()
        self._guards_work = True

    async def _load_checks(self) -> None:
        await self._guard_models.load()
        self.reply_checks = await open_reply_checks(self.settings, self._guard_models)
        self.served = {
            model: ServedModel(self.settings, bundle, self._backends[model], self._guard_models)
            for model, bundle in self._files.items()
        }
        for served in self.served.values():
            for watch in served.watches.values():
                for guard, why in watch.screen.off.items():
                    log.info("The guard %s is off: %s", guard, why)

    async def _follow_store(self) -> None:
        # Asked each time: a store that lost its data gets the key back from us, or else has a new
        # one from another replica, and all must name a stream alike.
        secret = await self.store.secret()
        await self.controls.poll()
        campaigns = await self.store.campaigns()
        if secret != self._secret:
            self.decider, self._secret = Decider(self.settings, self.store, secret), secret
        self.decider.campaigns = campaigns

    async def _follow_activations(self) -> None:
        async with self._swapping:
            for model, served in self.served.items():
                if not served.matches or "store" in self._problems:
                    continue
                if model not in self._adopted:
                    await self._versions.adopt(served.bundle, given=bool(self.settings.bundle))
                    await self.controls.poll()
                    self._adopted.add(model)
                elif model not in self.controls.active:
                    await self._versions.restore(self._files[model], served.bundle)
                wanted = self.controls.active.get(model, served.bundle.id)
                failed = self._unusable.get(wanted)
                if wanted == served.bundle.id or (failed and time.time() - failed < RETRY_SECONDS):
                    continue
                try:
                    self.served[model] = await self.check_bundle(await self._versions.load(wanted))
                    log.info("Now serving %s with the bundle %s.", model, wanted)
                except SetupError as error:
                    self._unusable[wanted] = time.time()
                    self.telemetry.count_failure("bundle")
                    log.error("Keeping the bundle %s. %s", served.bundle.id, error)

    async def _check_models(self) -> None:
        checks = (served.check() for served in self.served.values())
        for error in await asyncio.gather(*checks, return_exceptions=True):
            if error:
                raise error
        if self.upstream and any(each.name == "local" for each in self._backends.values()):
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


def load_bundles(settings: Settings) -> dict[str, Bundle]:
    bundles: dict[str, Bundle] = {}
    for path in settings.bundle or [SHIPPED]:
        bundle = Bundle.load(path)
        if bundles.setdefault(bundle.manifest.model, bundle) is not bundle:
            raise SetupError(f"Two bundles are for the model {bundle.manifest.model}. Give one.")
    route_to = settings.streams.route_to
    reads_for_any = [bundle.manifest.backend for bundle in bundles.values()] == ["local"]
    if route_to and route_to not in bundles and not reads_for_any:
        raise SetupError(
            f"streams.route_to names {route_to}, which has no bundle. Add one with --bundle, "
            f"or choose from: {', '.join(bundles)}."
        )
    return bundles
