"""What happened, without any prompt: refusals by id, alarms, hourly totals, the shadow report."""

import time
from collections import Counter

from guards.base import Verdict
from service.pipeline.decision import Cause, Result
from service.review.collection import Collection, Stored
from service.store import Store
from service.store.base import Escalation, Stream

HOUR = 3600


class Lookup(Stored):
    """One request, under the id that its caller was given."""

    stream: str
    route: str
    model: str
    bundle: str
    shadow: bool
    decision: Result
    cause: Cause | None
    verdicts: list[Verdict]
    evidence: float | None
    threshold: float | None
    items: list[str]
    credential: str = ""
    reason: str = ""  # see `findings.reason_of`
    policy: str = ""


class Raised(Stored):
    """An alarm. It stays on record after a release."""

    stream: Stream
    escalation: Escalation
    shadow: bool
    policy: str = ""  # of the request that raised it


class Tally(Stored):
    counts: Counter[str]
    first: float | None = None  # when it began to count


class Refused(Tally):
    """A stream that enforcement would have refused: how often, and when last.

    Each count is under its cause, and then a colon and the reason if there is one.
    """

    stream: Stream

    @property
    def total(self) -> int:
        return self.counts.total()


class Traffic:
    def __init__(self, store: Store) -> None:
        self.requests = Collection(store, "requests", Lookup)
        self.alarms = Collection(store, "alarms", Raised)
        self.refused = Collection(store, "shadow-refused", Refused, lambda refused: refused.total)
        # Requests by decision, for each hour, when enforcing and in shadow mode.
        self.hours = {
            False: Collection(store, "live-hours", Tally),
            True: Collection(store, "shadow-hours", Tally),
        }
        # The shadow report's requests by decision, for each policy.
        self.policies = Collection(store, "shadow-policies", Tally)

    async def count(self, shadow: bool, counts: Counter[str]) -> None:
        hour = int(time.time() // HOUR * HOUR)
        new = Tally(id=str(hour), at=hour, counts=counts, first=time.time())
        await self.hours[shadow].update(new.id, lambda old: _sum(old, new))

    async def count_policy(self, policy: str, counts: Counter[str]) -> None:
        new = Tally(id=policy, at=time.time(), counts=counts)
        await self.policies.update(policy, lambda old: _sum(old, new))

    async def count_refused(self, new: Refused) -> None:
        await self.refused.update(new.id, lambda old: _sum(old, new))

    async def expire(self, before: float, keep: int) -> None:
        await self.requests.trim(before, keep)
        await self.alarms.trim(before, keep)
        for hours in self.hours.values():
            await hours.trim(before)
        # The report is not in order of time. It goes as a whole, with its last hour.
        keep = keep if await self.hours[True].count() else 0
        await self.refused.trim(keep=keep)
        await self.policies.trim(keep=keep)


def _sum[T: Tally](old: Tally | None, new: T) -> T:
    if old is None:
        return new
    return new.model_copy(update={"counts": old.counts + new.counts, "first": old.first})
