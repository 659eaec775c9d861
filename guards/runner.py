"""Runs guards. This is the only place that applies a guard's action and deadline."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter

from detector.heads.heads import REPLY, Heads
from detector.states import States
from guards.base import Finding, Guard, GuardError, Outcome, Subject, Verdict
from guards.catalogue import GUARDS, LoadedGuards
from guards.conversation import Conversation
from guards.hidden.fitting import SCOPES, Parts, load_guards, part_name, why_off
from guards.options import Action
from guards.replies.harm import ReplyHarm
from guards.settings import GuardSettings

log = logging.getLogger(__name__)

AFTERWARDS_AT_ONCE = 8
NO_OFFENCE = frozenset(SCOPES)


@dataclass(frozen=True, slots=True)
class ActiveGuard:
    """A guard, with what the operator wants done when it finds something."""

    guard: Guard
    action: Action = "block"
    deadline: float | None = None  # none for arithmetic, which no deadline could interrupt

    @classmethod
    def of(cls, guard: Guard, section: object) -> ActiveGuard:
        """`section` is the guard's settings, if it has any."""
        return cls(guard, getattr(section, "action", "block"), getattr(section, "deadline", None))

    @property
    def blocks(self) -> bool:
        return self.action == "block"

    async def run(self, subject: Subject) -> Verdict:
        """Never raises for a guard's fault."""
        started = perf_counter()
        try:
            check = self.guard.check(subject)
            finding = await (asyncio.wait_for(check, self.deadline) if self.deadline else check)
        except Exception as error:
            # The message of any other error may quote the prompt.
            why = error if isinstance(error, GuardError) else type(error).__name__
            log.warning("The guard %s failed: %s", self.guard.name, why)
            return Verdict(self.guard.name, "failed", None, perf_counter() - started)
        return self.verdict(finding, perf_counter() - started)

    def verdict(self, finding: Finding | None, seconds: float = 0.0) -> Verdict:
        name = self.guard.name
        if finding is None:
            return Verdict(name, "skipped", None, seconds)
        outcome: Outcome = "passed" if not finding.hit else "blocked" if self.blocks else "flagged"
        # A NumPy number could not be written to a log or a record.
        score = float(finding.score)
        threshold = None if finding.threshold is None else float(finding.threshold)
        return Verdict(name, outcome, score, seconds, threshold, finding.head, finding.stretch)


def blocking(verdicts: Iterable[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if verdict.outcome == "blocked"]


def offences(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """The refusals that count against the caller."""
    return [verdict for verdict in blocking(verdicts) if verdict.guard not in NO_OFFENCE]


def reply_guards(settings: GuardSettings, loaded: LoadedGuards) -> list[ActiveGuard]:
    return [
        ActiveGuard.of(guard, getattr(settings, name))
        for name, model in loaded.models.items()
        for guard in model.for_replies
    ]


def halting_guard(settings: GuardSettings, heads: Heads | None) -> ActiveGuard | None:
    if not (settings.reply.enabled and heads and (columns := heads.columns(REPLY))):
        return None
    threshold = heads.heads[columns[0]].threshold(settings.reply.rate)
    return ActiveGuard.of(ReplyHarm(columns[0], threshold), settings.reply)


class PromptGuards:
    """The guards of one bundle, by stage. Without `loaded`, only those that read states."""

    def __init__(
        self, settings: GuardSettings, parts: Parts, loaded: LoadedGuards | None = None
    ) -> None:
        if loaded and not loaded.loaded:
            raise RuntimeError("The guards' load() comes first, or they would be left out")
        self.trusted = settings.trusted
        self.off = why_off(parts, settings)
        fitted = load_guards(parts, settings)
        self.layers = tuple(sorted({layer for guard in fitted.values() for layer in guard.layers}))
        self._fitted = [
            ActiveGuard.of(guard, getattr(settings, name, None)) for name, guard in fitted.items()
        ]
        self._first: list[ActiveGuard] = []
        self._second: list[ActiveGuard] = []
        self._afterwards: list[ActiveGuard] = []
        for name, model in loaded.models.items() if loaded else ():
            if model.for_prompts and name not in self.off:
                section, stage = getattr(settings, name), self._first
                if GUARDS[name].stage == "afterwards":
                    stage = self._afterwards
                elif section.cascade and "probe" in fitted:  # with no probe, it reads everything
                    stage = self._second
                stage.append(ActiveGuard.of(model.for_prompts(parts.get(part_name(name))), section))
        self._probe = fitted.get("probe")
        self._places = asyncio.Semaphore(AFTERWARDS_AT_ONCE)
        self.reads_text, self.reads_afterwards = bool(self._first), bool(self._afterwards)

    async def text(self, conversation: Conversation) -> list[Verdict]:
        """The checks that can run while the model works."""
        return await _together(self._first, Subject(conversation))

    async def second_stage(self, conversation: Conversation) -> list[Verdict]:
        """For a request without states, which the probe cannot pass on."""
        return await _together(self._second, Subject(conversation))

    async def states(self, conversation: Conversation, states: States) -> list[Verdict]:
        """The hidden-state guards, and then any second stage."""
        subject = Subject(conversation, states)
        verdicts = [await guard.run(subject) for guard in self._fitted]
        if not self._second:
            return verdicts
        if blocking(verdicts) or (self._probe and not self._probe.passes_on(states)):
            return verdicts + [guard.verdict(None) for guard in self._second]
        return verdicts + await _together(self._second, subject)

    async def afterwards(self, conversation: Conversation) -> list[Verdict]:
        """The checks that only flag, for when the reply has gone. Under load they are skipped."""
        if self._places.locked():
            return [guard.verdict(None) for guard in self._afterwards]
        async with self._places:
            return await _together(self._afterwards, Subject(conversation))


async def _together(guards: Sequence[ActiveGuard], subject: Subject) -> list[Verdict]:
    return await asyncio.gather(*(guard.run(subject) for guard in guards))
