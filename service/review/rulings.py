"""Says of flagged prompts whether they are attacks, and keeps them for enrolment."""

from collections import Counter
from collections.abc import Mapping, Sequence

from service.review.audit import Audit
from service.review.errors import conflict, not_found, out_of_date
from service.review.examples import Example, Examples
from service.review.items import Item, Items, Ruling
from service.review.keys import Keys
from service.review.sample import LiveSample
from service.review.traffic import Traffic
from service.store import Store

_TEXTS_AT_ONCE = 50
_ACTS = {"honest": "mark honest", "attack": "confirm as attack", "dismissed": "dismiss"}

Seen = Mapping[str, Ruling | None]  # by id, the ruling that the operator saw


class Rulings:
    def __init__(self, store: Store) -> None:
        self._items = Items(store)
        self._examples = Examples(store)
        self._requests = Traffic(store).requests
        self._sample = LiveSample(store)
        self._keys = Keys(store)
        self._audit = Audit(store)

    async def item_ids(self, ids: Sequence[str]) -> list[str]:
        """With each request's id replaced by those of its items."""
        of_request = {each.id: each.items for each in await self._requests.many(ids)}
        return list(dict.fromkeys(key for id_ in ids for key in of_request.get(id_) or [id_]))

    async def find_items(self, ids: Sequence[str]) -> list[Item]:
        """By their own ids, or their requests'."""
        keys = await self.item_ids(ids)
        items = await self._items.all.many(keys)
        if missing := set(keys) - {item.id for item in items}:
            raise not_found(f"item as {min(missing)}")
        return items

    async def rule(
        self, ids: Sequence[str], ruling: Ruling, label: str, actor: str, seen: Seen | None = None
    ) -> int:
        """A later ruling replaces an earlier one, unless the operator has `seen` another.

        Returns how many of the prompts are now kept for enrolment.
        """

        def is_stale(found: Item | Example) -> bool:
            repeats = (found.ruling, found.label) == (ruling, label)
            return not repeats and (seen or {}).get(found.id, found.ruling) != found.ruling

        def apply(item: Item | None) -> Item | None:
            if item is None or is_stale(item):
                return None
            return item.model_copy(update={"ruling": ruling, "label": label})

        keys = sorted(await self.item_ids(ids))
        items = await self._items.all.many(keys)
        # An enrolled prompt outlasts its item, and its ruling can still be corrected.
        missing = {*keys} - {item.id for item in items}
        outlasting = [] if ruling == "dismissed" else await self._examples.many([*missing])
        if missing := missing - {example.id for example in outlasting}:
            raise not_found(f"item as {min(missing)}")
        if any(map(is_stale, items)) or any(map(is_stale, outlasting)):
            which = "one of these prompts" if len(keys) > 1 else "this prompt"
            raise out_of_date(f"Someone else has ruled on {which}")

        streams = Counter([*(item.stream.id for item in items), *(e.stream for e in outlasting)])
        for stream_id, count in streams.items():
            detail = f"{count} prompt{'s' * (count > 1)}" + (f" as “{label}”" if label else "")
            await self._audit.write(actor, _ACTS[ruling], stream_id, detail)
            if ruling == "attack":
                await self._sample.forget(stream_id)
        ruled = [new for item in items if (new := await self._items.all.update(item.id, apply))]
        change = {"attack": ruling == "attack", "label": label, "topic": False}
        await self._examples.add([example.model_copy(update=change) for example in outlasting])
        enrolled = len(outlasting) + await self._follow(ruled)
        if lost := len(items) - len(ruled):
            raise conflict(
                f"Someone else ruled on {lost} of these {len(keys)} prompts at the same moment. "
                "Their ruling stands for those, and yours for the rest."
            )
        return enrolled

    async def contradicted(self, ids: Sequence[str]) -> list[str]:
        """The enrolled prompts that equal one of these and have the opposite ruling."""
        conflicts = await self._examples.conflicts()
        return sorted(
            {other for key in await self.item_ids(ids) for other in conflicts.get(key, ())}
        )

    async def _follow(self, ruled: list[Item]) -> int:
        """Bring the enrolled prompts and the queue in line with these items' rulings."""
        await self._examples.delete([item.id for item in ruled if item.ruling == "dismissed"])
        taught = {item.id: item for item in ruled if item.ruling != "dismissed"}
        for credential in {item.stream.credential for item in taught.values()}:
            await self._keys.remember(credential)  # so that the prompt's user can always be found
        keys, enrolled = list(taught), 0
        for start in range(0, len(keys), _TEXTS_AT_ONCE):
            texts = await self._items.texts.many(keys[start : start + _TEXTS_AT_ONCE])
            await self._examples.add([Example.of_item(taught[text.id], text) for text in texts])
            enrolled += len(texts)
        await self._items.queue.delete([item.id for item in ruled])
        return enrolled
