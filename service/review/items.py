"""Prompts that a check flagged or that count towards an alarm, and the queue of those unread."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from guards.base import Verdict
from guards.conversation import Conversation, Stretch
from service.review.collection import Collection, Stored
from service.review.fairness import from_largest, past_caps, stream_of
from service.store import Store
from service.store.base import Escalation, Stream
from service.store.engine import BATCH

Severity = Literal["unfamiliar", "evidence", "flagged", "blocked", "alarm"]  # least first
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
Ruling = Literal["honest", "attack", "dismissed"]

# What one stream may have awaiting review: a person's, and one that a key's users share.
PER_PERSON = 50
SHARED_PART = 0.05  # of the queue
_SEVERITY_STEP = 1e10  # more than any time


class Item(Stored):
    request_id: str
    stream: Stream
    model: str
    shadow: bool
    severity: Severity
    hits: list[Verdict]
    # The verdict that best says why the prompt is here, even if it passed. Its stretch refers to
    # the kept text, and no other verdict has one.
    scored: Verdict | None = None
    excerpt: str = ""  # empty if text is not kept
    marked: tuple[int, int] = (0, 0)  # where the scored stretch is in the excerpt
    sketch: bytes = b""  # see `grouping`
    ruling: Ruling | None = None
    label: str = ""
    policy: str = ""  # that the request came under

    @property
    def stretch(self) -> Stretch | None:
        return self.scored.stretch if self.scored else None


class Text(Stored):
    conversation: Conversation
    reply: str | None = None  # if a reply guard stopped it


def _urgency(item: Item) -> float:
    return SEVERITIES.index(item.severity) * _SEVERITY_STEP + item.at


def _as_alarm(item: Item | None) -> Item | None:
    return item and item.model_copy(update={"severity": "alarm"})


class Items:
    """An item's parts share its id, which starts with its stream's."""

    def __init__(self, store: Store) -> None:
        self.all = Collection(store, "items", Item)
        self.queue = Collection(store, "queue", Item, _urgency)
        self.texts = Collection(store, "texts", Text)
        self._credentials: dict[str, str] = {}  # of the streams in the queue

    async def add(self, items: Sequence[Item], texts: Sequence[Text]) -> None:
        # Erasure goes by `all`, so that is written first and deleted last.
        await self.all.put(*items)
        await self.texts.put(*texts)
        await self.queue.put(*items)

    async def bound(self, grown: Iterable[Stream], most: int) -> None:
        """Apply the cap of each stream that has new items, and then that of the whole queue."""
        shared_cap = max(PER_PERSON, int(most * SHARED_PART))
        caps = {stream.id: PER_PERSON if stream.personal else shared_cap for stream in grown}
        if over := {key: cap for key, cap in caps.items() if await self._holds_more(key, cap)}:
            await self.delete(past_caps(list(await self.queue.ranks()), over))
        if (excess := await self.queue.count() - most) > 0:
            await self.evict(excess + most // 100, most)  # so that few writes lead here

    async def evict(self, count: int, most: int) -> int:
        """Unfamiliar prompts go first, and then those of the credential that holds most."""
        ranks = await self.queue.ranks()
        ids = list(ranks)
        chosen = [key for key in ids[:count] if ranks[key] < _SEVERITY_STEP]
        if count > len(chosen):
            rest, share = ids[len(chosen) :], min(PER_PERSON, most // 2)
            await self._learn_credentials(rest)
            chosen += from_largest(rest, count - len(chosen), self._credential_of, share)
        await self.delete(chosen)
        return len(chosen)

    async def of_stream(self, stream_id: str, limit: int = 100) -> list[Item]:
        return await self.all.many(await self.all.under(stream_id, limit))

    async def promote(self, stream_id: str, escalation: Escalation) -> None:
        """The prompts that led up to an alarm are as urgent as the one that raised it."""
        waiting = await self.queue.many(await self.queue.under(stream_id, PER_PERSON))
        # Only refusals count towards `repeated`, and no later prompt led up to anything.
        counted = ("blocked",) if escalation.alarm.reason == "repeated" else ("evidence", "blocked")
        for item in waiting:
            if item.severity in counted and item.at <= escalation.at:
                # Not `put`, which would undo a ruling or an erasure made meanwhile.
                for collection in (self.all, self.queue):
                    await collection.update(item.id, _as_alarm)

    async def delete(self, keys: Sequence[str]) -> None:
        for shelf in (self.texts, self.queue, self.all):
            await shelf.delete(keys)

    async def erase_before(self, moment: float) -> int:
        erased = 0
        while keys := await self.all.surplus(below=moment):
            await self.delete(keys)
            erased += len(keys)
        return erased

    async def _holds_more(self, stream_id: str, cap: int) -> bool:
        return len(await self.queue.under(stream_id, cap + 1)) > cap

    async def _learn_credentials(self, ids: Sequence[str]) -> None:
        one_each = {stream_of(key): key for key in ids}
        known = {stream: own for stream, own in self._credentials.items() if stream in one_each}
        unknown = [key for stream, key in one_each.items() if stream not in known]
        for start in range(0, len(unknown), BATCH):
            for item in await self.queue.many(unknown[start : start + BATCH]):
                known[item.stream.id] = item.stream.credential
        self._credentials = known

    def _credential_of(self, item_id: str) -> str:
        return self._credentials.get(stream_of(item_id), "")
