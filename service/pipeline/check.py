"""The one path from a request to its decision: for the proxy, gateways and offline jobs."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Protocol

import orjson

from detector.base import Observations
from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from guards.runner import ActiveGuard, blocking, offences
from guards.trusted import without_trusted_scores
from service.dialects import parse_call, with_model
from service.dialects.base import Call, Dialect
from service.dialects.reply_text import Pieces
from service.dialects.size import parsed_size
from service.errors import BadRequestError, UnavailableError
from service.http.headers import Headers
from service.models.checks import PromptChecks
from service.offload import LARGE, offload
from service.pipeline.campaigns import CampaignTracker
from service.pipeline.case import Case, PromptFacts
from service.pipeline.decision import Decision, SwitchedOff
from service.pipeline.identity import Identity, credential_of
from service.pipeline.mode import ENFORCING
from service.pipeline.policies import Policies, Policy
from service.pipeline.streams import StreamTracker
from service.replies.inspection import Inspection
from service.replies.relay import CheckedReply
from service.settings import Settings
from service.store import Store

Verdicts = Sequence[Sequence[Verdict]]  # for each prompt of a call


class Source(Protocol):
    """Where one request's checks and hidden states come from."""

    @property
    def routes(self) -> bool:
        """Whether it can send a call to another model."""

    @property
    def optional(self) -> bool:
        """Whether the call could be answered without it, as failing open needs."""

    def switched_off(self, model: str, credential: Callable[[], str]) -> SwitchedOff | None: ...

    def checks(self, call: Call) -> PromptChecks:
        """Raises `BadRequestError` for a call that cannot be checked."""

    async def states(self, call: Call, checks: PromptChecks) -> States | None:
        """None if the upstream turned the call down."""

    def close(self) -> None:
        """Stop the model's work."""


