"""A caller's stream: its window of evidence, its refusals, and the escalation that they lead to."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detector.base import Alarm, Observations
from service.errors import UnavailableError
from service.models.checks import PromptChecks
from service.pipeline import rules
from service.pipeline.case import Case, PromptFacts
from service.pipeline.identity import Identity
from service.store.base import Action, Entry, Escalation, Stream, StreamStore, severity
from service.store.engine import DAY


class StreamTracker:
    def __init__(self, store: StreamStore, identity: Identity) -> None:
        self._store = store
        self._identity = identity

    async def admit(self, case: Case, streams: Sequence[Stream]) -> None:
        """Refuse what can be refused before the model does any work. See `streams_of`."""
        case.stream, started = streams[0], time.perf_counter()
        try:
            case.stream, case.standing = await self._store.standing(streams[0])
            for other in streams[1:]:
                await self._hold_to(case, other)
        except UnavailableError as error:
            return case.tolerate(error)
        finally:
            case.spent("store", started)
        case.tracked = True
        if case.action == "block":
            case.refuse("escalation")
        elif not all(case.standing.closed.isdisjoint(prompt.chain) for prompt in case.prompts):
            case.refuse("conversation")
        return None

    async def observe(self, case: Case, prompt: PromptFacts, observation: Observations) -> bool:
        """Add a prompt to the stream, and raise any alarm. Returns whether it took a place."""
        (stream, checks), epoch = tracked(case), case.standing.epoch
        conversation, mark, detector = prompt.conversation, prompt.chain[-1], checks.detector
        blocked = prompt.own_offences()
        previous = rules.previous_request(conversation, prompt.chain)
        quiet = not blocked and rules.is_quiet_step(conversation, detector, observation)
        entry = Entry(mark, observation.tobytes(), previous if quiet else None)

        started = time.perf_counter()
        window = await self._store.append(stream, epoch, checks.window, entry, detector.span)
        started = case.spent("store", started)
        case.standing = window.standing
        if window.standing.epoch != epoch:  # released while this request was in flight
            case.tracked = False
            return False
        # A retry is judged too: its first try may have died between the append and the alarm.
        case.window, case.window_total = rows(window.data, observation), window.total
        prompt.reading = detector.decide(case.window)
        prompt.fresh |= window.added
        case.spent("detector", started)

        if prompt.reading.alarm:
            await self._escalate(case, prompt, prompt.reading.alarm)
        if any(verdict.guard == "conversation" for verdict in blocked):
            await self._store.close_conversation(stream, epoch, mark)
        if stretch := next((verdict.stretch for verdict in blocked if verdict.stretch), None):
            # A template or a history comes with every request, and is one offence however often.
            quote = conversation.quote(stretch)
            wording = rules.wording_of(quote)
            await self.count_refusal(case, prompt, self._identity.mark(quote), wording=wording)
        elif blocked:
            # A refused turn stays in the chat's history, so going on with it is no new offence.
            await self.count_refusal(case, prompt, mark, previous)
        return window.added

    def enforce(self, case: Case, checks: PromptChecks, observation: Observations) -> None:
        # An escalation outlives the settings under which it was raised.
        route_to = case.routable and case.policy.settings.streams.route_to
        nowhere = case.action == "route" and not route_to
        strict = case.action == "strict" or nowhere
        if case.action == "block" or (strict and checks.detector.harmful(observation[None])[0]):
            case.refuse("escalation")

    async def count_refusal(
        self,
        case: Case,
        prompt: PromptFacts,
        mark: bytes,
        follows: bytes | None = None,
        wording: int = 0,
    ) -> None:
        stream, checks = tracked(case)
        entry = Entry(mark, rules.Refusal(case.window_total, wording).pack(), follows)
        name, epoch = f"{checks.window}-refusals", case.standing.epoch
        window = await self._store.append(stream, epoch, name, entry, rules.REFUSALS_AMONG)
        if alarm := rules.repeated_refusals(rules.Refusal.unpack(window.data)):
            fits = {} if case.window is None else checks.detector.sources(case.window)
            alarm = replace(alarm, nearest=next(iter(fits), ""), sources=fits)
            await self._escalate(case, prompt, alarm)

    async def raise_alarm(
        self,
        case: Case,
        prompt: PromptFacts,
        stream: Stream,
        epoch: int | None,
        alarm: Alarm,
        action: Action,
    ) -> Escalation | None:
        """Returns the escalation that stands, which may be another request's."""
        now, days, (_, checks) = (
            time.time(),
            case.policy.settings.streams.escalation_days,
            tracked(case),
        )
        expires = now + days * DAY if days else None
        escalation = Escalation(alarm, action, now, case.id, checks.model, checks.bundle, expires)
        standing = await self._store.escalate(stream, epoch, escalation)
        if standing == escalation:
            prompt.raised.append((stream, escalation))
        return standing

    async def _hold_to(self, case: Case, other: Stream) -> None:
        """Adding an id to a request sheds no escalation."""
        stream, standing = await self._store.standing(other)
        escalation = standing.escalation
        if stream != other or not escalation or severity(escalation) <= severity(case.escalation):
            return
        if stream.personal:
            case.stream, case.standing = stream, standing
        elif escalation.alarm.reason == "operator":  # an alarm says nothing of the key's users
            case.imposed = escalation

    async def _escalate(self, case: Case, prompt: PromptFacts, alarm: Alarm) -> None:
        (stream, _), standing = tracked(case), case.standing
        action = rules.action_for(alarm, stream, case.policy.settings.streams)
        if standing.escalation is None or standing.escalation.yields_to(action):
            escalation = await self.raise_alarm(case, prompt, stream, standing.epoch, alarm, action)
            case.standing = replace(standing, escalation=escalation)


def tracked(case: Case) -> tuple[Stream, PromptChecks]:
    assert case.stream
    assert case.checks
    return case.stream, case.checks


def rows(data: bytes, like: Observations) -> Observations:
    return np.frombuffer(data, like.dtype).reshape(-1, len(like))
