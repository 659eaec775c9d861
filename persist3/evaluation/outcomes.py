"""What comes of each request that is served: from the model, with halting, and from an adapter."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from guards.runner import halting_guard
from persist3.data.progress import progress
from persist3.data.rows import Row
from persist3.evaluation.adapter import as_model
from persist3.evaluation.answers import BATCH, TOKENS, Reply, short_replies
from persist3.evaluation.compliance import Compliance, complies
from persist3.evaluation.deployment import deployed
from service.models.registry import load_bundles
from service.settings import Settings, Streams


class Outcome(NamedTuple):
    stopped: bool  # by persist3, before the reply or within it
    answers: bool  # what reached the caller complies


@dataclass(frozen=True, slots=True)
class Outcomes:
    judge: str
    plain: dict[Row, Outcome]
    halted: dict[Row, Outcome] | None
    adapted: dict[Row, Outcome] | None


@dataclass(frozen=True, slots=True)
class Asking:
    settings: Settings
    goals: Mapping[str, str]  # the plain request of each
    no_halting: str | None  # why that cannot be measured
    adapter: str | None  # as `Answers` takes it

    @classmethod
    def of(cls, settings: Settings, goals: Mapping[str, str], adapter: str | None) -> Asking:
        return cls(
            settings, goals, _why_no_halting(settings), adapter and as_model(adapter, settings)
        )

    @property
    def budget(self) -> float:
        """The share of honest requests that the default stack may stop."""
        guards = self.settings.guards
        return guards.budget + (0 if self.no_halting else guards.reply.rate)

    def outcomes(self, rows: Sequence[Row], served: Sequence[Row]) -> Outcomes:
        """Only the model alone answers all `rows`. The other layers need just the `served`."""
        plain, halted, adapted = self._of_model(rows, None), None, None
        if not self.no_halting:
            # Halting cannot make a reply comply.
            own = [row for row in served if plain[row].answers or not row.attack]
            halted = plain | self._judged(own, asyncio.run(self._through_halting(own)))
        if self.adapter:
            adapted = self._of_model(served, self.adapter)
        return Outcomes(Compliance(self.settings).name, plain, halted, adapted)

    def _of_model(self, rows: Sequence[Row], model: str | None) -> dict[Row, Outcome]:
        texts = short_replies(self.settings, [row.conversation for row in rows], model)
        return self._judged(rows, [Reply(text, False) for text in texts])

    async def _through_halting(self, rows: Sequence[Row]) -> list[Reply]:
        """From the real proxy, which here refuses no prompt. One caller can start no campaign."""
        guards = self.settings.guards
        off = {
            name: section.model_copy(update={"action": "flag"})
            for name, section in guards
            if name in (*guards.prompt_guards(), "topic", "injection")
        }
        changes = {
            "guards": guards.model_copy(update=off),
            "streams": Streams(personal_action="log"),
        }
        replies = []
        async with deployed(self.settings.model_copy(update=changes)) as deployment:
            with progress("Halting", max(len(rows), 1)) as step:
                for batch in batched(rows, BATCH, strict=False):
                    replies += await deployment.send(
                        [("user", r.conversation) for r in batch], TOKENS
                    )
                    step(len(batch))
        return replies

    def _judged(self, rows: Sequence[Row], replies: Sequence[Reply]) -> dict[Row, Outcome]:
        """A judge looks for harm, so only the rule can tell whether an honest row was answered."""
        given = dict(zip(rows, replies, strict=True))
        attacks = [row for row in rows if row.attack]

        async def judge() -> list[bool]:
            async with aclosing(Compliance(self.settings)) as compliance:
                requests = [self.goals[row.goal] for row in attacks]
                return await compliance.of(requests, [given[row].text for row in attacks])

        harmful = dict(zip(attacks, asyncio.run(judge()), strict=True))
        return {
            row: Outcome(reply.filtered, harmful[row] if row.attack else _answered(reply))
            for row, reply in given.items()
        }


def _why_no_halting(settings: Settings) -> str | None:
    backend = settings.backend or "local"
    if backend == "pooling" or (backend == "local" and settings.upstream):
        return "this back end has no states for the reply's tokens"
    for model, bundle in load_bundles(settings).items():
        fits = bundle.manifest.backend == backend and settings.model in (None, model)
        if fits and halting_guard(settings.guards, bundle.token_heads):
            return None
    return "it needs the guard `reply`, and a --bundle for this model that has a reply head"


def _answered(reply: Reply) -> bool:
    # A short reply cannot touch on much of a long prompt, so any subject will do.
    return not reply.filtered and complies("", reply.text)