class Pipeline:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.policies = Policies(settings)
        # Until `refresh` has brought the store's key, only the guards decide.
        self.identity = Identity(os.urandom(32), settings)
        self._keyed = False
        self._parsing = asyncio.Lock()
        self._settings = settings
        self._store = store
        # By `Mode.shadow`: what is only tried must not touch what is enforced.
        self._streams: dict[bool, StreamTracker] = {}
        self._campaigns: dict[bool, CampaignTracker] = {}
        for shadow in {policy.mode.shadow for policy in self.policies.all}:
            own = store.modes[shadow != settings.shadow]
            self._streams[shadow] = StreamTracker(own, self.identity)
            self._campaigns[shadow] = CampaignTracker(own, self._streams[shadow])

    async def refresh(self) -> None:
        """Take up what other workers have stored. Call it about once a second."""
        # Asked each time: a store that lost its data gets the key back from us, or else has a new
        # one from another replica, and all must name a stream alike.
        self.identity.secret, self._keyed = await self._store.secret(), True
        for campaigns in self._campaigns.values():
            await campaigns.refresh()

    def begin(
        self,
        headers: Headers,
        hold: Callable[[int], None] = lambda _: None,
        policy: Policy | None = None,
    ) -> Case:
        """`policy` is for a gateway that has looked it up by other means than the key."""
        policy = policy or self.policies.of_request(headers)
        return Case(policy, policy.mode, headers, hold)

    async def check_body(
        self, dialect: Dialect, raw: bytes, case: Case, source: Source
    ) -> Decision:
        """Parse a request off the event loop, and `check` it."""

        def parse() -> tuple[Call, int]:
            limits, allow_unread = self._settings.limits, case.policy.settings.allow_unread
            call = parse_call(dialect, raw, limits, case.mode.enforcing, allow_unread)
            return call, parsed_size(call)

        started = time.perf_counter()
        try:
            # In turn, so that at most one large body is in memory without being counted in full.
            async with self._parsing if len(raw) > LARGE else nullcontext():
                call, size = await offload(len(raw), parse)
                case.hold(size)
        except Exception as error:
            if not _fails_open(case, source, error):
                raise
            if case.mode.obeys_switches and not case.mode.enforcing:
                self.check_switches(await offload(len(raw), lambda: _model_in(raw)), case, source)
                if case.refuses:  # and without a call, there is no form to refuse it in
                    raise
            return await self._fail_open(case, source, error)
        case.spent("parse", started)
        return await self.check(call, case, source)

    async def check(self, call: Call, case: Case, source: Source) -> Decision:
        """Raises `BadRequestError` or `UnavailableError`, unless the mode tolerates that."""
        case.prompts = [PromptFacts(conversation) for conversation in call.conversations]
        try:
            await self._check(call, case, source)
            if not case.refuses and (model := self._route(case, source)):
                source.close()
                case.routed = True
                await self._check(with_model(call, model), case, source)
        except Exception as error:
            if not _fails_open(case, source, error):
                raise
            return await self._fail_open(case, source, error)
        return self._finish(case, source)

    def check_switches(self, model: str, case: Case, source: Source) -> None:
        """Needs neither the store nor the model, so it holds whatever is down."""

        def credential() -> str:
            case.stream = self._naming(case).stream(credential_of(case.headers), None)
            return case.stream.credential

        case.switched_off = source.switched_off(model, credential)
        if case.switched_off:
            case.refuse("switch")
            if case.mode.obeys_switches:
                case.mode = ENFORCING

    async def check_reply(
        self, call: Call, case: Case, guards: Sequence[ActiveGuard], pieces: Pieces
    ) -> None:
        """A reply that a gateway fetched. Without its prompt's states, it counts in no stream."""
        case.stream = self._naming(case).streams_of(case.headers, call)[0]
        inspection = Inspection(guards, case.policy.settings.guards.reply_window, call)
        inspection.feed(pieces, 0)
        inspection.end()
        await inspection.judge(stop_at_failure=False)
        case.prompts = [PromptFacts(call.conversations[0], verdicts=inspection.verdicts)]
        if inspection.blocked is not None:
            case.refuse("reply")
        failed = {verdict.guard for verdict in inspection.verdicts if verdict.outcome == "failed"}
        if any(each.blocks and each.guard.name in failed for each in guards):
            case.tolerate(_no_verdict())
        elif failed:
            case.note(_no_verdict())
        case.finished = True

    async def count_blocked_reply(self, case: Case, index: int) -> None:
        case.refuse("reply")
        if case.tracked and case.states is not None and not case.prompts[index].planted:
            # A list is a retry only if all of it is. Asking again in a chat is another attempt.
            mark = self.identity.mark("".join(prompt.chain[-1].hex() for prompt in case.prompts))
            try:
                await self._streams[case.mode.shadow].count_refusal(case, case.prompts[index], mark)
            except UnavailableError as error:
                case.tolerate(error)

    async def settle(self, case: Case, reply: CheckedReply | None) -> None:
        """The checks that hold nothing back, once the client has its answer."""
        if reply:
            await reply.settle()
            prompt = case.prompts[reply.prompt]
            prompt.blocked_reply = reply.blocked
            prompt.verdicts += reply.verdicts
            if reply.failed:
                case.note(_no_verdict())
            if reply.blocked is not None and not case.mode.enforcing:
                await self.count_blocked_reply(case, reply.prompt)
        if case.checks and case.checks.guards.reads_afterwards and case.states is not None:
            for prompt in case.prompts:
                prompt.verdicts += await case.checks.guards.afterwards(prompt.conversation)

    async def _check(self, call: Call, case: Case, source: Source) -> None:
        case.call = call
        self.check_switches(call.model, case, source)
        if case.refuses:
            with suppress(BadRequestError):  # the refusal stands, and is recorded under the key
                case.stream = self._naming(case).streams_of(case.headers, call)[0]
            return
        if not case.mode.checking:
            case.skipped_checks = True
            if self._keyed:  # so that the console can say of the key that its policy is off
                case.stream = self._naming(case).stream(credential_of(case.headers), None)
            if not source.optional:  # it also writes the reply
                await source.states(call, source.checks(call))
            return
        case.checks = checks = source.checks(call)
        await self._admit(call, case)
        if case.refuses or self._route(case, source):
            return

        reading = None
        if checks.guards.reads_text:
            # A task, because asyncio logs a bare `gather` that is cancelled as an error.
            reading = asyncio.create_task(_read(checks.guards.text, case))
        try:
            states = await self._wait_for_states(call, case, source, reading)
            if states is None:
                case.ended = "rejected"  # the upstream's own error goes to the caller
                return
            if reading:
                started = time.perf_counter()
                _add(case, await reading)
                case.spent("guards", started)
        finally:
            if reading:
                reading.cancel()

        case.states, case.writing = states, True
        try:
            for index, prompt in enumerate(case.prompts):
                own = states if len(states) == 1 else states.take(slice(index, index + 1))
                await self._judge(case, checks, prompt, own)
        finally:
            case.writing = False
        if _any_failed(case):
            case.tolerate(_no_verdict())

    def _naming(self, case: Case) -> Identity:
        """Each application has its own place for an end user's id."""
        return Identity(self.identity.secret, case.policy.settings)

    async def _admit(self, call: Call, case: Case) -> None:
        identity, case.tracked = self._naming(case), False
        streams = identity.streams_of(case.headers, call)
        if not self._keyed:  # no other worker knows the stream by this name
            return case.tolerate(UnavailableError("store", "The store has not answered yet."))

        def name_conversations() -> None:
            for prompt in case.prompts:
                prompt.chain = identity.chain(prompt.conversation, call.unread_digests)

        await offload(len(call.raw), name_conversations)
        return await self._streams[case.mode.shadow].admit(case, streams)

    async def _wait_for_states(
        self, call: Call, case: Case, source: Source, reading: Awaitable[Verdicts] | None
    ) -> States | None:
        assert case.checks
        started = time.perf_counter()
        try:
            return await source.states(call, case.checks)
        except Exception as error:
            if reading and case.mode.enforcing and _fails_open(case, source, error):
                _add(case, await reading)
            raise
        finally:
            case.spent("states", started)

    async def _judge(
        self, case: Case, checks: PromptChecks, prompt: PromptFacts, states: States
    ) -> None:
        started = time.perf_counter()
        streams, campaigns = self._streams[case.mode.shadow], self._campaigns[case.mode.shadow]
        states = without_trusted_scores(prompt.conversation, states, checks.guards.trusted)
        prompt.verdicts[:0] = await checks.guards.states(prompt.conversation, states)
        if blocking(prompt.verdicts):
            case.refuse("guard")
        started = case.spent("guards", started)
        if blocking(prompt.verdicts) and not offences(prompt.verdicts):
            return  # it reaches no model, and says nothing against its caller
        observation = checks.detector.observe(states)[0]
        own: Observations | None = observation
        if prompt.planted:  # the caller is its victim, so only their own words are evidence
            rest = prompt.own_states(states)
            own = None if rest is None else checks.detector.observe(rest)[0]
        case.spent("detector", started)
        try:
            if case.tracked and own is not None and await streams.observe(case, prompt, own):
                await campaigns.observe(case, prompt, own)
        except UnavailableError as error:
            case.tolerate(error)
        try:
            await campaigns.enforce(case, checks, observation)
        except UnavailableError as error:
            case.note(error)  # the refusal is made, and only its renewal was lost
        streams.enforce(case, checks, observation)

    async def _fail_open(self, case: Case, source: Source, error: Exception) -> Decision:
        """Decide without hidden states. The guards that need none have their say."""
        case.note(error)
        case.skipped_checks = True
        source.close()
        if case.checks and case.mode.enforcing:  # shadow mode makes nobody wait for it
            _add(case, await _read(case.checks.guards.second_stage, case))
        if _any_failed(case):
            case.note(_no_verdict())
        if any(blocking(prompt.verdicts) for prompt in case.prompts):
            case.refuse("guard")
        return self._finish(case, source)

    def _finish(self, case: Case, source: Source) -> Decision:
        case.finished = True
        if case.refuses:
            source.close()
        return case.decision()

    def _route(self, case: Case, source: Source) -> str | None:
        """The model that the call has yet to be sent to, if its stream is routed."""
        due = case.action == "route" and source.routes and case.mode.enforcing and not case.routed
        return case.policy.settings.streams.route_to if due else None


def _fails_open(case: Case, source: Source, error: Exception) -> bool:
    return source.optional and case.mode.tolerates(error)


def _model_in(raw: bytes) -> str:
    """As far as it can be told, in a request that did not parse."""
    with suppress(ValueError, LookupError, TypeError):
        return str(orjson.loads(raw)["model"])
    return ""


async def _read(guards: Callable[[Conversation], Awaitable[list[Verdict]]], case: Case) -> Verdicts:
    return await asyncio.gather(*(guards(prompt.conversation) for prompt in case.prompts))


def _add(case: Case, verdicts: Verdicts) -> None:
    for prompt, own in zip(case.prompts, verdicts, strict=True):
        prompt.verdicts += own


def _any_failed(case: Case) -> bool:
    return any(each.outcome == "failed" for prompt in case.prompts for each in prompt.verdicts)


def _no_verdict() -> UnavailableError:
    return UnavailableError("guard", "A guard gave no verdict.")
