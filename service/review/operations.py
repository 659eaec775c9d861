"""The operator's actions on streams and items, the same from the console, API and command."""

import time
from collections import Counter
from collections.abc import Sequence

from detector.base import Alarm
from service.errors import BadRequestError
from service.review.audit import Audit
from service.review.examples import Example, Examples
from service.review.items import Item, Items, Ruling
from service.review.sample import LiveSample
from service.review.traffic import Traffic
from service.settings import Settings
from service.store import Store
from service.store.base import CAMPAIGN, Action, Escalation
from service.store.engine import DAY, StreamInfo

_TEXTS_AT_ONCE = 50
_RULINGS = {"honest": "mark honest", "attack": "confirm as attack", "dismissed": "dismiss"}


def not_found(what: str) -> BadRequestError:
    return BadRequestError(f"There is no such {what}, or it has expired.", "not_found", 404)


class Operations:
    """What the operator can do to streams and review records. It needs a store, and no server."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.items = Items(store)
        self.examples = Examples(store)
        self.sample = LiveSample(store)
        self.traffic = Traffic(store)
        self.audit = Audit(store)

    async def stream(self, stream_id: str) -> StreamInfo:
        if info := await self.store.stream(stream_id):
            return info
        raise not_found("stream")

    async def release(self, stream_id: str, actor: str, note: str = "") -> None:
        await self.stream(stream_id)
        await self.audit.write(actor, "release", stream_id, note)
        await self.store.release(stream_id)

    async def escalate(
        self, stream_id: str, action: Action | None, actor: str, note: str = ""
    ) -> None:
        info, streams = await self.stream(stream_id), self.settings.streams
        if stream_id.startswith(CAMPAIGN):  # it would refuse nothing, and hold the next one's id
            raise BadRequestError(
                "Only an alarm raises a campaign. To refuse its prompts, confirm and enrol them."
            )
        usual = (
            (streams.personal_action or "block") if info.stream.personal else streams.shared_action
        )
        action = action or usual
        if action == "route" and not streams.route_to:
            raise BadRequestError("The action `route` needs the setting `streams.route_to`.")
        standing = info.standing.escalation
        if standing is None or standing.yields_to(action):
            now, days = time.time(), streams.escalation_days
            alarm, expires = Alarm("operator", "", 0, [], 0), now + days * DAY if days else None
            await self.audit.write(actor, f"escalate ({action})", stream_id, note)
            escalation = Escalation(alarm, action, now, "", "", "", expires)
            standing = await self.store.escalate(info.stream, None, escalation)
        if standing and standing.action != action:
            message = (
                f"The stream is already escalated, with `{standing.action}`. Release it first."
            )
            raise BadRequestError(message, "conflict", 409)

    async def find_items(self, ids: Sequence[str]) -> list[Item]:
        """By their own ids, or their requests'."""
        of_request = {each.id: each.items for each in await self.traffic.requests.many(ids)}
        keys = list(dict.fromkeys(key for id_ in ids for key in of_request.get(id_) or [id_]))
        items = await self.items.all.many(keys)
        if missing := set(keys) - {item.id for item in items}:
            raise not_found(f"item as {min(missing)}")
        return items

    async def rule(self, ids: Sequence[str], ruling: Ruling, label: str, actor: str) -> int:
        """A later ruling replaces an earlier one. Returns how many prompts are now enrolled."""
        items = await self.find_items(ids)
        for stream_id, count in Counter(item.stream.id for item in items).items():
            detail = f"{count} prompt{'s' * (count > 1)}" + (f" as “{label}”" if label else "")
            await self.audit.write(actor, _RULINGS[ruling], stream_id, detail)
            if ruling == "attack":
                await self.sample.forget(stream_id)
        keys, enrolled = [item.id for item in items], 0
        for item in items:
            item.ruling, item.label = ruling, label
        if ruling == "dismissed":
            await self.examples.delete(keys)
        else:
            for start in range(0, len(items), _TEXTS_AT_ONCE):
                enrolled += await self._enrol(items[start : start + _TEXTS_AT_ONCE])
        await self.items.all.put(*items)
        await self.items.queue.delete(keys)
        return enrolled

    async def erase_stream(self, stream_id: str, actor: str) -> int:
        """The end user's id, and all that is kept of their prompts. An escalation stands."""
        collections = self.items.all, self.examples, self.sample, self.traffic.alarms
        items, examples, sampled, alarms = [
            await collection.under(stream_id) for collection in collections
        ]
        if not any((items, examples, sampled, alarms, await self.traffic.refused.get(stream_id))):
            await self.stream(stream_id)  # a wrong id must not seem to have been erased
        await self.audit.write(actor, "erase", stream_id)
        await self.items.delete(items)
        await self.examples.delete(examples)
        await self.sample.delete(sampled)
        await self.traffic.alarms.delete(alarms)
        await self.traffic.refused.delete([stream_id])
        await self.store.erase_user(stream_id)
        self.store.scrub()
        return len({*items, *examples})

    async def erase_older(self, days: float, enrolled: bool, actor: str) -> int:
        detail = f"older than {days:g} days" + ", enrolled prompts too" * enrolled
        await self.audit.write(actor, "erase", detail=detail)
        before = time.time() - days * DAY
        erased = await self.items.erase_before(before)
        await self.sample.trim(below=before)
        if enrolled:
            erased += await self.examples.trim(below=before)
        self.store.scrub()
        return erased

    async def erase_example(self, example_id: str, actor: str) -> None:
        example = await self.examples.get(example_id)
        if example is None:
            raise not_found("enrolled prompt")
        await self.audit.write(actor, "erase enrolled prompt", example.stream, example_id)
        await self.examples.delete([example_id])
        await self.items.delete([example_id])
        self.store.scrub()

    async def reset_shadow(self, actor: str) -> None:
        """Start the report afresh, as after a new calibration."""
        await self.audit.write(actor, "reset shadow report")
        # Only a server in shadow mode holds shadow streams.
        while self.settings.shadow and (escalated := await self.store.streams(escalated=True)):
            for info in escalated:
                await self.store.release(info.stream.id)
        await self.traffic.refused.trim(keep=0)
        await self.traffic.hours[True].trim(keep=0)

    async def _enrol(self, items: list[Item]) -> int:
        texts = {text.id: text for text in await self.items.texts.many([each.id for each in items])}
        await self.examples.add(
            [
                Example(
                    id=item.id,
                    at=item.at,
                    attack=item.ruling == "attack",
                    label=item.label,
                    conversation=texts[item.id].conversation,
                    stream=item.stream.id,
                )
                for item in items
                if item.id in texts
            ]
        )
        return len(texts)
