"""Versions of each model's bundle, kept in the store so that every replica can load them."""

import asyncio
import time

from service.errors import SetupError
from service.models.bundle import Bundle, Manifest
from service.review.audit import Audit
from service.review.collection import Collection, Stored
from service.review.controls import Controls, Orders
from service.store import Store
from service.store.engine import Row

VERSIONS = 10  # to roll back through, for each model; and as many that were never active
_PIECES = "bundle-pieces"
_PIECE_BYTES = 2**20  # so that no request waits behind a large read or write


class Version(Stored):
    actor: str
    size: int
    manifest: Manifest

    @property
    def pieces(self) -> dict[str, int]:
        """The key of each piece, and where it starts."""
        return {f"{self.id}.{start}": start for start in range(0, self.size, _PIECE_BYTES)}


class Bundles:
    def __init__(self, store: Store) -> None:
        self._records = store.records
        self._controls = Controls(store)
        self._audit = Audit(store)
        self.versions = Collection(store, "bundles", Version)

    async def add(self, bundle: Bundle, actor: str) -> str:
        key = await asyncio.to_thread(lambda: bundle.id)
        data = await asyncio.to_thread(bundle.to_bytes)
        now = time.time()
        version = Version(id=key, at=now, actor=actor, size=len(data), manifest=bundle.manifest)
        await self._audit.write(actor, "add bundle", key, bundle.manifest.model)
        for name, start in version.pieces.items():
            await self._records.put(_PIECES, [Row(name, now, data[start : start + _PIECE_BYTES])])
        await self.versions.put(version)  # last, so that a listed bundle is whole
        await self._prune()
        return key

    async def load(self, bundle_id: str) -> Bundle:
        version = await self._version(bundle_id)
        pieces = [(await self._records.get(_PIECES, [name]))[0] or b"" for name in version.pieces]
        name = f"The stored bundle {bundle_id}"
        return await asyncio.to_thread(lambda: Bundle.from_bytes(b"".join(pieces), name))

    async def active(self, model: str | None = None) -> Bundle | None:
        history = await self.history(model)
        return await self.load(history[-1]) if history else None

    async def history(self, model: str | None) -> list[str]:
        """Oldest first. Without a model, of the only one."""
        histories = (await self._controls.poll()).history
        if model is None and len(histories) > 1:
            raise SetupError(f"Name a model with --model: {', '.join(histories)}.")
        return histories.get(model, []) if model else next(iter(histories.values()), [])

    async def activate(self, bundle_id: str, actor: str) -> None:
        model = (await self._version(bundle_id)).manifest.model
        await self._audit.write(actor, "activate bundle", bundle_id, model)
        await self._controls.edit(lambda orders: _push(orders, model, bundle_id))

    async def roll_back(self, bundle_id: str, actor: str) -> None:
        """Undo the activation that followed this bundle's. Asking twice undoes no more."""
        model = (await self._version(bundle_id)).manifest.model

        def change(orders: Orders) -> None:
            history = orders.history.get(model, [])
            if history[-2:-1] == [bundle_id]:
                history.pop()

        await self._audit.write(actor, "roll back to bundle", bundle_id, model)
        await self._controls.edit(change)

    async def adopt(self, bundle: Bundle, given: bool = True) -> None:
        """Take in the bundle that a server starts with: one `given`, or the shipped one."""
        model = bundle.manifest.model

        def change(orders: Orders) -> None:
            if orders.yields_to(model, bundle.id, given):
                _push(orders, model, bundle.id)
            orders.files[model] = bundle.id

        if (await self._controls.poll()).files.get(model) != bundle.id:
            await self.add(bundle, "start-up")
            await self._controls.edit(change)

    async def restore(self, first: Bundle, active: Bundle) -> None:
        """Give a store that lost its data the bundles that a server started with and serves."""
        model = first.manifest.model

        def change(orders: Orders) -> None:
            if model not in orders.history:  # or another replica came first
                orders.files[model] = first.id
                _push(orders, model, first.id)
                _push(orders, model, active.id)

        for bundle in {first.id: first, active.id: active}.values():
            await self.add(bundle, "recovery")
        await self._controls.edit(change)

    async def _version(self, bundle_id: str) -> Version:
        if version := await self.versions.get(bundle_id):
            return version
        raise SetupError(f"There is no bundle {bundle_id}. `persist3 bundles list` shows them.")

    async def _prune(self) -> None:
        histories = (await self._controls.poll()).history.values()
        needed = {key for history in histories for key in history}
        spare = [each for each in await self.versions.page(limit=1000) if each.id not in needed]
        for version in spare[VERSIONS:]:
            await self.versions.delete([version.id])
            await self._records.delete(_PIECES, list(version.pieces))


def _push(orders: Orders, model: str, bundle_id: str) -> None:
    history = orders.history.get(model, [])
    if history[-1:] != [bundle_id]:
        orders.history[model] = [*history, bundle_id][-VERSIONS:]
