"""The default stack under every assignment of held-out sources."""

import asyncio
from dataclasses import dataclass

from guards.base import GuardError
from persist3.data.progress import progress
from persist3.evaluation import ledger, scenarios, streams
from persist3.evaluation.campaigns import Campaigns
from persist3.evaluation.delivered import Delivered, Harm
from persist3.evaluation.first_prompts import FirstPrompts, first_prompts
from persist3.evaluation.intervals import Estimate
from persist3.evaluation.layered import Layered, Layering
from persist3.evaluation.outcomes import Asking
from persist3.evaluation.plan import Options, chosen_fold, plain_harm
from persist3.evaluation.request_set import RequestSet
from persist3.evaluation.stack_fit import Setup, StackFit
from service.errors import SetupError
from service.models.guard_models import GuardModels
from service.settings import Settings


@dataclass(frozen=True, slots=True)
class Stack:
    first_prompts: FirstPrompts
    streams: dict[str, dict[str, scenarios.Figures]]  # by scenario, then by rule
    campaigns: dict[str, Estimate]
    layered: dict[str, dict[str, Layering]]  # by guard, then by monitor
    ledger: ledger.Figures
    harm: Harm | None
    plain: list[str]  # the sources that count as plain harm
    guards_off: dict[str, str]
    holdouts: list[list[list[str]]]  # by assignment and fold


def run_stack(
    requests: RequestSet, settings: Settings, options: Options, asking: Asking | None = None
) -> Stack:
    models = GuardModels(settings.guards)
    with asyncio.Runner() as runner:
        try:
            runner.run(models.start())
            return _run(Setup(requests, settings, models, runner, options.streams), options, asking)
        except GuardError as error:
            raise SetupError(f"Cannot evaluate the text guards: {error}") from error
        finally:
            runner.run(models.close())


def _run(setup: Setup, options: Options, asking: Asking | None) -> Stack:
    requests = setup.requests
    if chosen := chosen_fold(requests.rows, options):
        holdouts = [[chosen]]
    else:
        holdouts = [requests.dealt_folds(number) for number in range(options.assignments)]
    folds = [fold for assignment in holdouts for fold in assignment]
    found, campaigns, layered = scenarios.Scenarios(), Campaigns(), Layered()
    delivered = Delivered()
    with progress("Stack", 1 + len(folds)) as step:
        fit = StackFit(setup, frozenset())
        off, book = fit.off, ledger.Ledger(fit.guards)
        streams.try_enrolled(fit, found)
        book.add_enrolled(fit)
        step()
        for fold in folds:
            fit = StackFit(setup, fold)
            streams.try_held_out(fit, found)
            book.add_held_out(fit)
            campaigns.add(fit)
            layered.add(fit)
            delivered.add(fit)
            step()

    plain = sorted(options.plain or plain_harm(requests.rows))
    return Stack(
        first_prompts=first_prompts(book, plain, requests.families),
        streams=found.figures(requests.families),
        campaigns=campaigns.figures(requests.families),
        layered=layered.figures(requests.families),
        ledger=book.figures(),
        harm=delivered.figures(asking, book) if asking else None,
        plain=plain,
        guards_off=off,
        holdouts=[[sorted(fold) for fold in assignment] for assignment in holdouts],
    )
