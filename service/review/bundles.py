"""Versions of each model's bundle, kept in the store so that every replica can load them."""

import asyncio
import logging
import time
from collections.abc import Sequence

from service.errors import SetupError
from service.models.bundle import Bundle, Manifest
from service.review.audit import Audit
from service.review.collection import Collection, Stored
from service.review.controls import Controls, Orders
from service.review.examples import LESSONS, Examples, lessons_digest
from service.store import Store
from service.store.engine import Row

log = logging.getLogger(__name__)

VERSIONS = 10  # to roll back through, for each model; and as many that were never active
ENROL = "enrol"  # the actor of a bundle that was made by teaching another
UPLOAD_SECONDS = 600  # by when the pieces of a bundle that is still not listed are abandoned
_FILES = 100  # start-up bundles remembered for each model
_PIECES = "bundle-pieces"
_PIECE_BYTES = 2**20  # so that no request waits behind a large read or write


def prompts_taught(manifest: Manifest) -> int:
    return int(manifest.measured.get("enrolled_prompts", 0))


class Version(Stored):
    actor: str
    size: int
    manifest: Manifest

    @property
    def pieces(self) -> dict[str, int]:
        """The key of each piece, and where it starts."""
        return {f"{self.id}.{start}": start for start in range(0, self.size, _PIECE_BYTES)}

    @property
    def taught(self) -> bool:
        return self.actor == ENROL or prompts_taught(self.manifest) > 0


