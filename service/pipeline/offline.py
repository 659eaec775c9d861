"""The proxy's own decision for prompts whose states are known already, over a store in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from detector.states import States
from guards.conversation import Conversation
from service.dialects import CHAT
from service.dialects.base import Call
from service.models.checks import PromptChecks
from service.pipeline.check import Pipeline
from service.pipeline.decision import Decision
from service.settings import Settings
from service.store import memory_store


@dataclass(frozen=True, slots=True)
class Known:
    """A `Source` that has its answers from the start."""

    known_checks: PromptChecks
    known_states: States
    routes = False
    optional = False

    def switched_off(self, model: str, credential: Callable[[], str]) -> None:
        return None

    def checks(self, call: Call) -> PromptChecks:
        return self.known_checks

    async def states(self, call: Call, checks: PromptChecks) -> States:
        return self.known_states

    def close(self) -> None:
        pass


class OfflinePipeline:
    """Use it in `async with`. It always enforces, and raises if a guard fails."""

    def __init__(self, settings: Settings) -> None:
        streams = settings.streams.model_copy(update={"id_header": None, "id_field": None})
        settings = settings.model_copy(
            update={"shadow": False, "fail_open": False, "streams": streams, "policies": {}}
        )
        self.store = memory_store(streams)
        self.pipeline = Pipeline(settings, self.store)

    async def __aenter__(self) -> Self:
        await self.pipeline.refresh()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.store.close()

    async def check(
        self,
        checks: PromptChecks,
        conversation: Conversation,
        states: States,
        user: str | None,
        key: bytes = b"key",
    ) -> Decision:
        """The user None is the key's shared stream."""
        call = Call(CHAT, {}, b"", checks.model, False, (conversation,), user)
        case = self.pipeline.begin([(b"x-api-key", key)])
        return await self.pipeline.check(call, case, Known(checks, states))
