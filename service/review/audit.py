"""Who did what. An action is written here before it is taken, so that none goes unrecorded."""

import time

from service.review.collection import Collection, Stored, id_under
from service.store import Store


class Act(Stored):
    actor: str
    action: str
    target: str  # a stream, a bundle, a model or a credential
    detail: str


class Audit(Collection[Act]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "audit", Act)

    async def write(self, actor: str, action: str, target: str = "", detail: str = "") -> None:
        now = time.time()
        key = id_under(target, now)
        await self.put(
            Act(id=key, at=now, actor=actor, action=action, target=target, detail=detail)
        )

    async def about(self, target: str, limit: int = 50) -> list[Act]:
        return await self.many(await self.under(target, limit))
