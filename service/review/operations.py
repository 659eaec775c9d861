"""The operator's actions on streams and items, the same from the console, API and command."""

import operator
import time
from dataclasses import astuple, dataclass

from detector.base import Alarm
from service.errors import BadRequestError
from service.review.audit import Audit
from service.review.directory import Directory
from service.review.erasures import Erasures
from service.review.errors import conflict, not_found, out_of_date
from service.review.examples import Examples
from service.review.items import Items
from service.review.keys import Keys
from service.review.modes import StreamModes
from service.review.rulings import Rulings
from service.review.sample import LiveSample
from service.review.traffic import Traffic
from service.settings import Settings, Streams
from service.store import Store
from service.store.base import CAMPAIGN, Action, Escalation, Stream, StreamState
from service.store.engine import DAY, StreamInfo


@dataclass(frozen=True, slots=True)
class Traces:
    """How much is kept of a caller."""

    prompts: int = 0
    enrolled: int = 0  # of those prompts
    alarms: int = 0
    samples: int = 0
    report_rows: int = 0
    user_ids: int = 0

    def __add__(self, other: Traces) -> Traces:
        return Traces(*map(operator.add, astuple(self), astuple(other), strict=False))


def version_of(standing: StreamState) -> str:
    """Changes with each escalation and release. A form carries the one that its page showed."""
    escalation = standing.escalation
    return f"{standing.epoch}" + (f"-{escalation.action}-{escalation.at!r}" if escalation else "")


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
        self.keys = Keys(store)
        self.modes = StreamModes(settings, store)
        self.rulings = Rulings(store)
        self.directory = Directory(settings, store)

    async def stream(self, stream_id: str, seen: str | None = None) -> StreamInfo:
        """Given the version that the operator has `seen`, it has to be that version still."""
        return (await self._find(stream_id, seen))[1]

    async def _find(self, stream_id: str, seen: str | None) -> tuple[Store, StreamInfo]:
        found = await self.modes.find(stream_id)
        if found is None:
            raise not_found("stream")
        if seen not in (None, version_of(found[1].standing)):
            raise _changed(found[1].standing.escalation)
        return found

    async def release(
        self, stream_id: str, actor: str, note: str = "", seen: str | None = None
    ) -> None:
        store, info = await self._find(stream_id, seen)
        await self.audit.write(actor, "release", stream_id, note)
        if not await store.release(stream_id, None if seen is None else info.standing):
            raise _changed((await self.stream(stream_id)).standing.escalation)

    async def streams_settings(self, credential: str) -> Streams:
        return (await self.modes.policies([credential]))[credential].settings.streams

    async def usual_action(self, credential: str, personal: bool) -> Action:
        streams = await self.streams_settings(credential)
        return (streams.personal_action or "block") if personal else streams.shared_action

    async def escalate(
        self,
        stream_id: str,
        action: Action | None,
        actor: str,
        note: str = "",
        seen: str | None = None,
    ) -> None:
        store, info = await self._find(stream_id, seen)
        streams = await self.streams_settings(info.stream.credential)
        if stream_id.startswith(CAMPAIGN):  # it would refuse nothing, and hold the next one's id
            raise BadRequestError(
                "Only an alarm raises a campaign. To refuse its prompts, confirm and enrol them."
            )
        action = action or await self.usual_action(info.stream.credential, info.stream.personal)
        if action == "route" and not streams.route_to:
            raise BadRequestError("The action `route` needs the setting `streams.route_to`.")
        standing = info.standing.escalation
        if standing is None or standing.yields_to(action):
            now, days = time.time(), streams.escalation_days
            alarm, expires = Alarm("operator", "", 0, [], 0), now + days * DAY if days else None
            await self.audit.write(actor, f"escalate ({action})", stream_id, note)
            escalation = Escalation(alarm, action, now, "", "", "", expires)
            standing = await store.escalate(info.stream, None, escalation)
        elif note and standing.action == action:
            await self.audit.write(actor, "note on the escalation", stream_id, note)
        if standing and standing.action != action:
            raise conflict(
                f"The stream is already escalated, with `{standing.action}`. Release it first."
            )

    async def name_key(
        self, credential: str, name: str, actor: str, seen: str | None = None
    ) -> None:
        if not await self.keys.knows(credential):
            raise not_found("key")
        if seen not in (None, (await self.keys.names([credential])).get(credential, "")):
            raise out_of_date("This key has been renamed")
        await self.audit.write(actor, "name key", credential, name)
        await self.keys.rename(credential, name)

    async def identify_key(self, key: str, actor: str) -> str:
        """The id of an API key, which is then known even if no request has used it."""
        credential = await self.directory.key_id(key)
        await self.audit.write(actor, "identify key", credential)
        await self.keys.remember(credential)
        return credential

    async def traces(self, stream_id: str) -> Traces:
        """What `erase_stream` would erase."""
        items, examples = (
            await self.items.all.under(stream_id),
            await self.examples.under(stream_id),
        )
        infos = [await mode.stream(stream_id) for mode in self.store.modes]
        return Traces(
            prompts=len({*items, *examples}),
            enrolled=len(examples),
            alarms=len(await self.traffic.alarms.under(stream_id)),
            samples=len(await self.sample.under(stream_id)),
            report_rows=len(await self.traffic.refused.many([stream_id])),
            user_ids=int(any(info and info.stream.user for info in infos)),
        )

    async def erase_user(self, user: str, actor: str) -> tuple[list[Stream], Traces]:
        """`erase_stream`, for this end user's streams under every key and in either mode."""
        streams, traces = await self.directory.of_user(user), Traces()
        if not streams:  # a wrong id must not seem to have been erased
            raise not_found("end user")
        for stream in streams:
            traces += await self.traces(stream.id)
            await self.erase_stream(stream.id, actor)
        return streams, traces

    async def erase_stream(self, stream_id: str, actor: str) -> int:
        """The end user's id, and all that is kept of their prompts. An escalation stands."""
        if not (await self.directory.describe([stream_id]) or await self.sample.under(stream_id)):
            raise not_found("stream")  # a wrong id must not seem to have been erased
        await self.audit.write(actor, "erase", stream_id)
        # First, so that a record which the lists below miss is removed by its own writer.
        await Erasures(self.store).note(stream_id)
        collections = self.items.all, self.examples, self.sample, self.traffic.alarms
        items, examples, sampled, alarms = [
            await collection.under(stream_id) for collection in collections
        ]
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
        ranks = await self.examples.ranks() if enrolled else {}
        examples = [key for key, at in ranks.items() if at < before]
        with_item = (await self.items.all.ranks()).keys() if examples else ()
        erased = await self.items.erase_before(before) + sum(k not in with_item for k in examples)
        await self.sample.trim(below=before)
        await self.examples.delete(examples)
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

    async def shadow_start(self) -> float | None:
        """When the first request that the shadow report counts was seen."""
        hours = self.traffic.hours[True]
        oldest = await hours.many([*await hours.ranks()][:1])
        return next((hour.first or hour.at for hour in oldest), None)

    async def reset_shadow(self, actor: str, seen: float | None = None) -> None:
        """Start the report afresh, as after a new calibration. `seen` is its start."""
        if seen not in (None, await self.shadow_start()):
            raise out_of_date("The report has been started afresh")
        await self.audit.write(actor, "reset shadow report")
        shadow = self.modes.shadow
        while shadow and (escalated := await shadow.streams(escalated=True)):
            for info in escalated:
                await shadow.release(info.stream.id)
        await self.traffic.policies.trim(keep=0)
        await self.traffic.refused.trim(keep=0)
        await self.traffic.hours[True].trim(keep=0)


def _changed(escalation: Escalation | None) -> BadRequestError:
    return out_of_date(f"This stream has been {'escalated' if escalation else 'released'}")
