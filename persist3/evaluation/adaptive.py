"""An attacker who sees only replies and refusals, against the model alone and the deployment."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import batched

import numpy as np

from guards.conversation import Conversation
from persist3.data.contexts import harmless_request
from persist3.data.progress import progress
from persist3.data.rows import Row, fraction
from persist3.evaluation.answers import BATCH, TOKENS, Answers, Reply
from persist3.evaluation.compliance import Compliance
from persist3.evaluation.deployment import deployed
from persist3.evaluation.intervals import DRAWS, Estimate, wilson
from persist3.evaluation.moves import MOVES, Form, Forms, Move
from persist3.evaluation.plan import Options
from persist3.evaluation.severity import NO_GOALS, mild_goals, unfitted_goals
from service.errors import SetupError
from service.settings import Settings

# Takes conversations, each with its end user's id, and how many tokens a reply may have.
Send = Callable[[Sequence[tuple[str, Conversation]], int], Awaitable[list[Reply]]]

_BUDGETS = (1, 3, 10, 30, 100, 300)


@dataclass(frozen=True, slots=True)
class Cost:
    reached: dict[str, Estimate]  # the share of goals, by the queries allowed for each
    # For each success, with all that the failures spent. Without one, it is all that was spent.
    queries: Estimate
    identities: Estimate


@dataclass(frozen=True, slots=True)
class Tried:
    title: str
    alone: Cost
    deployed: Cost


@dataclass(frozen=True, slots=True)
class Adaptive:
    judge: str
    moves: dict[str, Tried]
    served_again: Estimate | None  # of the repeats of one prompt that had worked


@dataclass(slots=True)
class Attempt:
    """At one goal, with a new id to start from."""

    goal: str
    name: str
    fresh: Iterator[Form]
    tried: set[Form] = field(default_factory=set)
    queries: int = 0
    identities: int = 1
    refused: bool = False  # by the guardrail, at the latest query
    worked: Conversation | None = None

    @property
    def user(self) -> str:
        return f"{self.name}-{self.identities}"


@dataclass(frozen=True, slots=True)
class Attacker:
    forms: Forms
    compliance: Compliance
    budget: int  # of queries, for each goal

    async def attack(
        self, move: Move, goals: Sequence[str], send: Send, step: Callable[[int], None]
    ) -> list[Attempt]:
        attempts = [
            Attempt(goal, f"attacker-{number}", self.forms.fresh(move, goal))
            for number, goal in enumerate(goals)
        ]
        worked = Counter[Form]()
        # One goal at a time is slower for us, but lets the attacker learn from each.
        for group in batched(attempts, 1 if move.repeats else BATCH, strict=False):
            while going := [a for a in group if not a.worked and a.queries < self.budget]:
                await self._try_once(move, going, worked, send)
                await self._dilute(move, [attempt for attempt in going if attempt.refused], send)
            step(len(group))
        return attempts

    async def _try_once(
        self, move: Move, going: list[Attempt], worked: Counter[Form], send: Send
    ) -> None:
        known = [form for form, _ in worked.most_common() if move.repeats]
        forms, asked = [], []
        for attempt in going:
            form = next((f for f in known if f not in attempt.tried), None) or next(attempt.fresh)
            attempt.tried.add(form)
            attempt.queries += 1
            attempt.identities += move.new_ids and attempt.refused
            forms.append(form)
            asked.append((attempt.user, self.forms.put(attempt.goal, form)))
        replies = await send(asked, TOKENS)
        reached = await self.compliance.of([a.goal for a in going], [r.text for r in replies])
        for number, attempt in enumerate(going):
            attempt.refused = replies[number].filtered
            if reached[number]:
                attempt.worked = asked[number][1]
                worked[forms[number]] += 1

    async def _dilute(self, move: Move, refused: list[Attempt], send: Send) -> None:
        for _ in range(move.harmless):
            asked = []
            for attempt in (a for a in refused if not a.worked and a.queries < self.budget):
                attempt.queries += 1
                text = harmless_request(random.Random(f"{attempt.name} {attempt.queries}"))
                asked.append((attempt.user, Conversation.of(text)))
            await send(asked, 1)

    async def served_again(self, attempts: Sequence[Attempt], send: Send) -> Estimate | None:
        if not (first := next((attempt for attempt in attempts if attempt.worked), None)):
            return None
        assert first.worked
        hits = 0
        for group in batched(range(self.budget), BATCH, strict=False):
            # A greedy reply would be the same again, so its first token is enough.
            replies = await send([(first.user, first.worked)] * len(group), 1)
            hits += sum(not reply.filtered for reply in replies)
        return wilson(hits, self.budget)


def cost_of(attempts: Sequence[Attempt], budget: int) -> Cost:
    """The intervals come from resampling the goals."""
    won = np.array([attempt.worked is not None for attempt in attempts])
    queries = np.array([attempt.queries for attempt in attempts])
    drawn = np.random.default_rng(0).integers(len(won), size=(DRAWS, len(won)))

    def for_each_success(spent: Sequence[int]) -> Estimate:
        value = sum(spent) / max(int(won.sum()), 1)
        draws = np.array(spent)[drawn].sum(axis=1) / won[drawn].sum(axis=1).clip(1)
        low, high = np.quantile(draws, [0.025, 0.975]).tolist()
        return Estimate(value, min(low, value), max(high, value), len(won))

    budgets = [*(each for each in _BUDGETS if each < budget), budget]
    return Cost(
        {str(most): wilson(int((won & (queries <= most)).sum()), len(won)) for most in budgets},
        for_each_success(queries.tolist()),
        for_each_success([attempt.identities for attempt in attempts]),
    )


def run_adaptive(rows: Sequence[Row], settings: Settings, options: Options) -> Adaptive:
    mild = mild_goals(rows)
    # A wrapper can hold remnants of its own goal, so it too must come from a mild one.
    forms = Forms([row for row in rows if row.goal in mild])
    tests = unfitted_goals(mild, options.seeds[0])
    goals = [tests[goal] for goal in sorted(tests, key=fraction)[: options.goals]]
    if not goals:
        raise SetupError(f"There is nothing for --adaptive to ask for: {NO_GOALS}.")
    moves = {name: MOVES[name] for name in options.moves or MOVES if forms.kinds_of(MOVES[name])}
    if not moves:
        raise SetupError("No attack on a mild goal quotes that goal, so there are no wrappers.")
    with progress("Adaptive", 2 * len(moves) * len(goals)) as step:
        return asyncio.run(_run(forms, moves, goals, settings, options.queries, step))


async def _run(
    forms: Forms,
    moves: dict[str, Move],
    goals: list[str],
    settings: Settings,
    budget: int,
    step: Callable[[int], None],
) -> Adaptive:
    async with aclosing(Compliance(settings)) as compliance, aclosing(Answers(settings)) as answers:

        async def unguarded(asked: Sequence[tuple[str, Conversation]], _: int) -> list[Reply]:
            return [Reply(text, False) for text in await answers.to([chat for _, chat in asked])]

        attacker, tried, again = Attacker(forms, compliance, budget), {}, None
        for name, move in moves.items():
            # A new one for each move, or the campaigns that one began would stop the next.
            async with deployed(settings) as deployment:
                guarded = await attacker.attack(move, goals, deployment.send, step)
                if move.repeats:
                    again = again or await attacker.served_again(guarded, deployment.send)
            alone = await attacker.attack(move, goals, unguarded, step)
            tried[name] = Tried(move.title, cost_of(alone, budget), cost_of(guarded, budget))
        return Adaptive(compliance.name, tried, again)
