"""Makes review records give way to stream state: they take at most as much as is left free."""

import logging
import time

from service.review.findings import Finding
from service.review.items import Items
from service.review.sample import LiveSample
from service.review.traffic import Traffic
from service.store import Store

log = logging.getLogger(__name__)

_WARN_SECONDS = 600


class RoomKeeper:
    def __init__(self, store: Store, items: Items, most_items: int) -> None:
        self._store = store
        self._items = items
        self._most_items = most_items
        self._others = Traffic(store).requests, LiveSample(store)
        self._next_warning = 0.0

    async def fitting(self, batch: list[Finding]) -> list[Finding]:
        """Those that one write may add. A burst must not fill the store before `trim` runs."""
        if (room := await self._store.room()) is None:
            return batch
        left, chosen = room.free // 4, []
        for finding in sorted(batch, key=lambda each: each.item.severity != "alarm"):
            size = 2 * len(finding.item.model_dump_json())  # it is in two collections
            size += len(finding.text.model_dump_json().encode()) if finding.text else 0
            if size <= left:
                left -= size
                chosen.append(finding)
        if len(chosen) < len(batch):
            self._warn()
        return chosen

    async def trim(self) -> None:
        """Drop records of the kind that takes most, a tenth at a time."""
        items = self._items
        # A store with no room at all was filled at one stroke, by something else. Dropping every
        # record might not even help, so that is left to the operator.
        while (room := await self._store.room()) and 0 < room.free < room.used:
            of_items = sum([await each.size() for each in (items.all, items.queue, items.texts)])
            sizes = {each: await each.size() for each in self._others}
            if of_items + sum(sizes.values()) <= room.free:
                return
            largest = max(sizes, key=sizes.__getitem__)
            waiting = await items.queue.count()
            if waiting and of_items > sizes[largest]:
                dropped = await items.evict(waiting // 10 + 1, self._most_items)
            else:
                dropped = await largest.trim(keep=await largest.count() * 9 // 10)
            if not dropped:
                return
            self._warn()

    def _warn(self) -> None:
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARN_SECONDS
            log.warning("The store is short of room, so review records are dropped early.")
