"""Every guard that brings its own model. Those fitted on states load in `hidden/fitting.py`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Literal, NamedTuple, cast

from pydantic import SecretStr

from guards.base import GuardError
from guards.loading import Endpoint, GuardModel, Resources
from guards.replies import exchange, secrets
from guards.settings import GuardSettings
from guards.text import classifier, judge, odd_input
from guards.text.reader import TextReader

SELF_TEST_SECONDS = 60  # the first call of a model is by far its slowest


class Kind(NamedTuple):
    load: Callable[[GuardSettings, Resources], Awaitable[GuardModel]]
    # What it reads: the prompt's text before the reply leaves, that text afterwards, or replies.
    stage: Literal["text", "afterwards", "reply"]


# By the name of each one's section in `GuardSettings`.
GUARDS = {
    "secrets": Kind(secrets.load, "reply"),
    "classifier": Kind(classifier.load, "text"),
    "judge": Kind(judge.load, "text"),
    "odd_input": Kind(odd_input.load, "afterwards"),
    "exchange": Kind(exchange.load, "reply"),
}


class LoadedGuards(ABC):
    """The models of the guards that are on. Offline jobs see no replies, and load less."""

    def __init__(
        self, settings: GuardSettings, replies: bool = False, others: Sequence[LoadedGuards] = ()
    ) -> None:
        """`others` start before these and close with them, and lend the models that are alike."""
        self._others = others
        self._lent: set[str] = set()
        self.loaded = False
        self.models: dict[str, GuardModel] = {}
        self.closing = AsyncExitStack()
        self._settings = settings
        self._wanted = [
            name
            for name, kind in GUARDS.items()
            if getattr(settings, name).enabled and (replies or kind.stage != "reply")
        ]
        # Whether text that a request carries in another form would get past a guard.
        self.need_text = any(GUARDS[name].stage == "text" for name in self._wanted)

    @abstractmethod
    def connect(self, root: str, key: SecretStr | None) -> Endpoint: ...

    @property
    def readers(self) -> dict[str, TextReader]:
        scorers = ((name, model.scorer) for name, model in self.models.items())
        return {name: scorer for name, scorer in scorers if isinstance(scorer, TextReader)}

    @property
    def surprise(self) -> odd_input.SurpriseModel | None:
        model = self.models.get("odd_input")
        return cast(odd_input.SurpriseModel, model.scorer) if model else None

    async def start(self) -> None:
        """Load what is not loaded yet, and test it. After a `GuardError`, call it again later."""
        await self.load()
        for name, model in self.models.items():
            try:
                if model.self_test and name not in self._lent:
                    await asyncio.wait_for(model.self_test(), SELF_TEST_SECONDS)
            except (GuardError, TimeoutError) as error:
                why = str(error) or f"no answer in {SELF_TEST_SECONDS} s"
                raise GuardError(f"The guard {name} fails its self-test: {why}") from None

    async def load(self) -> None:
        for name in self._wanted:
            if name in self.models:
                continue
            alike = (each for each in self._others if each._recipe(name) == self._recipe(name))
            if lender := next((each for each in alike if name in each.models), None):
                self._lent.add(name)
                self.models[name] = lender.models[name]
            else:
                self.models[name] = await GUARDS[name].load(self._settings, self)
        self.loaded = True

    async def close(self) -> None:
        await self.closing.aclose()

    def _recipe(self, name: str) -> object:
        """All that a guard's model is loaded from. The runner applies the other settings."""
        section = getattr(self._settings, name)
        trusted = self._settings.trusted if GUARDS[name].stage == "text" else None
        return section.model_dump(exclude={"action", "deadline", "share", "cascade"}), trusted
