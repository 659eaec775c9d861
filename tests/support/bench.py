"""The pipeline in this process, on the invented model and a store in memory."""

from dataclasses import replace

from guards.conversation import Conversation
from service.dialects import CHAT
from service.dialects.base import Call
from service.models.bundle import Bundle
from service.models.checks import open_checks
from service.pipeline.check import Pipeline
from service.pipeline.offline import Known
from service.settings import Settings
from service.store import memory_store
from tests.support.invented import states_of

FLAG_ONLY = {"mtk": {"action": "flag"}, "probe": {"action": "flag"}}


class Bench:
    """One worker. Benches that are given the same `store` are the workers of one deployment."""

    def __init__(self, bundle, store=None, **settings):
        self.settings = Settings(**settings)
        self.store = store or memory_store(self.settings.streams)
        self.pipeline = Pipeline(self.settings, self.store)
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.load(bundle)
        self.checks = open_checks(self.bundle, self.settings)["chat"]
        self._started = False

    async def begin(self, key=b"key"):
        if not self._started:
            await self.pipeline.refresh()
            self._started = True
        return self.pipeline.begin([(b"x-api-key", key)])

    async def send(self, prompt, user="user", key=b"key", case=None, source=Known):
        """`prompt` is text, a conversation, a list of those, or a parsed call."""
        call = prompt
        if not isinstance(prompt, Call):
            prompts = prompt if isinstance(prompt, list) else [prompt]
            chats = tuple(Conversation.of(p) if isinstance(p, str) else p for p in prompts)
            call = Call(CHAT, {}, b"", "", False, chats, None)
        known = source(self.checks, states_of(call.conversations))
        case = case or await self.begin(key)
        return await self.pipeline.check(replace(call, user=user), case, known)
