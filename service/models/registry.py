"""The models that one worker serves, and which bundle each is served with."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from guards.runner import ActiveGuard, reply_guards
from service.backends import open_backend
from service.errors import BadRequestError, SetupError, UnavailableError
from service.models.aliases import Aliases, no_route
from service.models.bundle import SHIPPED, Bundle
from service.models.guard_models import models_by_policy
from service.models.served import ServedModel, check_match
from service.pipeline.decision import SwitchedOff
from service.review.bundles import Bundles
from service.review.controls import Controls
from service.settings import Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 30  # for a stored bundle that could not be used: it may have been added again


class ModelRegistry:
    def __init__(self, settings: Settings, controls: Controls, versions: Bundles) -> None:
        self.served: dict[str, ServedModel] = {}
        self.guard_models = models_by_policy(settings)
        self._reply_guards: dict[str, list[ActiveGuard]] = {}
        self._settings = settings
        self._controls = controls
        self._versions = versions
        self._files = load_bundles(settings)
        self._backends = {
            model: open_backend(settings, bundle.manifest.backend, model)
            for model, bundle in self._files.items()
        }
        self._aliases = Aliases(
            settings, [model for model, backend in self._backends.items() if not backend.embedded]
        )
        self._guards_work = False
        self._followed: set[str] = set()  # models whose active bundle has been looked up and tried
        self._unusable: dict[str, float] = {}  # activated bundles that failed here, and when
        self._swapping = asyncio.Lock()

    @property
    def any_embedded(self) -> bool:
        return any(backend.embedded for backend in self._backends.values())

    @property
    def settled(self) -> bool:
        """Until then, a model may have its start-up bundle in place of the active one."""
        return self._followed == set(self._files)

    @property
    def waiting(self) -> list[str]:
        """The models that are up, and whose new start-up bundle has yet to be taught."""
        up = (model for model, served in self.served.items() if served.matches)
        return [model for model in up if model in self._controls.waiting]

    @property
    def any_off(self) -> bool:
        return self._controls.any_off

    def switched_off(self, name: str, credential: str) -> SwitchedOff | None:
        """Whether the operator has switched off the credential, the model or its base."""
        served = self._find(name)
        model = served.bundle.manifest.model if served else ""
        if self._controls.is_off("", credential):
            return SwitchedOff("credential", model)
        base = self._aliases.bases.get(name, "")
        off = any(self._controls.is_off(each, "") for each in (name, model, base))
        return SwitchedOff("model", model) if off else None

    def reply_guards(self, policy: str) -> Sequence[ActiveGuard]:
        """Without any, replies are not even parsed."""
        return self._reply_guards.get(policy, ())

    def reader_for(self, name: str) -> str:
        """For a gateway, whose model may be anyone's: that one or its base, or else the first."""
        if alias := self._aliases.known.get(name):
            return alias.base
        return name if name and self._find(name) else next(iter(self._files))

    def require(self, name: str, lenient: bool) -> ServedModel:
        """What checks a request for the named model."""
        if not (self._guards_work or (self.served and lenient)):
            raise UnavailableError("guard", "A guard has not passed its self-test.")
        served = self._find(name)
        if served is None:
            known = ", ".join(self.served)
            raise BadRequestError(
                f"That model has no guardrail bundle here. Use one of: {known}.",
                "model_not_found",
                404,
            )
        if alias := self._aliases.known.get(name):
            alias.use()
        return served

    def require_match(self, name: str, served: ServedModel) -> None:
        """Raises `UnavailableError` until the named model's states are known to match."""
        served.require_match()
        if alias := self._aliases.known.get(name):
            alias.require_match()

    def require_routes(self) -> None:
        """For the start. An upstream that is still down is given the benefit of the doubt."""
        for name in () if self._aliases.unlisted else self._settings.routes():
            alias = self._aliases.known.get(name)
            if not self._find(name) or (alias and alias.matches is False):
                raise no_route(name)

    async def try_bundle(self, bundle: Bundle) -> ServedModel:
        """Raises `SetupError` unless this worker could serve with the bundle."""
        backend = self._backends.get(bundle.manifest.model)
        if backend is None:
            raise SetupError(
                f"The bundle is for {bundle.manifest.model}, and this server has "
                f"{', '.join(self._backends)}."
            )
        await check_match(bundle, backend, self._settings)
        served = ServedModel(self._settings, bundle, backend, self.guard_models)
        served.matches = True
        return served

    async def start_guards(self) -> None:
        if self._guards_work:
            return
        if not self.served:  # before the self-tests, so that failing open has the other checks
            await self._load()
        for models in self.guard_models.values():
            await models.start()
        self._guards_work = True

    async def check_models(self) -> None:
        checks = (served.check() for served in self.served.values())
        for error in await asyncio.gather(*checks, return_exceptions=True):
            if error:
                raise error

    async def follow_aliases(self) -> None:
        await self._aliases.follow(self.served)

    async def follow_activations(self, on_failure: Callable[[], None], retry: bool = False) -> None:
        """Serve each model with its active bundle. With `retry`, even one that has just failed."""
        async with self._swapping:
            for model, served in self.served.items():
                if served.matches:
                    await self._follow(model, served.bundle, on_failure, retry)
                    self._followed.add(model)

    async def close(self) -> None:
        await self._aliases.close()
        for backend in self._backends.values():
            await backend.close()
        for models in self.guard_models.values():
            await models.close()

    def _find(self, name: str) -> ServedModel | None:
        if alias := self._aliases.known.get(name):
            return self.served.get(alias.base)
        if name in self.served or len(self.served) != 1:
            return self.served.get(name)
        (only,) = self.served.values()
        return only if not name or only.backend.embedded else None

    async def _follow(
        self, model: str, serving: Bundle, on_failure: Callable[[], None], retry: bool
    ) -> None:
        await self._versions.keep(self._files[model], serving, given=bool(self._settings.bundle))
        if not self._followed:
            await self._versions.name_served(list(self._files))
        await self._controls.poll()
        wanted = self._controls.active.get(model, serving.id)
        failed_lately = time.time() - self._unusable.get(wanted, 0) < RETRY_SECONDS
        if wanted == serving.id or (failed_lately and not retry):
            return
        try:
            self.served[model] = await self.try_bundle(await self._versions.load(wanted))
            log.info("Now serving %s with the bundle %s.", model, wanted)
        except SetupError as error:
            self._unusable[wanted] = time.time()
            on_failure()
            log.error("Keeping the bundle %s. %s", serving.id, error)

    async def _load(self) -> None:
        for policy, models in self.guard_models.items():
            await models.load()
            settings = self._settings.under(policy) if policy else self._settings
            self._reply_guards[policy] = reply_guards(settings.guards, models)
        self.served = {
            model: ServedModel(self._settings, bundle, self._backends[model], self.guard_models)
            for model, bundle in self._files.items()
        }
        for served in self.served.values():
            every = (checks for own in served.checks.values() for checks in own.values())
            for guard, why in dict.fromkeys(
                off for each in every for off in each.guards.off.items()
            ):
                log.info("The guard %s is off: %s", guard, why)


def load_bundles(settings: Settings) -> dict[str, Bundle]:
    bundles: dict[str, Bundle] = {}
    for path in settings.bundle or [SHIPPED]:
        bundle = Bundle.load(path)
        if bundles.setdefault(bundle.manifest.model, bundle) is not bundle:
            raise SetupError(f"Two bundles are for the model {bundle.manifest.model}. Give one.")
    return bundles
