"""Takes one parsed request through the checks, and holds the model's reply until they end."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from detector.states import States
from guards.base import Verdict
from guards.conversation import Conversation
from service.backends.base import Headers, Reply
from service.backends.vllm_api import states_within
from service.dialects import with_model
from service.dialects.base import Call
from service.errors import BadRequestError, UnavailableError
from service.models.served import ServedModel
from service.offload import offload
from service.pipeline.decision import Case
from service.pipeline.identity import credential_of
from service.pipeline.record import Record
from service.replies.relay import CheckedReply
from service.runtime import Runtime
from service.store.base import Escalation

T = TypeVar("T")


class Gate:
    """One for each request. After a refusal, `record.decision` says so and there is no reply."""

    def __init__(self, runtime: Runtime, record: Record, headers: Headers) -> None:
        self.reply: Reply | None = None
        self.deciding = False  # a client that leaves now must not cost an observation or alarm
        self._runtime = runtime
        self._settings = runtime.settings
        self._record = record
        self._headers = headers
        self._case: Case | None = None
        self._reading: asyncio.Task[list[list[Verdict]]] | None = None

    async def open(self, call: Call, routed: bool = False) -> None:
        runtime, record = self._runtime, self._record
        if self._switched_off(call):
            return None
        served = runtime.model(call.model)
        case = await self._admit(served, call)
        if self._refused():
            return None
        if self._reroutes(case) and not routed:
            return await self._route(call)

        self._start_reading(case, call)
        served.require_match()  # only now, so that failing open serves no blocked stream
        opening = served.backend.open(call, self._headers, case.watch.layers, record.id)
        exchange = await self._wait_for(served, opening)
        self.reply = exchange.reply
        if exchange.states is None:  # the upstream's own error goes to the caller unchanged
            record.decision = "rejected"
            return None
        await self._decide(served, case, exchange.states)
        if self._refused():
            return self.close()
        if self._reroutes(case) and not routed:
            return await self._route(call)
        return self._check_reply(exchange.reply, call)

    def tolerates(self, error: Exception) -> bool:
        """Whether the request is served all the same. Shadow mode fails none on our account."""
        failing_open = self._settings.fail_open and isinstance(error, UnavailableError)
        return failing_open or self._settings.shadow

    async def forward(self, path: str, raw: bytes | None) -> Reply:
        """Send a request on without any check."""
        assert self._runtime.upstream
        self.reply = await self._runtime.upstream.send(path, raw, self._headers)
        return self.reply

    async def fail_open(self, path: str, raw: bytes, call: Call | None) -> None:
        """Serve without hidden states. The guards that need none still have their say."""
        await self._decide_without_states()
        if self._refused():
            return None
        if call and self._case and self._reroutes(self._case):
            raw = self._routed(call).raw
        reply = await self.forward(path, raw)
        return self._check_reply(reply, call) if call else None

    async def screen(self, call: Call) -> Escalation | None:
        """The same decision, for a gateway that fetches the reply itself."""
        if self._switched_off(call):
            return None
        served = self._runtime.model(call.model)
        # What an address or a stored id stands for can change before the gateway's own request.
        case = await self._admit(served, call, text_only=True)
        if self._record.decision != "refused":
            self._start_reading(case, call)
            try:
                served.require_match()
                peeking = served.backend.peek(call, case.watch.layers)
                deadline = self._settings.deadlines.states
                states = await self._wait_for(served, states_within(deadline, peeking))
                await self._decide(served, case, states)
            except UnavailableError as error:
                if not self.tolerates(error):
                    raise
                self._record.note(error)
                await self._decide_without_states()
        return case.standing.escalation

    def close(self) -> None:
        """Stop the model's work and the guards'."""
        if self._reading:
            self._reading.cancel()
        if self.reply:
            self.reply.close()
        if not isinstance(self.reply, CheckedReply):
            self.reply = None

    async def settle(self) -> None:
        """The checks that hold nothing back, once the client has its answer."""
        record, case = self._record, self._case
        if isinstance(self.reply, CheckedReply):
            await self.reply.settle()
            record.blocked_reply, record.replied_to = self.reply.blocked, self.reply.prompt
            record.add_verdicts(record.replied_to, self.reply.verdicts)
            if self.reply.failed and "guard" not in record.failures:
                record.failures.append("guard")
                record.decision = "unchecked" if record.decision == "served" else record.decision
            if self._settings.shadow and record.blocked_reply is not None:
                await self._count_blocked_reply(record.replied_to)
        if case and record.accepted and case.watch.screen.reads_afterwards:
            for index, conversation in enumerate(record.conversations):
                record.add_verdicts(index, await case.watch.screen.afterwards(conversation))

    async def _admit(self, served: ServedModel, call: Call, text_only: bool = False) -> Case:
        runtime, record = self._runtime, self._record
        watch = served.watch(call.conversations[0].shape)
        unread = [what for what in call.unread if text_only or not served.backend.reads(what)]
        if unread and not self._settings.allow_unread:
            raise BadRequestError(
                f"This server's guardrail cannot read {unread[0]}, so the request is not served.",
                "unreadable_input",
            )
        if runtime.reply_checks and not self._settings.shadow:
            runtime.reply_checks.admit(call)
        identity = runtime.decider.identity
        user = identity.user_of(self._headers, call)
        stream = identity.stream(credential_of(self._headers), user)
        record.conversations = call.conversations
        size, salt = len(call.raw), b""
        if call.unread:
            salt = await offload(size, lambda: hashlib.blake2b(call.raw).digest())
        self._case = await runtime.decider.admit(record, watch, stream, salt, size)
        return self._case

    def _switched_off(self, call: Call) -> bool:
        """Comes first, so that it works while the model is down and when failing open."""
        runtime, record = self._runtime, self._record
        if not runtime.controls.any_off:
            return False
        stream = runtime.decider.identity.stream(credential_of(self._headers), None)
        served = runtime.find(call.model)
        names = {call.model, served.bundle.manifest.model} if served else {call.model}
        if any(runtime.controls.is_off(name, stream.credential) for name in names):
            record.stream = stream
            record.refuse("switch")
        return self._refused()

    def _start_reading(self, case: Case, call: Call) -> None:
        if case.watch.screen.reads_text:
            # A task, because asyncio logs a bare `gather` that is cancelled as an error.
            self._reading = asyncio.create_task(_read(case.watch.screen.text, call.conversations))

    async def _wait_for(self, served: ServedModel, states: Awaitable[T]) -> T:
        started = time.perf_counter()
        try:
            return await states
        except UnavailableError:
            served.doubt()
            raise
        finally:
            self._record.spent("states", started)

    async def _decide(self, served: ServedModel, case: Case, states: States) -> None:
        if states.width != served.bundle.manifest.width:
            served.doubt()
            raise UnavailableError("states", "The states are not of the bundle's model.")
        read: Sequence[list[Verdict]] = ()
        if self._reading:
            started = time.perf_counter()
            read = await self._reading
            self._record.spent("guards", started)
        self.deciding = True
        try:
            await self._runtime.decider.decide(case, states, read)
        finally:
            self.deciding = False

    async def _decide_without_states(self) -> None:
        record, reads = self._record, []
        if self._reading and not self._reading.cancelled() and not self._settings.shadow:
            reads.append(await self._reading)
        self.close()
        if self._case and not self._settings.shadow:
            reads.append(await _read(self._case.watch.screen.second_stage, record.conversations))
        for read in reads:
            for index, verdicts in enumerate(read):
                record.add_verdicts(index, verdicts)
        outcomes = {verdict.outcome for verdict in record.verdicts}
        if "failed" in outcomes:
            record.note(UnavailableError("guard", "A guard gave no verdict."))
        record.decision = "unchecked"
        if record.cause or "blocked" in outcomes:  # shadow mode goes on after a refusal
            record.refuse(record.cause or "guard")

    def _check_reply(self, reply: Reply, call: Call) -> None:
        if checks := self._runtime.reply_checks:
            shadow = self._settings.shadow
            self.reply = checks.around(
                reply, call, self._record.id, shadow, self._count_blocked_reply
            )

    async def _count_blocked_reply(self, prompt: int) -> None:
        self._record.refuse("reply")
        if self._case and self._record.accepted:
            await self._runtime.decider.count_blocked_reply(self._case, prompt)

    def _refused(self) -> bool:
        return self._record.decision == "refused" and not self._settings.shadow

    def _reroutes(self, case: Case) -> bool:
        settings = self._settings
        return case.action == "route" and bool(settings.streams.route_to) and not settings.shadow

    def _routed(self, call: Call) -> Call:
        return with_model(call, self._settings.streams.route_to or "")

    async def _route(self, call: Call) -> None:
        self.close()
        self._record.reopen()
        await self.open(self._routed(call), routed=True)
        if self._record.decision == "served":
            self._record.decision = "routed"


async def _read(
    guards: Callable[[Conversation], Awaitable[list[Verdict]]],
    conversations: Sequence[Conversation],
) -> list[list[Verdict]]:
    return await asyncio.gather(*map(guards, conversations))
