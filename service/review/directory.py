"""Finds callers wherever they left a trace: in either mode's streams, or in review records."""

import asyncio
import re
from collections.abc import Iterable

from service.dialects.end_user import lasting_id
from service.pipeline.identity import Identity
from service.review.examples import Examples
from service.review.items import Items
from service.review.keys import Keys
from service.review.traffic import Traffic
from service.settings import Settings
from service.store import Store
from service.store.base import CAMPAIGN, Stream
from service.store.engine import BATCH

_STREAM_ID = re.compile(rf"[0-9a-f]+|{CAMPAIGN}\w+")


class Directory:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._keys = Keys(store)
        self._items = Items(store).all
        self._examples = Examples(store)
        self._traffic = Traffic(store)

    async def key_id(self, key: str) -> str:
        return (await self._identity()).stream(key.encode(), None).id

    async def describe(self, stream_ids: Iterable[str]) -> dict[str, Stream]:
        """Whose streams these are. An id of which nothing is known is left out."""
        wanted = [key for key in dict.fromkeys(stream_ids) if _STREAM_ID.fullmatch(key)]
        found: dict[str, Stream] = {}
        for mode in reversed(self._store.modes):
            found |= {key: info.stream for key, info in (await mode.many(wanted)).items()}
        for key in wanted:
            if key not in found and (stream := await self._on_record(key)):
                found[key] = stream
        return found

    async def of_user(self, user: str) -> list[Stream]:
        """Every stream of the end user with exactly this id, under any key and in either mode.

        A stream's id is a hash of its key and its user, so each key takes one look-up, however
        many streams there are. That also finds a stream whose user's id has been erased.
        """
        identity, credentials = await self._identity(), list(await self._keys.streams())
        enrolled = {key.partition(".")[0] for key in await self._examples.ranks()}
        found: dict[str, Stream] = {}
        users = {user, lasting_id(user, len(user))}  # as it was sent, and as it is kept
        for start in range(0, len(credentials), BATCH):
            some = credentials[start : start + BATCH]
            streams = [identity.user_stream(c, each) for c in some for each in users]
            found |= {stream.id: stream for stream in streams if stream.id in enrolled}
            for mode in self._store.modes:
                infos = await mode.many([stream.id for stream in streams])
                found |= {key: info.stream for key, info in infos.items()}
            await asyncio.sleep(0)
        # Records can outlast all the streams of their key.
        for records in (self._items, self._traffic.alarms, self._traffic.refused):
            found |= {r.stream.id: r.stream async for r in records.walk() if r.stream.user in users}
        return list(found.values())

    async def _identity(self) -> Identity:
        return Identity(await self._store.secret(), self._settings)

    async def _on_record(self, stream_id: str) -> Stream | None:
        for records in (self._items, self._traffic.alarms):
            for record in await records.many(await records.under(stream_id, 1)):
                return record.stream
        if refused := await self._traffic.refused.get(stream_id):
            return refused.stream
        for example in await self._examples.many(await self._examples.under(stream_id, 1)):
            return Stream(stream_id, example.credential, example.credential != stream_id)
        return None
