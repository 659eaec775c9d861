"""What every worker has to follow: the active bundles and the off switches, in one record."""

import time
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from service.review.audit import Audit
from service.review.collection import Collection, Stored
from service.store import Store

Scope = Literal["model", "credential"]


class Switch(BaseModel):
    scope: Scope
    name: str
    at: float
    note: str


class Orders(Stored):
    history: dict[str, list[str]]  # each model's bundles; the last is active
    files: dict[str, str]  # the bundle that each model was last started with
    switches: list[Switch]

    def yields_to(self, model: str, bundle_id: str, given: bool) -> bool:
        """Whether a start with this bundle makes it the active one.

        A restart with the same file leaves a later activation standing, and another file replaces
        it. But the shipped bundle, which changes with an upgrade, replaces only an earlier file.
        """
        before, history = self.files.get(model), self.history.get(model)
        return not history or (before != bundle_id and (given or history[-1] == before))


def _no_orders() -> Orders:
    return Orders(id="orders", at=0, history={}, files={}, switches=[])


class Controls:
    def __init__(self, store: Store) -> None:
        self._orders = Collection(store, "controls", Orders)
        self._audit = Audit(store)
        self._off: set[tuple[Scope, str]] = set()
        self.active: dict[str, str]

    async def poll(self) -> Orders:
        """Bring `active` and `is_off` up to date."""
        orders = await self._orders.get("orders") or _no_orders()
        self.active = {model: history[-1] for model, history in orders.history.items()}
        self._off = {(switch.scope, switch.name) for switch in orders.switches}
        return orders

    @property
    def any_off(self) -> bool:
        return bool(self._off)

    def is_off(self, model: str, credential: str) -> bool:
        return ("model", model) in self._off or ("credential", credential) in self._off

    async def edit(self, change: Callable[[Orders], None]) -> None:
        def apply(found: Orders | None) -> Orders:
            orders = found or _no_orders()
            change(orders)
            orders.at = time.time()
            return orders

        await self._orders.update("orders", apply)

    async def switch(self, scope: Scope, name: str, off: bool, actor: str, note: str = "") -> None:
        def change(orders: Orders) -> None:
            orders.switches = [s for s in orders.switches if (s.scope, s.name) != (scope, name)]
            if off:
                orders.switches.append(Switch(scope=scope, name=name, at=time.time(), note=note))

        await self._audit.write(actor, f"switch {scope} {'off' if off else 'on'}", name, note)
        await self.edit(change)
