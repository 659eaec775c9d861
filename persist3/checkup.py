"""The checks behind `persist3 doctor`. They change no stream, and a fault hides no other."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

from detector.heads.heads import REPLY
from guards.base import GuardError
from service.backends import BACKENDS, open_backend
from service.backends.base import Backend
from service.backends.vllm import VllmBackend
from service.backends.vllm_api import list_models
from service.errors import BadRequestError, SetupError, UnavailableError
from service.http.upstream import Upstream
from service.models.aliases import bases, no_route
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.models.guard_models import models_by_policy
from service.models.registry import load_bundles
from service.models.served import check_match, check_states
from service.review.bundles import Bundles
from service.settings import Settings, unknown_variables
from service.store import open_store

State = Literal["ok", "warning", "fault", "skipped"]

# A `SetupError` carries its own remedy. These are for a part that does not answer.
_REMEDIES = {
    "upstream": "Start it, or correct --upstream.",
    "add-on": "See vLLM's log.",
    "pooling": "Check that both servers run, and PERSIST3_POOLING_URL.",
    "model": "See the model server's log, or raise `deadlines.states` if it is only busy.",
    "store": "Check --redis and that Redis runs, or that --data-dir is writable.",
    "guards": "Correct that guard's settings, or switch it off.",
}


@dataclass(frozen=True, slots=True)
class Result:
    state: State
    part: str
    message: str


def _read_by_upstream(bundles: dict[str, Bundle]) -> list[str]:
    return [name for name, each in bundles.items() if not BACKENDS[each.manifest.backend].embedded]


class Checkup:
    def __init__(self, settings: Settings, show: Callable[[Result], None]) -> None:
        self._settings = settings
        self._show = show
        self._faulty: set[str] = set()
        self._listed: set[str] | None = None  # the upstream's models, if it tells them
        self._aliases: dict[str, str] = {}  # with their bases; one that does not match is dropped

    async def run(self) -> bool:
        """Whether all is well. Warnings do not count."""
        bundles: dict[str, Bundle] = {}
        async with self._checking("bundle"):
            bundles = load_bundles(self._settings)
        async with self._checking("store", self._settings.deadlines.states):
            await self._store(bundles)
        async with self._checking("upstream", self._settings.deadlines.connect):
            await self._upstream(bundles)
        for bundle in bundles.values():
            await self._model(bundle)
        if not self._faulty & {"bundle", "upstream"}:
            self._routes(bundles)
        async with self._checking("guards"):
            await self._guards(bundles)
        self._modes()
        return not self._faulty

    async def _store(self, bundles: dict[str, Bundle]) -> None:
        settings = self._settings
        store = open_store(settings)
        try:
            await store.secret()
            for risk in await store.risks():
                self._say("warning", "store", risk)
            await self._stored_bundles(Bundles(store), bundles)
            await store.probe()
            counts, room = await store.counts(), await store.room()
            where = "Redis" if settings.redis else f"SQLite in {settings.data_dir}"
            self._say("ok", "store", f"{where} answers; {counts.escalated} streams are escalated.")
            if room and room.free < room.used / 4:
                free = f"Only {room.free / 1e6:.0f} MB are free"
                self._say("warning", "store", f"{free}. Once it is full, callers get a 503.")
        finally:
            await store.close()

    async def _stored_bundles(self, stored: Bundles, bundles: dict[str, Bundle]) -> None:
        """Replace each file with the bundle that `serve` would use."""
        for model, bundle in bundles.items():
            if waiting := await stored.waiting(model):
                self._say(
                    "warning",
                    "bundle",
                    f"The new bundle {waiting} has not been taught the enrolled prompts yet. A "
                    "running server does that, or `persist3 enrol --activate`.",
                )
            if not await stored.would_replace(bundle, given=bool(self._settings.bundle)):
                bundles[model] = await stored.active(model) or bundle

    async def _upstream(self, bundles: dict[str, Bundle]) -> None:
        url = self._settings.upstream
        if not url:
            return self._say("skipped", "upstream", "None is set: the embedded model replies.")
        read_there = _read_by_upstream(bundles)
        server = Upstream(url, self._settings)
        try:
            made_up = [(b"authorization", f"Bearer {secrets.token_hex(16)}".encode())]
            status, _ = await server.json("/v1/models", headers=made_up)
            if not read_there and status in (401, 403) and not server.own_headers:
                return self._say("ok", "upstream", f"{url} answers. Callers bring their own keys.")
            models = await list_models(server)
        finally:
            await server.close()
        self._say("ok", "upstream", f"{url} serves {', '.join(models)}.")
        if status == 200:
            self._say(
                "warning",
                "upstream",
                "It accepts any key, so a caller can start a new stream at will. "
                "Start vLLM with --api-key, or check keys in a gateway in front of persist3.",
            )
        self._listed = set(models)
        self._aliases = {
            n: base for n, base in bases(models, read_there).items() if n not in bundles
        }
        refused = [name for name in models if name not in bundles and name not in self._aliases]
        if read_there and refused:
            self._say(
                "warning",
                "upstream",
                f"Requests for {', '.join(refused)} will be refused. Make a bundle for each "
                "with `persist3 calibrate --model NAME`, and add it with --bundle.",
            )
        return None

    async def _model(self, bundle: Bundle) -> None:
        settings, manifest = self._settings, bundle.manifest
        unchecked = f"The bundle {bundle.id} can be compared once the fault above is mended."
        if not BACKENDS[manifest.backend].embedded and "upstream" in self._faulty:
            return self._say("skipped", "model", unchecked)
        part = {"vllm": "add-on", "local": "embedded"}.get(manifest.backend, manifest.backend)
        backend, info = None, None
        # The embedded model may have to be downloaded first.
        async with self._checking(part, None if part == "embedded" else settings.deadlines.states):
            backend = open_backend(settings, manifest.backend, manifest.model)
            info = await backend.describe(manifest.model)
            found = f"Reads {info.name}, {info.width} wide."
            if isinstance(backend, VllmBackend):
                addon = await backend.addon()
                found += f" Version {addon.addon_version}, in vLLM {addon.vllm_version}."
                if addon.recomputes:
                    cost = "Our requests get nothing from vLLM's prefix cache"
                    self._say("warning", part, f"{cost}, since {addon.recomputes}.")
            self._say("ok", part, found)
        if backend and info:
            async with self._checking("model"):
                await check_match(bundle, backend, settings)
                shapes = ", ".join(bundle.parts)
                self._say("ok", "model", f"The bundle {bundle.id} ({shapes}) matches {info.name}.")
                await self._other_names(bundle, backend)
            self._reach(bundle, backend)
        else:
            self._say("skipped", "model", unchecked)
        if backend:
            await backend.close()
        return None

    async def _other_names(self, bundle: Bundle, backend: Backend) -> None:
        model = bundle.manifest.model
        for name in [name for name, base in self._aliases.items() if base == model]:
            try:
                await check_states(bundle, backend, self._settings, name)
                self._say("ok", "model", f"{name} matches too, and uses the bundle of {model}.")
            except (SetupError, UnavailableError) as error:
                del self._aliases[name]
                self._say("warning", "model", f"Requests for {name} will be refused. {error}")

    def _reach(self, bundle: Bundle, backend: Backend) -> None:
        if bundle.token_heads:
            return
        if backend.every_token:
            reads = f"The bundle {bundle.id} reads only a prompt's last token"
            remedy = "Make a new one with `persist3 calibrate`."
        else:
            layer = (
                " of the last layer" if bundle.manifest.layers == (bundle.manifest.depth,) else ""
            )
            reads = f"The {backend.name} back end reads only the last token{layer}"
            remedy = "Use this release's add-on, and make a bundle with `--backend vllm`."
        self._say(
            "warning",
            "model",
            f"{reads}. So it has no scores on every token and misses most of what stands earlier, "
            f"a refusal names no stretch, and no harmful reply is halted. {remedy}",
        )

    def _routes(self, bundles: dict[str, Bundle]) -> None:
        reads_for_any = len(bundles) == 1 and not _read_by_upstream(bundles)
        for name in sorted(self._settings.routes()):
            start = f"streams.route_to names {name}"
            if not (reads_for_any or name in bundles or name in self._aliases):
                self._say("fault", "route", str(no_route(name)))
            elif not self._settings.upstream and name not in bundles:
                self._say("warning", "route", f"{start}, but no upstream is set to serve it.")
            elif self._listed is None:
                self._say("skipped", "route", f"{start}. The served models are not known.")
            elif name in self._listed:
                self._say("ok", "route", f"{start}, which is served.")
            else:
                self._say("fault", "route", f"{start}, which the upstream does not serve.")

    async def _guards(self, bundles: dict[str, Bundle]) -> None:
        by_policy = models_by_policy(self._settings)
        off: dict[str, str] = {}
        try:
            for policy, models in by_policy.items():
                await models.start()
                for bundle in bundles.values():
                    for checks in open_checks(bundle, self._settings, models, policy).values():
                        off |= checks.guards.off
                    if not (bundle.token_heads and bundle.token_heads.columns(REPLY)):
                        off[REPLY] = "the bundle has no reply head; see `persist3 train-reply`"
        finally:
            for models in by_policy.values():
                await models.close()
        self._say("ok", "guards", "Those that are on load, and pass their self-tests.")
        for guard, why in off.items():
            self._say("skipped", "guards", f"{guard} is off: {why}")

    def _modes(self) -> None:
        for variable in unknown_variables():
            self._say("warning", "settings", str(variable))
        unsafe = {
            "shadow": "nothing is refused",
            "fail_open": "requests are served unchecked while a part is down",
            "allow_unread": "input that cannot be read is served",
        }
        for name, effect in unsafe.items():
            if getattr(self._settings, name):
                self._say("warning", "settings", f"`{name}` is on, so {effect}.")
        for name, policy in self._settings.policies.items():
            if policy.mode in ("shadow", "off"):
                self._say("warning", "settings", f"The policy {name} has the mode {policy.mode}.")

    @asynccontextmanager
    async def _checking(self, part: str, patience: float | None = None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(patience):
                yield
        except SetupError as error:
            self._say("fault", part, str(error))
        except (UnavailableError, BadRequestError, GuardError, TimeoutError) as error:
            fault = str(error) or "No answer came in time."
            self._say("fault", part, f"{fault} {_REMEDIES.get(part, '')}")

    def _say(self, state: State, part: str, message: str) -> None:
        if state == "fault":
            self._faulty.add(part)
        self._show(Result(state, part, message))
