"""Prompts that a check flagged or that count towards an alarm, and the queue of those unread."""

from collections.abc import Sequence
from typing import Literal, get_args

from guards.base import Verdict
from guards.conversation import Conversation
from service.review.collection import Collection, Stored
from service.store import Store
from service.store.base import Stream

Severity = Literal["unfamiliar", "evidence", "flagged", "blocked", "alarm"]  # least first
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
Ruling = Literal["honest", "attack", "dismissed"]

PER_PERSON = 50  # awaiting review, so that one caller cannot flush the queue


class Item(Stored):
    request_id: str
    stream: Stream
    model: str
    shadow: bool
    severity: Severity
    hits: list[Verdict]
    excerpt: str = ""  # empty if text is not kept
    sketch: bytes = b""  # see `grouping`
    ruling: Ruling | None = None
    label: str = ""


class Text(Stored):
    conversation: Conversation
    reply: str | None = None  # if a reply guard stopped it


def _urgency(item: Item) -> float:
    return SEVERITIES.index(item.severity) * 1e10 + item.at


class Items:
    """An item's parts share its id, which starts with its stream's."""

    def __init__(self, store: Store) -> None:
        self.all = Collection(store, "items", Item)
        self.queue = Collection(store, "queue", Item, _urgency)
        self.texts = Collection(store, "texts", Text)

    async def add(self, items: Sequence[Item], texts: Sequence[Text]) -> None:
        # Erasure goes by `all`, so that is written first and deleted last.
        await self.all.put(*items)
        await self.texts.put(*texts)
        await self.queue.put(*items)

    async def bound(self, personal_streams: set[str], most: int) -> None:
        for stream_id in personal_streams:
            waiting = await self.queue.under(stream_id)
            if len(waiting) > PER_PERSON:
                ranked = sorted(await self.queue.many(waiting), key=_urgency, reverse=True)
                await self.delete([item.id for item in ranked[PER_PERSON:]])
        while keys := await self.queue.surplus(keep=most):
            await self.delete(keys)

    async def of_stream(self, stream_id: str, limit: int = 100) -> list[Item]:
        return await self.all.many(await self.all.under(stream_id, limit))

    async def promote(self, stream_id: str) -> None:
        """The prompts that led up to an alarm are as urgent as the one that raised it."""
        waiting = await self.queue.many(await self.queue.under(stream_id, PER_PERSON))
        promoted = [item for item in waiting if item.severity in ("evidence", "blocked")]
        for item in promoted:
            item.severity = "alarm"
        await self.all.put(*promoted)
        await self.queue.put(*promoted)

    async def delete(self, keys: Sequence[str]) -> None:
        for shelf in (self.texts, self.queue, self.all):
            await shelf.delete(keys)

    async def erase_before(self, moment: float) -> int:
        erased = 0
        while keys := await self.all.surplus(below=moment):
            await self.delete(keys)
            erased += len(keys)
        return erased
