"""What the API and the console share."""

from typing import Annotated

from fastapi import Depends, Request

from service.admin.access import Access
from service.errors import BadRequestError
from service.review.bundles import Bundles
from service.review.controls import Scope
from service.review.enrolment import Enrolment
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

    async def activate(self, bundle_id: str, actor: str) -> None:
        await self.runtime.check_bundle(await self.bundles.load(bundle_id))
        await self.bundles.activate(bundle_id, actor)
        await self.runtime.refresh()

    async def roll_back(self, model: str | None, actor: str) -> str:
        history = await self.bundles.history(self.model(model))
        if len(history) < 2:
            raise BadRequestError("There is no earlier bundle to go back to.", "conflict", 409)
        await self.runtime.check_bundle(await self.bundles.load(history[-2]))
        await self.bundles.roll_back(history[-2], actor)
        await self.runtime.refresh()
        return history[-2]

    async def switch(self, scope: Scope, name: str, off: bool, actor: str, note: str = "") -> str:
        """A name that matches nothing is refused: the switch would seem to work, and not."""
        orders = await self.runtime.controls.poll()
        if not any((each.scope, each.name) == (scope, name) for each in orders.switches):
            name = self.model(name) if scope == "model" else await self._credential(name)
        await self.runtime.controls.switch(scope, name, off, actor, note)
        await self.runtime.controls.poll()
        return name

    async def _credential(self, name: str) -> str:
        if await self.store.knows_credential(name):
            return name
        info = await self.store.stream(name)
        if info and not name.startswith(CAMPAIGN):
            return info.stream.credential
        message = "Give the id of a credential or of one of its streams, not the key itself."
        raise BadRequestError(message, "not_found", 404)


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
