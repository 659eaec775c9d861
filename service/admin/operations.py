"""What the API and the console share."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request

from service.admin.access import Access
from service.errors import BadRequestError
from service.models.bundle import Bundle
from service.review.bundles import Bundles
from service.review.controls import Scope
from service.review.enrolment import Enrolment
from service.review.errors import conflict, out_of_date
from service.review.operations import Operations
from service.runtime import Runtime
from service.store.base import CAMPAIGN


class ServerOperations(Operations):
    """`Operations`, with those that need a running server: bundles, switches and enrolment."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.settings, runtime.store)
        self.runtime = runtime
        self.access = Access(runtime.settings, runtime.store)
        self.bundles = Bundles(runtime.store)
        self.enrolment = Enrolment(runtime.settings, runtime.store)

    def model(self, name: str | None) -> str:
        """The served model of that name, or the only one."""
        served = list(self.runtime.bundles)
        if name in served or (not name and len(served) == 1):
            return name or served[0]
        raise BadRequestError(f"Name one of the served models: {', '.join(served)}.")

    async def upload(self, data: bytes, actor: str) -> Bundle:
        bundle = await asyncio.to_thread(Bundle.from_bytes, data, "The upload")
        await self.runtime.check_bundle(bundle)
        await self.bundles.add(bundle, actor)
        return bundle

    async def activate(self, bundle_id: str, actor: str, seen: str | None = None) -> None:
        """Here and in `roll_back`, `seen` is the bundle that the operator saw active."""
        bundle = await self.bundles.load(bundle_id)
        await self.runtime.check_bundle(bundle)
        (await self.runtime.controls.poll()).require_active(bundle.manifest.model, seen)
        await self.bundles.activate(bundle_id, actor, seen)
        await self.runtime.refresh()

    async def roll_back(
        self, model: str | None, actor: str, seen: str | None = None, to: str | None = None
    ) -> str:
        """`to` is the bundle that the operator expects to go back to."""
        model, orders = self.model(model), await self.runtime.controls.poll()
        orders.require_active(model, seen)
        history = orders.history.get(model, [])
        if len(history) < 2:
            raise conflict("There is no earlier bundle to go back to.")
        previous, active = history[-2:]
        if to not in (None, previous):
            raise out_of_date("Other bundles have been active")
        await self.runtime.check_bundle(await self.bundles.load(previous))
        await self.bundles.roll_back(previous, actor, active)
        await self.runtime.refresh()
        return previous

    async def switch_name(self, scope: Scope, name: str) -> str:
        """A name that matches nothing is refused: the switch would seem to work, and not."""
        if (await self.runtime.controls.poll()).switch(scope, name):
            return name
        return self.model(name) if scope == "model" else await self.credential(name)

    async def switch(
        self, scope: Scope, name: str, off: bool, actor: str, note: str, seen: str | None = None
    ) -> str:
        name, controls = await self.switch_name(scope, name), self.runtime.controls
        (await controls.poll()).require_switch(scope, name, seen)
        await controls.switch(scope, name, off, actor, note, seen)
        await controls.poll()
        return name

    async def credential(self, name: str) -> str:
        """The id of a key, given that or the id of one of its streams."""
        if await self.keys.knows(name):
            return name
        stream = (await self.directory.describe([name])).get(name)
        if stream and stream.credential and not name.startswith(CAMPAIGN):
            return stream.credential
        raise BadRequestError(
            "Give the id of a key or of one of its streams, not the key itself. The Keys page "
            "and `persist3 keys identify` give a key's id.",
            "not_found",
            404,
        )


def operations_of(request: Request) -> ServerOperations:
    ops: ServerOperations = request.app.state.operations
    return ops


async def _operations(request: Request) -> ServerOperations:
    """Asynchronous, since FastAPI would run a plain function on a thread."""
    return operations_of(request)


async def _actor(request: Request) -> str:
    return str(request.state.actor)


Ops = Annotated[ServerOperations, Depends(_operations)]
Actor = Annotated[str, Depends(_actor)]
