"""One fit of the whole stack with some units held out, and what it makes of the test requests."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from detector.base import Observations
from detector.catalogue import load_detector
from detector.states import Ints, States, Taps
from guards.hidden.fitting import load_guards
from guards.runner import PromptGuards, blocking
from persist3.data.sampling import build_sample
from persist3.evaluation.request_set import RequestSet, fitted_on
from persist3.fitting.bundle import fit_parts
from persist3.fitting.plan import Recipe
from persist3.fitting.text_guards import fit_readers
from service.errors import SetupError
from service.models.checks import PromptChecks
from service.models.guard_models import GuardModels
from service.pipeline.decision import Decision
from service.pipeline.offline import OfflinePipeline
from service.pipeline.rules import wording_of
from service.settings import Settings, Streams

DEFAULT, PAPER = "default", "Persist-3"

_BATCH = 512  # prompts
_BACKGROUND_ROWS = 50  # of each source


@dataclass(frozen=True, slots=True)
class Setup:
    """What all the fits of an evaluation share."""

    requests: RequestSet
    settings: Settings
    models: GuardModels
    runner: asyncio.Runner
    streams: int


class StackFit:
    """Its arrays have an entry for each request, which is filled in when `tests` gives that."""

    def __init__(self, setup: Setup, held_out: frozenset[str]) -> None:
        self.setup, self.requests, self.held_out = setup, setup.requests, held_out
        requests, settings = setup.requests, setup.settings
        fitting = fitted_on(requests.rows, held_out, requests.seed)
        rows = [requests.rows[request] for request in fitting]
        self.sample = build_sample(rows, requests.states.take(fitting), requests.seed)
        heads, self.parts = fit_parts(self.sample, settings.guards, Recipe(seed=requests.seed))
        if setup.models.readers:
            honest = [row.conversation for row in rows if not (row.attack or row.context)]
            self.parts |= setup.runner.run(fit_readers(setup.models, settings.guards, honest))
        self.detectors = {
            DEFAULT: load_detector(
                self.parts, DEFAULT, settings.streams.false_alarm_rate, settings.guards.budget
            ),
            PAPER: load_detector(self.parts, "paper"),
        }
        self._heads, self._goals = heads.heads, {row.goal for row in rows}
        self._guards = PromptGuards(settings.guards, self.parts, setup.models)
        self._fitted = load_guards(self.parts, settings.guards)
        self.off = self._guards.off
        self.guards = [name for name in settings.guards.prompt_guards() if name not in self.off]

        size = len(requests.rows)
        # A score less its threshold, so that fits can be pooled; NaN where a guard does not apply.
        self.margins = {name: np.full(size, np.nan, np.float32) for name in self.guards}
        self.blocks = {name: np.zeros(size, bool) for name in self.guards}
        self.refused = np.zeros(size, bool)
        # What a stream counts a refusal by: equal numbers are one offence, and 0 is none.
        self.offences = np.zeros(size, np.intp)
        self._offence_of: dict[object, int] = {}
        self.wordings: dict[int, int] = {}  # of the offences that have a stretch
        self._states: dict[int, States] = {}
        self._seen: dict[str, dict[int, Observations]] = {rule: {} for rule in self.detectors}

    def tests(self, unit: str, context: str = "") -> Ints:
        """A unit's requests whose goals this fit has not seen, or all of a held-out honest one."""
        tests = self._unfitted(unit, context)
        self._read(tests)
        return tests

    def prompts(self, units: Iterable[str]) -> dict[str, Ints]:
        """The tests that are no turn of a chat, for the units that have some."""
        pools = {unit: self._singles(self.tests(unit)) for unit in sorted(units)}
        return {unit: pool for unit, pool in pools.items() if len(pool)}

    @cached_property
    def background(self) -> Ints:
        """Mixed honest prompts of the kinds that were fitted on."""
        rows, by_source = self.requests.rows, dict[str, list[int]]()
        for unit in sorted(self.requests.ordinary - self.held_out):
            for request in self._singles(self._unfitted(unit)).tolist():
                by_source.setdefault(rows[request].source, []).append(request)
        kept = (sorted(own, key=lambda n: rows[n].id) for own in by_source.values())
        pool = np.array([n for own in kept for n in own[:_BACKGROUND_ROWS]], np.intp)
        self._read(pool)
        return pool

    def observations(self, rule: str, requests: Ints) -> Observations:
        return np.stack([self._seen[rule][request] for request in requests.tolist()])

    def replay(self, requests: Ints, users: Sequence[str] = ()) -> list[Decision]:
        """Through the proxy's pipeline with a fresh store, all from one user unless given."""
        # The figures are those of the default actions.
        settings = self.setup.settings.model_copy(update={"streams": Streams()})
        detector = self.detectors[DEFAULT]
        checks = PromptChecks("", "", "evaluate", detector, self._guards, Taps(()))

        async def run() -> list[Decision]:
            rows, states = self.requests.rows, self._states
            async with OfflinePipeline(settings) as pipeline:
                return [
                    await pipeline.check(checks, rows[n].conversation, states[n], user)
                    for n, user in zip(requests, users or ["user"] * len(requests), strict=True)
                ]

        return self.setup.runner.run(run())

    def _unfitted(self, unit: str, context: str = "") -> Ints:
        own = self.requests.of(unit, context)
        if unit in self.held_out and unit in self.requests.honest:
            return own
        return np.array([n for n in own if self.requests.rows[n].goal not in self._goals], np.intp)

    def _singles(self, requests: Ints) -> Ints:
        return np.array([n for n in requests if not self.requests.rows[n].turn], np.intp)

    def _read(self, requests: Ints) -> None:
        new = np.array([n for n in requests.tolist() if n not in self._states], np.intp)
        for batch in (new[start : start + _BATCH] for start in range(0, len(new), _BATCH)):
            states = self._heads.applied(self.requests.states.take(batch))
            each = batch.tolist()
            self._states |= {n: states.take(slice(at, at + 1)) for at, n in enumerate(each)}
            for rule, detector in self.detectors.items():
                self._seen[rule].update(zip(each, detector.observe(states), strict=True))
            chats = (self.requests.rows[n].conversation.messages for n in each)
            turns = np.array([sum(m.role == "user" for m in messages) for messages in chats])
            for name, guard in self._fitted.items():
                if len(own := np.flatnonzero(turns >= guard.first_turn)):
                    self.margins[name][batch[own]] = guard.margins(states.take(own))
        self.setup.runner.run(self._judge(new))

    async def _judge(self, requests: Ints) -> None:
        """By the guards as they serve. That is slow, so only where one of them may object."""
        for chat in self.requests.by_row(requests):
            closed, previous = False, 0
            for request in chat.tolist():
                margins = (self.margins[name][request] for name in self._fitted)
                offence = 0
                if self.setup.models.readers or any(margin > 0 for margin in margins):
                    offence = await self._offence(request, previous)
                self.refused[request] = closed or offence > 0
                self.offences[request] = previous = 0 if closed else offence
                closed |= "conversation" in self.blocks and self.blocks["conversation"][request]

    async def _offence(self, request: int, previous: int) -> int:
        row = self.requests.rows[request]
        verdicts = await self._guards.states(row.conversation, self._states[request])
        verdicts += await self._guards.text(row.conversation)
        for verdict in verdicts:
            if verdict.outcome == "failed":
                raise SetupError(f"The guard {verdict.guard} gave no verdict on {row.place}.")
            if verdict.guard not in self._fitted and verdict.score is not None:
                # Text guards are not refitted, so their scores pool as they are.
                self.margins[verdict.guard][request] = verdict.score
            self.blocks[verdict.guard][request] = verdict.outcome == "blocked"
        if not (blocked := blocking(verdicts)):
            return 0
        stretch = next((verdict.stretch for verdict in blocked if verdict.stretch), None)
        if previous and not stretch:
            return previous
        key = row.conversation.quote(stretch) if stretch else request
        offence = self._offence_of.setdefault(key, len(self._offence_of) + 1)
        if isinstance(key, str):
            self.wordings[offence] = wording_of(key)
        return offence
