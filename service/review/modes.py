"""Finds each stream in the mode that its key is judged in, which a policy can change."""

from collections.abc import Iterable, Sequence

from service.pipeline.policies import Policies, Policy
from service.review.keys import Keys
from service.settings import Settings
from service.store import Store
from service.store.base import EVERYONE
from service.store.engine import StreamInfo

LISTED = 1000  # of the streams in another mode than the server's


class StreamModes:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._policies = Policies(settings)
        self._store = store
        self._keys = Keys(store)
        self.in_use = list(dict.fromkeys(map(self.store_of, self._policies.all)))

    @property
    def shadow(self) -> Store | None:
        """The streams of shadow mode, if any key is in it."""
        return next((self.store_of(p) for p in self._policies.all if p.mode.shadow), None)

    def store_of(self, policy: Policy) -> Store:
        other = policy.mode.checking and policy.mode.shadow != self._policies.default.mode.shadow
        return self._store.modes[other]

    async def policies(self, credentials: Iterable[str]) -> dict[str, Policy]:
        wanted = set(credentials)
        names = await self._keys.policies(wanted) if len(self._policies.all) > 1 else {}
        return {key: self._policies.named(names.get(key, "")) for key in wanted}

    async def find(self, stream_id: str) -> tuple[Store, StreamInfo] | None:
        for store in self.in_use:
            for info in await self._judged_in(store, (await store.many([stream_id])).values()):
                return store, info
        return None

    async def many(self, stream_ids: Sequence[str]) -> dict[str, StreamInfo]:
        found: dict[str, StreamInfo] = {}
        for store in reversed(self.in_use):
            infos = await self._judged_in(store, (await store.many(stream_ids)).values())
            found |= {info.stream.id: info for info in infos}
        return found

    async def page(self, escalated: bool, offset: int, limit: int) -> tuple[list[StreamInfo], int]:
        """As `Store.streams`, with the total."""
        counts = await self._store.counts()
        total = counts.escalated if escalated else counts.streams
        if len(self.in_use) == 1:
            return await self._store.streams(escalated, offset, limit), total
        own, other = self.in_use
        # More than the page, since those whose key has gone to the other mode drop out.
        held = await own.streams(escalated, 0, offset + limit + LISTED)
        found = await self._judged_in(own, held)
        found += await self._judged_in(other, await other.streams(escalated, 0, LISTED))

        def moment(info: StreamInfo) -> float:
            escalation = info.standing.escalation
            return escalation.at if escalated and escalation else info.last_seen

        found.sort(key=moment, reverse=True)
        return found[offset : offset + limit], total - len(held) + len(found)

    async def _judged_in(self, store: Store, infos: Iterable[StreamInfo]) -> list[StreamInfo]:
        """Leaves out what a key left behind when it changed its mode."""
        infos = list(infos)
        if len(self.in_use) == 1:
            return infos
        policies = await self.policies(info.stream.credential for info in infos)
        return [
            info
            for info in infos
            if info.stream.credential == EVERYONE
            or self.store_of(policies[info.stream.credential]) is store
        ]
