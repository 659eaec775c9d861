"""The models behind the text guards. They are slow to load, so they outlive any one bundle."""

import asyncio
from contextlib import AsyncExitStack

from pydantic import SecretStr

from guards.base import Guard, GuardError
from guards.settings import GuardSettings, TextGuardSettings
from guards.text.classifier import Classifier
from guards.text.judge import Judge, ReplyJudge
from guards.text.odd_input import SurpriseModel, try_out
from guards.text.pretrained import LoadError
from guards.text.reader import TextModel, TextReader
from service.backends.surprise import LocalSurprise, VllmSurprise
from service.errors import SetupError
from service.http.endpoint import JsonEndpoint

SELF_TEST_SECONDS = 60  # the first call of a model is by far its slowest


class GuardModels:
    def __init__(self, settings: GuardSettings) -> None:
        self.loaded = False
        self.readers: dict[str, TextReader] = {}
        self.reply_guards: list[Guard] = []
        self.surprise: SurpriseModel | None = None
        self._settings = settings
        self._trusted = frozenset(text.strip() for text in settings.trusted_system_prompts)
        self._open = AsyncExitStack()

    async def start(self) -> None:
        """Load what is not loaded yet, and test it. After a `GuardError`, call it again later."""
        await self.load()
        tests = {name: reader.self_test for name, reader in self.readers.items()}
        if surprise := self.surprise:
            tests["odd_input"] = lambda: try_out(surprise)
        for name, test in tests.items():
            try:
                await asyncio.wait_for(test(), SELF_TEST_SECONDS)
            except (GuardError, TimeoutError) as error:
                why = str(error) or f"no answer in {SELF_TEST_SECONDS} s"
                raise GuardError(f"The guard {name} fails its self-test: {why}") from None

    async def load(self) -> None:
        try:
            await self._load()
        except LoadError as error:
            raise SetupError(str(error)) from error
        self.loaded = True

    async def close(self) -> None:
        await self._open.aclose()

    async def _load(self) -> None:
        settings = self._settings
        if settings.classifier.enabled and "classifier" not in self.readers:
            classifier = await asyncio.to_thread(Classifier, settings.classifier)
            self._open.callback(classifier.pretrained.close)
            self._add_reader("classifier", classifier, settings.classifier)
        if settings.judge.enabled and settings.judge.url and "judge" not in self.readers:
            self._add_judge(self._connect(settings.judge.url, settings.judge.key))
        odd = settings.odd_input
        if odd.enabled and not self.surprise:
            if odd.url:
                self.surprise = VllmSurprise(self._connect(odd.url, odd.key), odd.model)
            else:
                self.surprise = local = await asyncio.to_thread(LocalSurprise, odd.model)
                self._open.callback(local.pretrained.close)

    def _add_judge(self, endpoint: JsonEndpoint) -> None:
        options = self._settings.judge
        judge = Judge(options, endpoint)
        self._add_reader("judge", judge, options)
        threshold = judge.preset if options.threshold is None else options.threshold
        self.reply_guards += [
            ReplyJudge(judge, self.readers["judge"], threshold, self._trusted, check == "exchange")
            for check in ("reply", "exchange")
            if check in options.checks
        ]

    def _add_reader(self, name: str, model: TextModel, options: TextGuardSettings) -> None:
        entries = self._settings.cached_messages
        self.readers[name] = TextReader(model, options, self._trusted, entries)

    def _connect(self, root: str, key: SecretStr | None) -> JsonEndpoint:
        endpoint = JsonEndpoint(root, key)
        self._open.push_async_callback(endpoint.server.close)
        return endpoint
