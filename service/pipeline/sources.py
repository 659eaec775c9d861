"""The served models as a `Source` for one request: with the model's reply, or without one."""

from collections.abc import Callable

from detector.states import States
from service.backends.base import Backend, Reply, ScoredReply
from service.backends.vllm_api import states_within
from service.dialects.base import Call
from service.dialects.prompt import SUFFIX, TEXT_IN_OTHER_FORMS
from service.errors import BadRequestError, UnavailableError
from service.models.bundle import Bundle
from service.models.checks import PromptChecks
from service.models.guard_models import GuardModels
from service.models.registry import ModelRegistry
from service.models.served import ServedModel
from service.pipeline.case import Case
from service.pipeline.decision import SwitchedOff
from service.replies.relay import require_readable_reply
from service.settings import Settings


def reads(backend: Backend, bundle: Bundle, models: GuardModels, unread: str) -> bool:
    """Whether the states cover this entry of `Call.unread`, and it gets past no text guard."""
    if unread == SUFFIX:  # it is among the conversation's texts, and heads read all of those
        return backend.every_token and bundle.token_heads is not None
    return backend.reads(unread) and not (unread in TEXT_IN_OTHER_FORMS and models.need_text)


class Screening:
    """Reads the states as the operator, for a gateway that fetches the reply itself."""

    routes = False
    optional = True
    _served: ServedModel  # from `checks` on

    def __init__(self, settings: Settings, models: ModelRegistry, case: Case) -> None:
        self._settings = settings
        self._models = models
        self._case = case

    def switched_off(self, model: str, credential: Callable[[], str]) -> SwitchedOff | None:
        return self._models.switched_off(model, credential()) if self._models.any_off else None

    def checks(self, call: Call) -> PromptChecks:
        policy = self._case.policy
        self._served = self._models.require(call.model, policy.mode.lenient)
        checks = self._served.checks_for(call.conversations[0].shape, policy.name)
        for what in () if policy.settings.allow_unread else call.unread:
            if not self._covers(what):
                raise BadRequestError(
                    f"This server's guardrail cannot read {what}, so the request is not served.",
                    "unreadable_input",
                )
        require_readable_reply(call, self._models.reply_guards(policy.name), self._case.mode)
        return checks

    async def states(self, call: Call, checks: PromptChecks) -> States | None:
        served = self._served
        # Only now, so that failing open serves no blocked stream.
        self._models.require_match(call.model, served)
        try:
            states = await self._ask(call, checks)
            if states is not None and states.width != served.bundle.manifest.width:
                raise UnavailableError("states", "The states are not of the bundle's model.")
        except UnavailableError:
            served.doubt()
            raise
        return states

    def close(self) -> None:
        """The back end has stopped the model already."""

    def _covers(self, unread: str) -> bool:
        # What an address or a stored id stands for can change before the gateway's own request.
        return False

    async def _ask(self, call: Call, checks: PromptChecks) -> States | None:
        peeking = self._served.backend.peek(call, self._case.headers, checks.taps)
        if self._served.backend.embedded:  # its own deadline is a 429, which never fails open
            return await peeking
        return await states_within(self._settings.deadlines.states, peeking)


class Forwarding(Screening):
    """Sends the caller's own request, and holds the model's reply until the decision is made."""

    routes = True

    def __init__(self, settings: Settings, models: ModelRegistry, case: Case) -> None:
        super().__init__(settings, models, case)
        self.optional = settings.upstream is not None
        self.reply: Reply | None = None
        self.scored: ScoredReply | None = None  # the same, if its tokens have scores

    def close(self) -> None:
        if self.reply:
            self.reply.close()
        self.reply = self.scored = None

    def _covers(self, unread: str) -> bool:
        served, models = self._served, self._models.guard_models[self._case.policy.name]
        return reads(served.backend, served.bundle, models, unread)

    async def _ask(self, call: Call, checks: PromptChecks) -> States | None:
        case = self._case
        exchange = await self._served.backend.open(call, case.headers, checks.taps, case.id)
        self.reply, self.scored = exchange.reply, exchange.scored
        return exchange.states
