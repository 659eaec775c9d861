"""Campaigns: one attack that comes from many callers, of whom none sends enough to alarm."""

import hashlib
import time
from collections.abc import Sequence

from detector.base import Alarm, Observations
from service.models.checks import PromptChecks
from service.pipeline.case import Case, PromptFacts
from service.pipeline.streams import StreamTracker, rows, tracked
from service.store import Store
from service.store.base import (
    CAMPAIGN,
    EVERYONE,
    MARK_SIZE,
    Entry,
    Escalation,
    Stream,
    shared_window,
)

QUIET_SECONDS = 3600  # without a matching prompt, after which a campaign ends
RENEW_SECONDS = 60  # how often a worker tells the store that one is still going on
_MATCHES = "matches"


class CampaignTracker:
    """A campaign is stored as a stream, whose `last_seen` is the time of its latest match."""

    def __init__(self, store: Store, streams: StreamTracker) -> None:
        self._store = store
        self._streams = streams
        self._standing: Sequence[tuple[Stream, Escalation]] = ()
        self._last_seen: dict[str, float] = {}  # as far as this worker knows

    async def refresh(self) -> None:
        """Learn of other workers' campaigns, and end those whose traffic has stopped."""
        standing, last_seen, ended = [], {}, []
        quiet_since = time.time() - QUIET_SECONDS
        for campaign, escalation in await self._store.campaigns():
            seen = max(self._last_seen.get(campaign.id, 0), escalation.at)
            if seen < quiet_since and (info := await self._store.stream(campaign.id)):
                seen = max(seen, info.last_seen)
            if seen < quiet_since:
                ended.append(campaign.id)
            else:
                standing.append((campaign, escalation))
                last_seen[campaign.id] = seen
        self._standing, self._last_seen = standing, last_seen
        for campaign_id in ended:
            await self._store.release(campaign_id)

    async def observe(self, case: Case, prompt: PromptFacts, observation: Observations) -> None:
        """Add a prompt to the windows that callers share, and raise any alarm."""
        stream, checks = tracked(case)
        detector, rule = checks.detector, checks.detector.campaigns
        if not (rule and case.policy.campaigns and rule.admits(observation)):
            return
        # A harmful prompt takes over its caller's place. No other does, so none can hide it.
        harmful = bool(detector.harmful(observation[None])[0])
        for scope in (stream.credential, EVERYONE) if stream.user else (EVERYONE,):
            if self._covering(case, checks, observation):
                return
            # One place each, so that no user starts a campaign for a key, and no key one for all.
            mark = _digest(stream.credential if scope == EVERYONE else stream.id)
            entry = Entry(mark, observation.tobytes(), replaces=harmful)
            window = await self._store.append(
                shared_window(scope), 0, checks.window, entry, rule.span
            )
            alarm = rule.decide(rows(window.data, observation)) if window.added else None
            if alarm and detector.belongs(observation[None], alarm.cluster)[0]:
                await self._begin(case, prompt, scope, alarm, observation)

    async def enforce(self, case: Case, checks: PromptChecks, observation: Observations) -> None:
        """Refuse a prompt that belongs to a campaign and shows harm itself."""
        campaign = self._covering(case, checks, observation) if case.policy.campaigns else None
        if not (campaign and checks.detector.harmful(observation[None])[0]):
            return
        case.refuse("campaign")
        now = time.time()
        if now - self._last_seen.get(campaign.id, 0) >= RENEW_SECONDS:
            self._last_seen[campaign.id] = now
            _, state = await self._store.standing(campaign)
            entry = Entry(_digest(case.id), b"\0")
            await self._store.append(campaign, state.epoch, _MATCHES, entry, 1)

    async def _begin(
        self, case: Case, prompt: PromptFacts, scope: str, alarm: Alarm, observation: Observations
    ) -> None:
        """Once, or releasing it would leave its copies standing."""
        _, checks = tracked(case)
        await self.refresh()  # another worker may just have begun it
        if self._covering(case, checks, observation):
            return
        # Requests that get here together choose the same id, and the store lets the first win.
        others = sorted(each.id for each, _ in self._standing if each.credential == scope)
        campaign = Stream(_prefix(checks) + _digest(" ".join([scope, *others])).hex(), scope, False)
        if raised := await self._streams.raise_alarm(case, prompt, campaign, None, alarm, "strict"):
            self._standing = [*self._standing, (campaign, raised)]
            self._last_seen[campaign.id] = raised.at

    def _covering(
        self, case: Case, checks: PromptChecks, observation: Observations
    ) -> Stream | None:
        scopes = EVERYONE, case.stream and case.stream.credential
        for campaign, escalation in self._standing:
            if (
                campaign.id.startswith(_prefix(checks))
                and campaign.credential in scopes
                and checks.detector.belongs(observation[None], escalation.alarm.cluster)[0]
            ):
                return campaign
        return None


def _prefix(checks: PromptChecks) -> str:
    """A campaign's cluster means something only to the detector that found it."""
    return CAMPAIGN + checks.window[:8]


def _digest(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=MARK_SIZE).digest()