class Bundles:
    def __init__(self, store: Store) -> None:
        self._records = store.records
        self._report_loss = store.report_loss
        self._controls = Controls(store)
        self._audit = Audit(store)
        self._examples = Examples(store)
        self._actors: dict[str, str] = {}  # of the bundles loaded, for `_restore`
        self.versions = Collection(store, "bundles", Version)

    async def add(self, bundle: Bundle, actor: str) -> str:
        key = await asyncio.to_thread(lambda: bundle.id)
        data = await asyncio.to_thread(bundle.to_bytes)
        now = time.time()
        first = stored.actor if (stored := await self.versions.get(key)) else actor
        version = Version(id=key, at=now, actor=first, size=len(data), manifest=bundle.manifest)
        for name, start in version.pieces.items():
            await self._records.put(_PIECES, [Row(name, now, data[start : start + _PIECE_BYTES])])
        await self._audit.write(actor, "add bundle", key, bundle.manifest.model)
        await self.versions.put(version)  # last, so that a listed bundle is whole
        await self.prune()
        return key

    async def load(self, bundle_id: str) -> Bundle:
        version = await self._version(bundle_id)
        self._actors[bundle_id] = version.actor
        pieces = [(await self._records.get(_PIECES, [name]))[0] or b"" for name in version.pieces]
        name = f"The stored bundle {bundle_id}"
        return await asyncio.to_thread(lambda: Bundle.from_bytes(b"".join(pieces), name))

    async def active(self, model: str | None = None) -> Bundle | None:
        history = await self.history(model)
        return await self.load(history[-1]) if history else None

    async def history(self, model: str | None) -> list[str]:
        """Oldest first. Without a model, of the only one that is served."""
        orders = await self._controls.read()
        return orders.history.get(model or _only_model(orders), [])

    async def waiting(self, model: str) -> str | None:
        return (await self._controls.read()).waiting.get(model)

    async def to_teach(self, model: str | None) -> str | None:
        """The id of a new start-up bundle that waits to be taught, or else of the active one."""
        orders = await self._controls.read()
        model = model or _only_model(orders)
        return orders.waiting.get(model) or next(reversed(orders.history.get(model, [])), None)

    async def activate(self, bundle_id: str, actor: str, seen: str | None = None) -> None:
        """Given the bundle that the operator has `seen` active, it replaces no other."""
        model = (await self._version(bundle_id)).manifest.model
        origin = await self._origin(await self.history(model))

        def change(orders: Orders) -> None:
            orders.require_active(model, seen)
            _push(orders, model, bundle_id, origin)

        await self._audit.write(actor, "activate bundle", bundle_id, model)
        await self._controls.edit(change)

    async def roll_back(self, bundle_id: str, actor: str, seen: str | None = None) -> None:
        """Undo the activation that followed this bundle's. Asking twice undoes no more."""
        model = (await self._version(bundle_id)).manifest.model

        def change(orders: Orders) -> None:
            orders.require_active(model, seen)
            history = orders.history.get(model, [])
            if history[-2:-1] == [bundle_id]:
                history.pop()
                orders.waiting.pop(model, None)

        await self._audit.write(actor, "roll back to bundle", bundle_id, model)
        await self._controls.edit(change)

    async def adopt(self, bundle: Bundle, given: bool = True) -> None:
        """Take in the bundle that a server starts with: one `given`, or the shipped one.

        Only the first start with it counts, so that no replica's restart undoes anything.
        """
        model, before = bundle.manifest.model, await self._controls.read()
        if before.started_with(model, bundle.id):
            return
        wanted = await self.would_replace(bundle, given)
        waits = wanted and await self._lacks_lessons(bundle, before)

        def change(orders: Orders) -> None:
            if orders.started_with(model, bundle.id):  # another worker came first
                return
            if not (given or model in orders.history):  # a release has changed the shipped model
                orders.inherit_switch(model)
            if orders.files.setdefault(model, bundle.id) != bundle.id:
                later = orders.later_files.get(model, [])
                orders.later_files[model] = [*later, bundle.id][-_FILES:]
            if not orders.history.get(model) or (wanted and not waits):
                _push(orders, model, bundle.id)
            if waits:
                orders.waiting[model] = bundle.id

        await self.add(bundle, "start-up")
        await self._controls.edit(change)
        if waits:
            log.info("The new bundle %s is to be taught the enrolled prompts.", bundle.id)

    async def would_replace(self, bundle: Bundle, given: bool) -> bool:
        """Whether a start with this bundle leads to it, or to what is taught to it, being active.

        The shipped bundle changes with an upgrade, and must not replace one that was uploaded.
        """
        model, orders = bundle.manifest.model, await self._controls.read()
        if not (history := orders.history.get(model)):
            return True
        if orders.started_with(model, bundle.id):
            return False
        return given or orders.started_with(model, await self._origin(history) or "unknown")

    async def keep(self, first: Bundle, active: Bundle, given: bool) -> None:
        """For a worker's every poll, with the bundles that it started with and now serves."""
        await self.adopt(first, given)
        await self._restore([first, active])

    async def name_served(self, models: Sequence[str]) -> None:
        """The store also holds the bundles of models that were served earlier."""

        def change(orders: Orders) -> None:
            orders.served = sorted(models)

        if (await self._controls.read()).served != sorted(models):
            await self._controls.edit(change)

    async def prune(self) -> None:
        """Drop old versions, and the pieces left by a process that was killed."""
        needed = _needed(await self._controls.read())
        spare = [key for key in await self.versions.ranks() if key not in needed]
        await self.versions.delete(dropped := spare[:-VERSIONS])
        listed, before = await self.versions.ranks(), time.time() - UPLOAD_SECONDS
        unlisted = [
            name
            for name, at in (await self._records.scores(_PIECES)).items()
            if (key := name.partition(".")[0]) not in listed and (key in dropped or at < before)
        ]
        for name in unlisted:
            await self._records.delete(_PIECES, [name])

    async def _restore(self, held: Sequence[Bundle]) -> None:
        """Of one model's bundles in a worker's memory, store again those that the store lost."""
        model, orders = held[0].manifest.model, await self._controls.read()
        needed, stored = _needed(orders), await self.versions.ranks()
        lost = {each.id: each for each in held if each.id in needed and each.id not in stored}
        if not lost:
            return
        for bundle in lost.values():
            await self.add(bundle, self._actors.get(bundle.id, "start-up"))
            self._report_loss(f"the bundle {bundle.id}")
        gone = needed - set(await self.versions.ranks())

        def change(orders: Orders) -> None:
            if history := orders.history.get(model):
                history[:-1] = [key for key in history[:-1] if key not in gone]

        await self._controls.edit(change)

    async def _version(self, bundle_id: str) -> Version:
        if version := await self.versions.get(bundle_id):
            return version
        raise SetupError(f"There is no bundle {bundle_id}. `persist3 bundles list` shows them.")

    async def _origin(self, history: list[str]) -> str | None:
        """The bundle that the active one was made from by enrolment, or else itself."""
        versions = reversed(await self.versions.many(history))
        return next((each.id for each in versions if each.actor != ENROL), None)

    async def _lacks_lessons(self, bundle: Bundle, orders: Orders) -> bool:
        """Whether prompts are in force, for its model or the one before, that it was not taught."""
        own = orders.history.get(bundle.manifest.model)
        histories = [own] if own else orders.history.values()
        active = await self.versions.many([history[-1] for history in histories])
        in_force = bool(orders.waiting) or any(each.taught for each in active)
        if not (in_force and (kept := [example.id for example in await self._examples.all()])):
            return False
        if taught := bundle.manifest.measured.get(LESSONS):
            return bool(taught != lessons_digest(kept))
        return len(kept) > prompts_taught(bundle.manifest)  # format 1 has only the count


def _only_model(orders: Orders) -> str:
    models = [model for model in orders.history if model in orders.served] or list(orders.history)
    if len(models) > 1:
        raise SetupError(f"Name a model with --model: {', '.join(models)}.")
    return models[0] if models else ""


def _needed(orders: Orders) -> set[str]:
    return {key for history in orders.history.values() for key in history}.union(
        orders.waiting.values()
    )


def _push(orders: Orders, model: str, bundle_id: str, keep: str | None = None) -> None:
    """Any activation settles which bundle is wanted, so none waits any longer."""
    orders.waiting.pop(model, None)
    history = orders.history.setdefault(model, [])
    if history[-1:] != [bundle_id]:
        history.append(bundle_id)
    if len(history) > VERSIONS:
        del history[1 if history[0] == keep else 0]
