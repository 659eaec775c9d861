"""What every worker has to follow: the active bundles and the off switches, in one record."""

import time
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, Field

from service.review.audit import Audit
from service.review.collection import Collection, Stored
from service.review.errors import out_of_date
from service.store import Store

Scope = Literal["model", "credential"]


class Switch(BaseModel):
    scope: Scope
    name: str
    at: float
    note: str

    @property
    def version(self) -> str:
        return repr(self.at)


class Orders(Stored):
    history: dict[str, list[str]]  # each model's bundles; the last is active
    files: dict[str, str]  # the bundle that each model was first started with
    switches: list[Switch]
    later_files: dict[str, list[str]] = Field(default_factory=dict)  # and those since
    waiting: dict[str, str] = Field(default_factory=dict)  # a new one, until it has been taught
    served: list[str] = Field(default_factory=list)  # the models of the server that started last
    since: float = 0  # when the record was made. A store that lost it gets a younger one.

    def started_with(self, model: str, bundle_id: str) -> bool:
        return bundle_id in (self.files.get(model), *self.later_files.get(model, ()))

    def require_active(self, model: str, seen: str | None) -> None:
        if seen is not None and self.history.get(model, [])[-1:] != [seen]:
            raise out_of_date("Another bundle has become active")

    def switch(self, scope: Scope, name: str) -> Switch | None:
        return next((s for s in self.switches if (s.scope, s.name) == (scope, name)), None)

    def inherit_switch(self, model: str) -> None:
        """Switch a new model off, if all those that it replaces are."""
        earlier = [self.switch("model", name) for name in self.served or self.history]
        if earlier and all(earlier) and (switch := earlier[0]):
            self.switches.append(switch.model_copy(update={"name": model}))

    def require_switch(self, scope: Scope, name: str, seen: str | None) -> None:
        """`seen` is the `version` of the switch that the operator saw, or empty for none."""
        switch = self.switch(scope, name)
        if seen not in (None, switch.version if switch else ""):
            what = "key" if scope == "credential" else scope
            raise out_of_date(f"This {what} has been switched {'off' if switch else 'on'}")


def _no_orders() -> Orders:
    return Orders(id="orders", at=0, history={}, files={}, switches=[], since=time.time())


def _restored(known: Orders, found: Orders | None) -> Orders | None:
    """What the store should hold, if it has lost what is `known`."""
    if found is None or (found.since == known.since and found.at < known.at):
        return known
    if found.since <= known.since:
        return None
    # Another process wrote to the empty store first.
    switches = {(each.scope, each.name): each for each in (*known.switches, *found.switches)}
    merged = {
        "at": max(known.at, found.at),
        "history": found.history | known.history,
        "switches": list(switches.values()),
    }
    return known.model_copy(update=merged)


class Controls:
    def __init__(self, store: Store) -> None:
        self._orders = Collection(store, "controls", Orders)
        self._audit = Audit(store)
        self._off: set[tuple[Scope, str]] = set()
        self._report_loss = store.report_loss
        self._known: Orders | None = None
        self.active: dict[str, str] = {}
        self.waiting: dict[str, str] = {}

    async def read(self) -> Orders:
        return await self._orders.get("orders") or _no_orders()

    async def poll(self) -> Orders:
        """Bring `active` and `is_off` up to date, and put back what the store has lost."""
        known, found = self._known, await self._orders.get("orders")
        if known and _restored(known, found):
            if await self._orders.update("orders", lambda now: _restored(known, now)):
                self._report_loss("the off switches and the choice of bundles")
            return await self.poll()
        self._known, orders = found, found or _no_orders()
        self.active = {model: history[-1] for model, history in orders.history.items()}
        self.waiting = orders.waiting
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
            orders.at = max(time.time(), orders.at + 1e-3)  # rises, whoever's clock is behind
            return orders

        await self._orders.update("orders", apply)

    async def switch(
        self,
        scope: Scope,
        name: str,
        off: bool,
        actor: str,
        note: str = "",
        seen: str | None = None,
    ) -> None:
        def change(orders: Orders) -> None:
            orders.require_switch(scope, name, seen)
            orders.switches = [s for s in orders.switches if (s.scope, s.name) != (scope, name)]
            if off:
                orders.switches.append(Switch(scope=scope, name=name, at=time.time(), note=note))

        await self._audit.write(actor, f"switch {scope} {'off' if off else 'on'}", name, note)
        await self.edit(change)
