"""Runs the prompt guards of one bundle, and applies their actions and deadlines."""

import asyncio
import logging
import math
from time import perf_counter

from detector.states import States
from guards.base import Guard, GuardError, Outcome, Subject, Verdict
from guards.conversation import Conversation
from guards.hidden.enrolled import Enrolled
from guards.hidden.fitting import Parts, load_guards, part_name, why_off
from guards.options import Action, GuardBase
from guards.settings import GuardSettings, TextGuardSettings
from guards.text.odd_input import OddInput
from guards.text.reader import TextGuard
from service.models.guard_models import GuardModels

log = logging.getLogger(__name__)

ODD_INPUTS_AT_ONCE = 8
_OUTCOMES: dict[Action, Outcome] = {"flag": "flagged", "block": "blocked"}


async def judge(guard: Guard, settings: GuardBase, subject: Subject) -> Verdict:
    """Never raises for a guard's fault."""
    return await _verdict(guard, subject, settings.action, settings.deadline)


class Screen:
    """Without `models` it runs the hidden-state guards alone."""

    def __init__(
        self, settings: GuardSettings, parts: Parts, models: GuardModels | None = None
    ) -> None:
        if models and not models.loaded:
            raise RuntimeError("GuardModels.load() comes first, or its guards would be left out")
        self.off = why_off(parts, settings)
        options = settings.prompt_guards()
        fitted = load_guards(parts, settings)
        self.layers = tuple(sorted({layer for guard in fitted.values() for layer in guard.layers}))
        self._fitted: list[tuple[Guard, Action]] = [
            (guard, options[name].action if name in options else "block")
            for name, guard in fitted.items()
        ]
        taught = [guard.scorer for guard in fitted.values()]
        self._enrolled = next((scorer for scorer in taught if isinstance(scorer, Enrolled)), None)

        self._first: list[tuple[Guard, TextGuardSettings]] = []
        self._second: list[tuple[Guard, TextGuardSettings]] = []
        for name, reader in models.readers.items() if models else ():
            if isinstance(chosen := options.get(name), TextGuardSettings):
                threshold = chosen.threshold
                if threshold is None:
                    threshold = _calibrated(parts, name, reader.model.identity, reader.model.preset)
                # With no probe to pass requests on, a second stage reads them all.
                stage = self._second if chosen.cascade and "probe" in fitted else self._first
                stage.append((TextGuard(name, reader, threshold), chosen))
        self._gate = parts[part_name("probe")].meta["gate"] if self._second else math.inf
        self.reads_text = bool(self._first)

        self._odd_input = None
        if models and models.surprise and "odd_input" not in self.off:
            thresholds = parts[part_name("odd_input")].meta["thresholds"]
            self._odd_input = OddInput(models.surprise, tuple(thresholds))
        self._odd_deadline = settings.odd_input.deadline
        self._odd_places = asyncio.Semaphore(ODD_INPUTS_AT_ONCE)
        self.reads_afterwards = self._odd_input is not None

    async def text(self, conversation: Conversation) -> list[Verdict]:
        """The checks that can run while the model works."""
        return await _together(self._first, Subject(conversation))

    async def second_stage(self, conversation: Conversation) -> list[Verdict]:
        """For a request without states, which the probe cannot pass on."""
        return await _together(self._second, Subject(conversation))

    def excuses(self, states: States) -> bool:
        """Whether this prompt is of a kind that the operator has marked honest."""
        return self._enrolled is not None and bool(self._enrolled.excuses(states)[0])

    async def states(self, conversation: Conversation, states: States) -> list[Verdict]:
        """The hidden-state guards, and then any second stage."""
        if self.excuses(states):
            return [Verdict(guard.name, "skipped") for guard, _ in (*self._fitted, *self._second)]
        subject = Subject(conversation, states)
        # These are a fraction of a millisecond of arithmetic, which no deadline could interrupt.
        verdicts = [await _verdict(guard, subject, action, None) for guard, action in self._fitted]
        if not self._second:
            return verdicts
        probe = next(verdict.score for verdict in verdicts if verdict.guard == "probe")
        refused = any(verdict.outcome == "blocked" for verdict in verdicts)
        if refused or (probe is not None and probe <= self._gate):
            return verdicts + [Verdict(guard.name, "skipped") for guard, _ in self._second]
        return verdicts + await _together(self._second, subject)

    async def afterwards(self, conversation: Conversation) -> list[Verdict]:
        """The checks that only flag, for when the reply has gone. Under load they are skipped."""
        if self._odd_input is None:
            return []
        if self._odd_places.locked():
            return [Verdict(self._odd_input.name, "skipped")]
        async with self._odd_places:
            subject = Subject(conversation)
            return [await _verdict(self._odd_input, subject, "flag", self._odd_deadline)]


def _calibrated(parts: Parts, name: str, identity: str, preset: float) -> float:
    part = parts.get(part_name(name))
    return part.meta["threshold"] if part and part.meta.get("model") == identity else preset


async def _together(
    guards: list[tuple[Guard, TextGuardSettings]], subject: Subject
) -> list[Verdict]:
    return list(await asyncio.gather(*(judge(*guard, subject) for guard in guards)))


async def _verdict(
    guard: Guard, subject: Subject, action: Action, deadline: float | None
) -> Verdict:
    started = perf_counter()
    try:
        check = guard.check(subject)
        finding = await (check if deadline is None else asyncio.wait_for(check, deadline))
    except Exception as error:
        # The message of any other error may quote the prompt.
        why = error if isinstance(error, GuardError) else type(error).__name__
        log.warning("The guard %s failed: %s", guard.name, why)
        return Verdict(guard.name, "failed", None, perf_counter() - started)
    if finding is None:
        return Verdict(guard.name, "skipped", None, perf_counter() - started)
    outcome = _OUTCOMES[action] if finding.hit else "passed"
    return Verdict(guard.name, outcome, finding.score, perf_counter() - started)
