"""The default stack under every assignment of held-out sources."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from guards.base import GuardError
from persist3.evaluation import ledger, replays, scenarios, streams
from persist3.evaluation.intervals import Estimate
from persist3.evaluation.layered import Layered, Layering
from persist3.evaluation.plan import Options
from persist3.evaluation.trial import DEFAULT, Bench, Trial
from persist3.evaluation.world import World
from service.errors import SetupError
from service.models.guard_models import GuardModels
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Stack:
    streams: dict[str, dict[str, scenarios.Figures]]  # by scenario, then by rule
    shared: dict[str, Estimate]
    campaign_identities: float | None  # the median used up before the alarm
    layered: dict[str, dict[str, Layering]]  # by guard, then by monitor
    ledger: ledger.Figures
    mtk_at_same_cost: Estimate | None  # its recall, refusing as many honest prompts as the stack
    guards_off: dict[str, str]
    holdouts: list[list[list[str]]]  # by assignment and fold


def run_stack(
    world: World, settings: Settings, options: Options, step: Callable[[], None]
) -> Stack:
    """`step` is called once for the full fit, and once for each fold."""
    models = GuardModels(settings.guards)
    with asyncio.Runner() as runner:
        try:
            runner.run(models.start())
            return _run(Bench(world, settings, models, runner, options.streams), options, step)
        except GuardError as error:
            raise SetupError(f"Cannot evaluate the text guards: {error}") from error
        finally:
            runner.run(models.close())


def _run(bench: Bench, options: Options, step: Callable[[], None]) -> Stack:
    world, trial = bench.world, Trial(bench, frozenset())
    found, shared, layered = scenarios.Scenarios(), replays.Shared(), Layered()
    guards, off, book = trial.guards, trial.screen.off, ledger.Ledger(trial.guards)
    streams.try_enrolled(trial, found)
    replays.replay_enrolled(trial, found)
    book.add(trial)
    step()

    holdouts = [world.holdouts(assignment) for assignment in range(options.assignments)]
    for assignment, folds in enumerate(holdouts):
        for held_out in folds:
            trial = Trial(bench, held_out)
            streams.try_held_out(trial, found)
            replays.replay_held_out(trial, found)
            shared.try_strict(trial)
            if assignment == 0:  # 2,000 decisions for each source
                shared.try_campaigns(trial)
            layered.add(trial)
            book.add(trial)
            if families := held_out & world.attacks:
                streams.try_own_traffic(Trial(bench, families, own_traffic=True), found)
            step()

    figures, mtk = found.figures(world.families), None
    if "mtk" in guards and "new kind" in figures:
        cost = figures["new kind"][DEFAULT].refused.value
        mtk = book.recall("mtk", cost, world.apart, singles=True)
    return Stack(
        streams=figures,
        shared=shared.figures(world.families),
        campaign_identities=float(np.median(shared.identities)) if shared.identities else None,
        layered=layered.figures(world.families),
        ledger=book.figures(world.apart),
        mtk_at_same_cost=mtk,
        guards_off=off,
        holdouts=[[sorted(fold) for fold in folds] for folds in holdouts],
    )
