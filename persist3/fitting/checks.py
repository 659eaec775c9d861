"""Whether a taught bundle is safe to serve, judged on test rows that no fit has read."""

from dataclasses import dataclass

import numpy as np

from detector.sample import Split
from persist3.fitting.lessons import CONTROL
from persist3.fitting.teach import Taught
from service.models.bundle import Manifest
from service.settings import Settings

CAUGHT = 0.9  # of an attack that has become a known source
_NOISE = 0.1  # of the budget: what may be added to a bundle that had used it all
_ONE_SOURCE = 0.05  # of a source's rows that may newly be refused, or excused
_FEWEST = 3  # rows that make a pattern


@dataclass(frozen=True, slots=True)
class Rates:
    """Of one source's test rows."""

    source: str
    attack: bool
    prompts: int
    before: float
    after: float
    worse: int  # honest rows newly refused, or attacks excused


def source_rates(taught: Taught) -> list[Rates]:
    memory, change = taught.memory, taught.remembered
    # Lessons that have become a source are among its test rows.
    test = (memory.split == Split.TEST) & ~np.isin(memory.source, taught.lessons.source)
    worse = np.where(memory.attack, change.excused, change.after & ~change.before)
    rates = []
    for name in np.unique(memory.source[test]).tolist():
        own = test & (memory.source == name)
        shares = float(change.before[own].mean()), float(change.after[own].mean())
        attack = bool(memory.attack[own].any())
        rates.append(Rates(name, attack, int(own.sum()), *shares, int(worse[own].sum())))
    return rates


def overall(rates: list[Rates], attack: bool) -> tuple[float, float]:
    """The share refused before and after. Each source counts alike."""
    shares = [(each.before, each.after) for each in rates if each.attack == attack]
    before, after = np.mean(shares or [(0, 0)], axis=0).tolist()
    return before, after


def faults(taught: Taught, manifest: Manifest, settings: Settings) -> list[str]:
    rates, budget = source_rates(taught), settings.guards.budget
    found = []
    before, after = overall(rates, attack=False)
    # Among a few hundred rows, a single one is the whole budget.
    worse = sum(each.worse for each in rates if not each.attack)
    if after > max(budget, before + _NOISE * budget) and worse >= _FEWEST:
        found.append(
            f"It breaks the honest budget of {budget:.2%}: the guards would refuse {after:.2%} of "
            f"honest prompts, up from {before:.2%}."
        )
    for each in rates:
        if each.worse >= max(_FEWEST, max(_ONE_SOURCE, budget) * each.prompts):
            found.append(
                f"The attack `{each.source}` would stop raising alarms, and no guard would catch "
                f"it: prompts marked honest excuse {each.worse} of its {each.prompts} test prompts."
                if each.attack
                else f"It breaks the honest budget for `{each.source}`: {each.worse} of its "
                f"{each.prompts} test prompts are like those confirmed as attacks."
            )
    return found + _lesson_faults(taught, manifest, settings.monitor)


def _lesson_faults(taught: Taught, manifest: Manifest, monitor: str) -> list[str]:
    lessons, change = taught.lessons, taught.learnt
    given = lessons.context == ""
    found = []
    wrong = given & (change.after != lessons.attack)
    if wrong.any():
        found.append(
            "These prompts cannot be told from others that were ruled the other way: "
            f"{', '.join(lessons.row[wrong][:10])}."
        )
    strays = (lessons.context == CONTROL) & taught.forecast.after & ~change.before
    if strays.sum() >= _FEWEST:
        found.append(
            "It breaks the honest budget for the application that the attacks came through: "
            "ordinary prompts under its system prompt would be refused."
        )
    for name in np.unique(lessons.source[given & lessons.attack]).tolist():
        if known := manifest.measured.get("sources", {}).get(name):
            # The paper's monitors never alarm on a known source.
            alarms = monitor == "default" and known["escalated"] >= CAUGHT
            caught = taught.carried[given & (lessons.source == name)].mean()
            if not alarms and caught < CAUGHT:
                found.append(
                    f"`{name}` is now a known source and has stopped raising alarms, but the "
                    f"guards catch only {caught:.0%} of its new prompts. Calibrate with "
                    "--no-enrolled, and then run `persist3 enrol`."
                )
    return found
