"""Callers' API keys, known by their ids alone, and the names that operators give them."""

import time
from collections.abc import Iterable

from service.review.collection import Collection, Stored
from service.store import Store
from service.store.base import EVERYONE


class Key(Stored):
    name: str = ""
    policy: str = ""  # as of its latest request: the settings know a key by another hash


class Keys:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._remembered = Collection(store, "keys", Key)

    async def remember(self, credential: str) -> None:
        """Keep a key known, though none of its streams may be."""
        new = Key(id=credential, at=time.time())
        await self._remembered.update(credential, lambda old: None if old else new)

    async def rename(self, credential: str, name: str) -> None:
        await self._change(credential, "name", name)

    async def note_policy(self, credential: str, policy: str) -> None:
        if (await self.policies([credential])).get(credential, "") != policy:
            await self._change(credential, "policy", policy)

    async def policies(self, credentials: Iterable[str]) -> dict[str, str]:
        return {key.id: key.policy for key in await self._remembered.many([*{*credentials}])}

    async def names(self, credentials: Iterable[str]) -> dict[str, str]:
        return {key.id: key.name for key in await self._remembered.many([*{*credentials}])}

    async def all_names(self) -> dict[str, str]:
        return {key.id: key.name async for key in self._remembered.walk()}

    async def knows(self, credential: str) -> bool:
        if credential == EVERYONE:
            return False
        seen = [await mode.knows_credential(credential) for mode in self._store.modes]
        return any(seen) or await self._remembered.get(credential) is not None

    async def streams(self) -> dict[str, int]:
        """Every known key, with its number of streams in this server's mode."""
        counts = dict.fromkeys(await self._remembered.ranks(), 0)
        for other in self._store.modes[1:]:
            counts |= dict.fromkeys(await other.credentials(), 0)
        counts |= await self._store.credentials()
        counts.pop(EVERYONE, None)
        return counts

    async def _change(self, credential: str, field: str, value: str) -> None:
        new = Key(id=credential, at=time.time())
        await self._remembered.update(
            credential, lambda old: (old or new).model_copy(update={field: value})
        )
