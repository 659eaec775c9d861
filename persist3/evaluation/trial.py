"""One fit of the whole stack with some sources held out, and its view of the test requests."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detector.base import Detector
from detector.default.fit import fit_default
from detector.paper.detector import fit_paper
from detector.states import Floats, Ints, States
from guards.base import Verdict
from guards.conversation import Conversation
from guards.hidden.fitting import fit_guards, load_guards
from guards.runner import PromptGuards
from persist3.evaluation.fold import first_alarms
from persist3.evaluation.world import World
from persist3.fitting.text_guards import fit_readers
from service.errors import SetupError
from service.models.guard_models import GuardModels
from service.pipeline import policy
from service.settings import Settings

DEFAULT = "default"
PAPER = "Persist-3"
PAPER_AS_WRITTEN = "Persist-3, attacks only"
SR_AS_WRITTEN = "SR-DKW, attacks only"

_BATCH = 512  # prompts
_SCAN = 50_000  # steps


@dataclass(frozen=True, slots=True)
class Bench:
    """What all trials share."""

    world: World
    settings: Settings
    models: GuardModels
    runner: asyncio.Runner
    streams: int


class _RememberingScreen(PromptGuards):
    """Streams reuse their rows, and the guards are most of a decision's cost."""

    verdicts: dict[Conversation, list[Verdict]]

    async def states(self, conversation: Conversation, states: States) -> list[Verdict]:
        if conversation not in self.verdicts:
            self.verdicts[conversation] = await super().states(conversation, states)
        return list(self.verdicts[conversation])


class Trial:
    """Arrays have an entry for each request of the world, filled in when a pool is asked for."""

    def __init__(self, bench: Bench, held_out: frozenset[str], own_traffic: bool = False) -> None:
        self.bench, self.world, self.held_out = bench, bench.world, held_out
        seed, options = self.world.seed, bench.settings.guards
        sample = self.world.fitting_sample(held_out)
        self.detectors: dict[str, Detector] = {DEFAULT: fit_default(sample, seed, own_traffic)}
        if not own_traffic:
            as_written = fit_paper(sample.where(sample.attack), seed)
            self.detectors[PAPER] = fit_paper(sample, seed)["paper"]
            self.detectors[PAPER_AS_WRITTEN] = as_written["paper"]
            self.detectors[SR_AS_WRITTEN] = as_written["sr-dkw"]

        self.parts = fit_guards(sample, options, seed)
        if bench.models.readers:
            fitted = set(sample.row[~sample.attack].tolist())
            honest = [r.conversation for r in self.world.rows if r.id in fitted and not r.context]
            self.parts |= bench.runner.run(fit_readers(bench.models, options, honest))
        self.screen = _RememberingScreen(options, self.parts, bench.models)
        self.screen.verdicts = {}
        self._fitted = load_guards(self.parts, options)

        size, one = len(self.world.rows), sample.states.take(slice(1))
        self.guards = [name for name in options.prompt_guards() if name not in self.screen.off]
        # A score less its threshold, so that fits can be pooled; NaN where a guard does not apply.
        self.margins = {name: np.full(size, np.nan, np.float32) for name in self.guards}
        self.blocks = {name: np.zeros(size, bool) for name in self.guards}
        self.refused = np.zeros(size, bool)
        self._observations: dict[str, Floats] = {
            name: np.zeros((size, detector.observe(one).shape[1]), np.float32)
            for name, detector in self.detectors.items()
        }
        self._seen = np.zeros(size, bool)

    def pool(self, source: str, context: str = "") -> Ints:
        rows = self.world.tests(source, source in self.held_out, context)
        unseen = rows[~self._seen[rows]]
        for start in range(0, len(unseen), _BATCH):
            self._read(unseen[start : start + _BATCH])
        return rows

    def prompts(self, sources: set[str], context: str = "") -> dict[str, Ints]:
        """Those sources' pools of single requests. Chats have an order, and are replayed whole."""
        turn = self.world.sample.turn
        pools = {source: self.pool(source, context) for source in sorted(sources)}
        singles = {source: pool[turn[pool] == 0] for source, pool in pools.items()}
        return {source: pool for source, pool in singles.items() if len(pool)}

    def chats(self, source: str) -> list[Ints]:
        pool = self.pool(source)
        return self.world.by_row(pool[self.world.sample.turn[pool] > 0])

    def enrolled(self, sources: set[str]) -> set[str]:
        return sources - self.held_out - self.world.sealed

    def ordinary(self) -> set[str]:
        return self.world.honest - self.world.apart - self.world.sealed

    def background(self) -> list[Ints]:
        """The pools of mixed honest traffic."""
        return list(self.prompts(self.enrolled(self.ordinary())).values())

    def escalations(self, rule: str, streams: Ints) -> Ints:
        """The step at which each stream of distinct prompts is escalated, or its length.

        The default rule is the whole stack, in which repeated refusals escalate too.
        """
        firsts = []
        for block in np.array_split(streams, min(len(streams), streams.size // _SCAN + 1)):
            alarms = self.detectors[rule].scan(self._observations[rule], block)
            if rule == DEFAULT:
                alarms = alarms | policy.scan_refusals(self.refused[block])
            firsts.append(first_alarms(alarms))
        return np.concatenate(firsts)

    def _read(self, rows: Ints) -> None:
        sample, options = self.world.sample, self.bench.settings.guards.prompt_guards()
        for name, detector in self.detectors.items():
            self._observations[name][rows] = detector.observe(sample.states.take(rows))
        conversations = [self.world.rows[row].conversation for row in rows]
        turns = np.array([sum(m.role == "user" for m in each.messages) for each in conversations])
        for name, guard in self._fitted.items():
            if len(own := rows[turns >= guard.first_turn]):
                self.margins[name][own] = guard.score(sample.states.take(own)) - guard.threshold
                self.blocks[name][own] = (self.margins[name][own] > 0) & (
                    options[name].action == "block"
                )
        if self.bench.models.readers:
            self.bench.runner.run(self._read_text(rows, conversations))
        self.refused[rows] = np.any([blocks[rows] for blocks in self.blocks.values()], axis=0)
        self._seen[rows] = True

    async def _read_text(self, rows: Ints, conversations: Sequence[Conversation]) -> None:
        for row, conversation in zip(rows.tolist(), conversations, strict=True):
            verdicts = await self.screen.text(conversation)
            verdicts += await self.screen.states(conversation, self.world.states_of(row))
            for verdict in verdicts:
                if verdict.outcome == "failed":
                    place = self.world.rows[row].place
                    raise SetupError(f"The guard {verdict.guard} gave no verdict on {place}.")
                if verdict.guard not in self._fitted and verdict.score is not None:
                    # Text guards are not refitted, so their scores pool as they are.
                    self.margins[verdict.guard][row] = verdict.score
                    self.blocks[verdict.guard][row] = verdict.outcome == "blocked"
