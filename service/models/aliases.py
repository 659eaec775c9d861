"""A model's other names and its LoRA adapters, which use its bundle if their states match.

They are learnt from the server's own list, in the background. So a name that a caller makes up
costs one look-up, and causes no request.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from service.backends.vllm_api import list_models
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.upstream import Upstream
from service.models.served import RECHECK_SECONDS, ServedModel, check_states
from service.settings import Settings

log = logging.getLogger(__name__)

RETRY_SECONDS = 2  # for a comparison that got no answer
# vLLM may have to load an adapter to read with it, and put another aside.
COMPARISONS_AT_A_TIME = 4

Listed = Mapping[str, Mapping[str, Any]]  # the entries of /v1/models


def no_route(name: str) -> SetupError:
    return SetupError(
        f"streams.route_to names {name}, which has no bundle, and is not served as an alias or "
        "adapter that matches one. Add a bundle with --bundle, or start vLLM with "
        f"`--enable-lora --lora-modules {name}=FOLDER`."
    )


def bases(listed: Listed, bundled: Collection[str]) -> dict[str, str]:
    """For each listed name, the model with a bundle that it is an alias or an adapter of.

    In vLLM's list, a model's names share a `root`, and an adapter's `parent` is one of those names.
    """
    roots = {name: entry.get("root") for name, entry in listed.items() if not entry.get("parent")}
    by_root = {root: name for name, root in roots.items() if root and name in bundled}
    models = {name: name if name in bundled else by_root.get(root) for name, root in roots.items()}
    found = {name: models.get(entry.get("parent") or name) for name, entry in listed.items()}
    return {name: base for name, base in found.items() if base and base != name}


@dataclass(slots=True)
class Alias:
    base: str
    root: str | None  # where its weights come from
    matches: bool | None = None  # None until its states have been compared
    used: bool = False  # since the last comparison
    due: float = 0.0  # zero until the first try

    def use(self) -> None:
        """Only one that is in use is compared again."""
        self.used = True
        if self.matches is False:
            raise BadRequestError(
                f"That model differs too much from {self.base} to use its guardrail bundle. Its "
                "operator can make one for it with `persist3 calibrate --model NAME`.",
                "model_not_calibrated",
            )

    def require_match(self) -> None:
        if not self.matches:
            raise UnavailableError("bundle", f"An alias or adapter of {self.base} is unchecked.")


class Aliases:
    def __init__(self, settings: Settings, bundled: Collection[str]) -> None:
        """`bundled` are the models that have a bundle, and are read by the upstream."""
        self.known: dict[str, Alias] = {}  # those that have no bundle of their own
        self.bases: dict[str, str] = {}  # and also those that have one
        self.unlisted = bool(bundled)  # the upstream has yet to say what it serves
        self._settings = settings
        self._bundled = bundled
        self._routes = settings.routes()
        self._server = Upstream(settings.upstream or "", settings)

    async def follow(self, served: Mapping[str, ServedModel]) -> None:
        """Call it about once a second. It raises nothing, so no adapter takes its base down."""
        if not self._bundled:
            return
        try:
            async with asyncio.timeout(self._settings.deadlines.connect):
                self._learn(await list_models(self._server))
        except SetupError, UnavailableError, TimeoutError:
            return  # the check of the models reports it
        now = time.monotonic()
        due = [
            (name, alias)
            for name, alias in self.known.items()
            if (alias.used or not alias.due) and alias.due <= now
            if alias.base in served and served[alias.base].matches
        ]
        due.sort(key=lambda each: (each[0] not in self._routes, not each[1].used, each[1].due))
        async with asyncio.TaskGroup() as tasks:
            for name, alias in due[:COMPARISONS_AT_A_TIME]:
                tasks.create_task(self._compare(name, alias, served[alias.base]))

    async def close(self) -> None:
        await self._server.close()

    def _learn(self, listed: Listed) -> None:
        before, self.known, self.unlisted = self.known, {}, False
        self.bases = bases(listed, self._bundled)
        for name, base in self.bases.items():
            if name not in self._bundled:
                old, root = before.get(name), listed[name].get("root")
                same = old and (old.base, old.root) == (base, root)
                self.known[name] = old if old and same else Alias(base, root)
        for name in before.keys() - self.known.keys():
            level = logging.ERROR if name in self._routes else logging.INFO
            log.log(level, "The upstream no longer serves %s, so its requests fail.", name)

    async def _compare(self, name: str, alias: Alias, base: ServedModel) -> None:
        first, alias.used = not alias.due, False
        try:
            await check_states(base.bundle, base.backend, self._settings, name)
        except UnavailableError as error:
            if first:
                log.warning("%s cannot be compared with %s yet. %s", name, alias.base, error)
            alias.due = time.monotonic() + RETRY_SECONDS
            return
        except SetupError as error:
            if alias.matches is not False:
                log.error("%s", error)
            alias.matches = False
        else:
            if not alias.matches:
                log.info("Now serving %s with the bundle of %s.", name, alias.base)
            alias.matches = True
        alias.due = time.monotonic() + RECHECK_SECONDS
