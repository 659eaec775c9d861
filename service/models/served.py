"""One served model: its back end, its bundle, and whether the two still match."""

import asyncio
import shlex
import time
from collections.abc import Mapping

from guards.conversation import Shape
from service.backends.base import Backend, ModelInfo
from service.errors import BadRequestError, SetupError, UnavailableError
from service.models import reference
from service.models.bundle import Bundle
from service.models.checks import PromptChecks, open_checks
from service.models.guard_models import GuardModels
from service.settings import Settings

RECHECK_SECONDS = 60
_SHAPES = {"completion": "raw completions", "prefill": "chats that continue the last message"}


async def _describe(backend: Backend, model: str, settings: Settings) -> ModelInfo:
    # The embedded model is loaded by the first call, and perhaps downloaded.
    deadline = None if backend.embedded else settings.deadlines.connect
    try:
        async with asyncio.timeout(deadline):
            return await backend.describe(model)
    except TimeoutError:
        raise UnavailableError("states", "The model server does not answer.") from None


async def check_match(bundle: Bundle, backend: Backend, settings: Settings) -> None:
    """Raise `SetupError` unless the bundle was calibrated on the model that is served now."""
    manifest = bundle.manifest
    info = await _describe(backend, manifest.model, settings)
    if backend.name != manifest.backend:
        fault = f"it is for the {manifest.backend} back end, not {backend.name}"
    elif (info.depth, info.width) != (manifest.depth, manifest.width):
        fault = (
            f"it is for {manifest.depth} layers of {manifest.width}, "
            f"and the model has {info.depth} of {info.width}"
        )
    else:
        return await check_states(bundle, backend, settings, manifest.model)
    raise _mismatch(bundle, backend, settings, manifest.model, fault)


async def check_states(bundle: Bundle, backend: Backend, settings: Settings, model: str) -> None:
    """Raise `SetupError` unless the reference prompts have the bundle's states under this name."""
    try:
        async with asyncio.timeout(settings.deadlines.states):
            found = await backend.read(model, reference.PROMPTS, bundle.taps)
    except (TimeoutError, BadRequestError, UnavailableError) as error:
        why = str(error) or "no answer in time"
        raise UnavailableError("states", f"Cannot read the reference prompts: {why}") from None
    if not reference.same_model(bundle.reference, found):
        cosine = reference.similarity(bundle.reference, found)
        fault = (
            "the weights or the chat template differ "
            f"(cosine {cosine:.3f}, and a match needs {reference.MIN_SIMILARITY})"
        )
        raise _mismatch(bundle, backend, settings, model, fault)


def _mismatch(
    bundle: Bundle, backend: Backend, settings: Settings, model: str, fault: str
) -> SetupError:
    command = ["--backend", backend.name, "--model", model]
    if not backend.embedded and settings.upstream:
        command += ["--upstream", settings.upstream]
    return SetupError(
        f"The bundle {bundle.id} does not match the served model {model}: {fault}. Make one with: "
        f"persist3 calibrate PROMPTS... {shlex.join(command)} --out model.bundle"
    )


class ServedModel:
    """Never changes its bundle: an activation replaces the whole object, between two requests."""

    def __init__(
        self,
        settings: Settings,
        bundle: Bundle,
        backend: Backend,
        models: Mapping[str, GuardModels],
    ) -> None:
        self.bundle = bundle
        self.backend = backend
        self.checks = {
            policy: open_checks(bundle, settings, own, policy) for policy, own in models.items()
        }
        self.matches = False
        self._settings = settings
        self._due = 0.0

    def checks_for(self, shape: Shape, policy: str) -> PromptChecks:
        if shape not in self.checks[policy]:
            raise BadRequestError(
                f"This server's guardrail is not calibrated for {_SHAPES.get(shape, 'chats')}. "
                f"Its operator can add them with `persist3 calibrate --shape {shape}`.",
                "unsupported_prompt_shape",
            )
        return self.checks[policy][shape]

    def require_match(self) -> None:
        if not self.matches:
            raise UnavailableError("bundle", "The model is down, or does not match its bundle.")

    def doubt(self) -> None:
        """A request failed upstream, so another model may answer the next one."""
        self._due = 0.0

    async def check(self) -> None:
        """Cheap as a rule. The states are compared at start, after a failure, and now and then."""
        try:
            if self.matches and (time.monotonic() < self._due or self.backend.embedded):
                await _describe(self.backend, self.bundle.manifest.model, self._settings)
                return
            await check_match(self.bundle, self.backend, self._settings)
        except (SetupError, UnavailableError) as error:
            self.doubt()
            # A server that is merely busy has not changed its model.
            self.matches &= isinstance(error, UnavailableError) and error.dependency == "states"
            raise
        self.matches, self._due = True, time.monotonic() + RECHECK_SECONDS
