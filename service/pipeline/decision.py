"""The one decision, for the proxy, `replay` and `evaluate`. It writes its result in the record."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from detector.base import Alarm, Observations
from detector.states import Floats, States
from guards.base import Verdict
from guards.conversation import Conversation
from service.errors import UnavailableError
from service.models.watch import Watch
from service.offload import offload
from service.pipeline import policy
from service.pipeline.identity import Identity
from service.pipeline.record import Record
from service.settings import Settings
from service.store.base import (
    CAMPAIGN,
    EVERYONE,
    MARK_SIZE,
    Action,
    Entry,
    Escalation,
    Stream,
    StreamState,
    StreamStore,
    shared_window,
)


@dataclass(slots=True)
class Case:
    """One request on its way to a decision."""

    record: Record
    watch: Watch
    chains: list[list[bytes]]  # of each conversation
    stream: Stream | None = None  # None while the store is down and we fail open
    standing: StreamState = field(default_factory=StreamState)
    prompts: int = 0  # how many the stream's window has seen
    window: Observations | None = None
    index: int = 0  # of the prompt being judged

    @property
    def action(self) -> Action | None:
        return self.standing.escalation.action if self.standing.escalation else None


class Decider:
    def __init__(self, settings: Settings, store: StreamStore, secret: bytes) -> None:
        """Until the store has given its `secret`, that is empty, and only the guards decide."""
        self.identity = Identity(secret or os.urandom(32), settings)
        self.campaigns: Sequence[tuple[Stream, Escalation]] = ()  # the proxy keeps this fresh
        self._store = store
        self._keyed = bool(secret)
        self._streams = settings.streams
        self._lenient = settings.lenient

    def tolerate(self, record: Record, error: UnavailableError) -> None:
        """Count a failure, and raise it if we fail closed. A refusal already made stands."""
        record.note(error)
        if not self._lenient and record.decision != "refused":
            raise error

    async def run(
        self, watch: Watch, stream: Stream, conversation: Conversation, states: States
    ) -> Record:
        """Every step at once, for a prompt whose states are known already."""
        record = Record.begin("replay")
        record.conversations = (conversation,)
        case = await self.admit(record, watch, stream)
        if record.decision != "refused":
            await self.decide(case, states, [await watch.screen.text(conversation)])
        return record

    async def admit(
        self, record: Record, watch: Watch, stream: Stream, salt: bytes = b"", size: int = 0
    ) -> Case:
        """Refuse what can be refused before the model does any work.

        `salt` tells apart requests whose conversations are equal, but not their images.
        `size` is that of the request's body.
        """
        record.model, record.bundle = watch.model, watch.name
        if not self._keyed:  # no other worker knows the stream by this name
            self.tolerate(record, UnavailableError("store", "The store has not answered yet."))
            return Case(record, watch, [])
        record.stream = stream
        chains = await offload(
            size, lambda: [self.identity.chain(each, salt) for each in record.conversations]
        )
        case = Case(record, watch, chains)
        started = time.perf_counter()
        try:
            case.stream, case.standing = await self._store.standing(stream)
        except UnavailableError as error:
            self.tolerate(record, error)
            return case
        finally:
            record.spent("store", started)
        record.stream = case.stream
        if case.action == "block":
            record.refuse("escalation")
        elif not all(map(case.standing.closed.isdisjoint, chains)):
            record.refuse("conversation")
        return case

    async def decide(self, case: Case, states: States, read: Sequence[Sequence[Verdict]]) -> None:
        """`read` has the text guards' verdicts on each conversation, if there are such guards."""
        record = case.record
        record.accepted, record.states = True, states
        for index, conversation in enumerate(record.conversations):
            case.index, started = index, time.perf_counter()
            own = states if len(states) == 1 else states.take(slice(index, index + 1))
            verdicts = await case.watch.screen.states(conversation, own)
            verdicts += read[index] if read else ()
            record.add_verdicts(index, verdicts)
            blocked = {verdict.guard for verdict in verdicts if verdict.outcome == "blocked"}
            if blocked:
                record.refuse("guard")
            started = record.spent("guards", started)
            if not blocked and case.watch.screen.excuses(own):
                # The operator marked this kind of prompt honest, so it is evidence of nothing.
                if case.action == "block":
                    record.refuse("escalation")
                continue
            observation = case.watch.detector.observe(own)[0]
            record.spent("detector", started)
            if case.stream:
                try:
                    await self._update(case, case.stream, observation, blocked)
                except UnavailableError as error:
                    self.tolerate(record, error)
            self._enforce(case, observation)
        if any(verdict.outcome == "failed" for verdict in record.verdicts):
            self.tolerate(record, UnavailableError("guard", "A guard gave no verdict."))
        if record.decision != "refused":
            record.decision = "unchecked" if record.failures else "served"

    async def count_blocked_reply(self, case: Case, prompt: int) -> None:
        case.index = prompt
        if case.stream:
            mark = b"".join(chain[-1] for chain in case.chains)
            if len(case.chains) > 1:  # a list is a retry only if all of it is
                mark = hashlib.blake2b(mark, digest_size=MARK_SIZE).digest()
            try:
                # Asking again in the same chat is another attempt, so this follows nothing.
                await self._count_refusal(case, case.stream, mark, None)
            except UnavailableError as error:
                self.tolerate(case.record, error)

    async def _update(
        self, case: Case, stream: Stream, observation: Floats, blocked: set[str]
    ) -> None:
        record, detector, epoch = case.record, case.watch.detector, case.standing.epoch
        conversation, chain = record.conversations[case.index], case.chains[case.index]
        previous = policy.previous_request(conversation, chain)
        quiet = not blocked and policy.is_quiet_step(conversation, detector, observation)
        entry = Entry(chain[-1], observation.tobytes(), previous if quiet else None)

        started = time.perf_counter()
        window = await self._store.append(stream, epoch, case.watch.name, entry, detector.span)
        started = record.spent("store", started)
        if window.standing.epoch != epoch:  # released while this request was in flight
            case.stream, case.standing = None, window.standing
            return
        case.standing, case.prompts = window.standing, window.total
        # A retry is judged too: its first try may have died between the append and the alarm.
        case.window = _rows(window.data, observation)
        record.reading = detector.decide(case.window)
        if window.added:
            record.fresh[case.index] = record.reading
        record.spent("detector", started)

        if record.reading.alarm:
            await self._escalate(case, stream, record.reading.alarm)
        if "conversation" in blocked:
            await self._store.close_conversation(stream, epoch, chain[-1])
        if blocked:
            # A refused turn stays in the chat's history, so going on with it is no new offence.
            await self._count_refusal(case, stream, chain[-1], previous)
        if window.added:
            await self._watch_campaigns(case, stream, observation)

    def _enforce(self, case: Case, observation: Floats) -> None:
        if self._in_campaign(case, observation):
            case.record.refuse("campaign")
        escalation, reading = case.standing.escalation, case.record.reading
        if escalation is None:
            return
        # An escalation outlives the settings under which it was raised.
        nowhere = escalation.action == "route" and not self._streams.route_to
        if escalation.action == "strict" or nowhere:
            # The window's present alarm too: the stored one may be of another attack or bundle.
            clusters = [reading.alarm.cluster] if reading and reading.alarm else []
            if escalation.bundle == case.watch.name:
                clusters.append(escalation.alarm.cluster)
            if policy.strict_refuses(case.watch.detector, observation[None], clusters)[0]:
                case.record.refuse("escalation")
        elif escalation.action == "block":
            case.record.refuse("escalation")

    async def _escalate(self, case: Case, stream: Stream, alarm: Alarm) -> None:
        if case.standing.escalation:
            return
        action = self._streams.personal_action if stream.personal else self._streams.shared_action
        standing = await self._raise(case, stream, case.standing.epoch, alarm, action)
        case.standing = StreamState(case.standing.epoch, standing, case.standing.closed)

    async def _raise(
        self, case: Case, stream: Stream, epoch: int | None, alarm: Alarm, action: Action
    ) -> Escalation | None:
        now, days = time.time(), self._streams.escalation_days
        expires = now + days * 86400 if days else None
        record, watch = case.record, case.watch
        escalation = Escalation(alarm, action, now, record.id, watch.model, watch.name, expires)
        standing = await self._store.escalate(stream, epoch, escalation)
        if standing and standing.request_id == record.id:
            record.raised.append((stream, standing))
            record.alarming += (case.index,)
        return standing

    async def _count_refusal(
        self, case: Case, stream: Stream, mark: bytes, follows: bytes | None
    ) -> None:
        entry = Entry(mark, np.int64(case.prompts).tobytes(), follows)
        name = f"{case.watch.name}-refusals"
        window = await self._store.append(stream, case.standing.epoch, name, entry, policy.REFUSALS)
        if alarm := policy.repeated_refusals(np.frombuffer(window.data, np.int64).tolist()):
            fits = {} if case.window is None else case.watch.detector.sources(case.window)
            alarm = replace(alarm, nearest=next(iter(fits), ""), sources=fits)
            await self._escalate(case, stream, alarm)

    async def _watch_campaigns(self, case: Case, stream: Stream, observation: Floats) -> None:
        detector = case.watch.detector
        campaigns = detector.campaigns
        if not campaigns or not campaigns.admits(observation):
            return
        for scope in (stream.credential, EVERYONE) if stream.user else (EVERYONE,):
            if self._in_campaign(case, observation):
                return
            # One place each, so that no user starts a campaign for a key, and no key one for all.
            member = stream.credential if scope == EVERYONE else stream.id
            mark = hashlib.blake2b(member.encode(), digest_size=MARK_SIZE).digest()
            shared, entry = shared_window(scope), Entry(mark, observation.tobytes())
            window = await self._store.append(shared, 0, case.watch.name, entry, campaigns.span)
            alarm = campaigns.decide(_rows(window.data, observation)) if window.added else None
            if alarm and detector.belongs(observation[None], alarm.cluster)[0]:
                await self._name_campaign(case, scope, alarm, observation)

    async def _name_campaign(
        self, case: Case, scope: str, alarm: Alarm, observation: Floats
    ) -> None:
        """Once, or releasing it would leave its copies standing."""
        self.campaigns = await self._store.campaigns()  # another worker may just have named it
        if self._in_campaign(case, observation):
            return
        # Requests that get here together choose the same id, and the store lets the first win.
        standing = sorted(each.id for each, _ in self.campaigns if each.credential == scope)
        name = hashlib.blake2b(
            " ".join([case.watch.name, scope, *standing]).encode(), digest_size=8
        )
        campaign = Stream(CAMPAIGN + name.hexdigest(), scope, False)
        if escalation := await self._raise(case, campaign, None, alarm, "strict"):
            self.campaigns = [*self.campaigns, (campaign, escalation)]

    def _in_campaign(self, case: Case, observation: Floats) -> bool:
        credential = case.record.stream.credential if case.record.stream else None
        return any(
            escalation.bundle == case.watch.name
            and campaign.credential in (EVERYONE, credential)
            and case.watch.detector.belongs(observation[None], escalation.alarm.cluster)[0]
            for campaign, escalation in self.campaigns
        )


def _rows(data: bytes, like: Floats) -> Floats:
    return np.frombuffer(data, like.dtype).reshape(-1, len(like))
