"""Recent erasures, so that no worker stores what it still held of a person who was erased."""

import time
from collections.abc import Iterable

from service.review.collection import Collection, Stored
from service.store import Store


class Erasures(Collection[Stored]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "erasures", Stored)

    async def note(self, stream_id: str) -> None:
        await self.put(Stored(id=stream_id, at=time.time()))

    async def times(self, stream_ids: Iterable[str]) -> dict[str, float]:
        """When each was last erased, of those that were."""
        wanted = list(set(stream_ids))
        return {each.id: each.at for each in await self.many(wanted)} if wanted else {}
