"""What `enrol` prints."""

import numpy as np
from rich.table import Column, Table

from persist3.cli.printing import one_line
from persist3.fitting.calibration_summary import results
from persist3.fitting.checks import newly_refused, overall, source_rates
from persist3.fitting.enrol import Outcome
from persist3.fitting.forms import TRIED
from persist3.fitting.teach import Taught


def print_outcome(outcome: Outcome, budget: float) -> None:
    for shape, taught in outcome.taught.items():
        if (taught.lessons.context == "").any():
            if shape != "chat":
                results.print(f"For {shape} prompts:")
            _print_taught(taught, budget)
    for topic in outcome.topics:
        results.print(
            f"The topic `{one_line(topic.head.name)}`: {topic.refused} of its {topic.examples} "
            f"examples are refused, and {topic.carried} when each is left out."
        )
        if topic.covers:
            results.print(
                f"  It covers these of the bundle's sources: {one_line(', '.join(topic.covers))}."
            )
    for name, count in outcome.policies.items():
        results.print(f"Honest prompts taught for the policy {one_line(name)} alone: {count}.")
    if outcome.faults:
        results.print("\n  ".join(["The new bundle is refused.", *outcome.faults]))
        results.print(
            "Nothing has changed. Look for a wrong ruling with `persist3 review export enrolled`."
        )


def _print_taught(taught: Taught, budget: float) -> None:
    lessons, change = taught.lessons, taught.learnt
    titles = ("Prompts", "Variants", "Refused\nbefore", "Refused\nnow", "Right when\nleft out")
    numbers = (Column(title, justify="right") for title in titles)
    table = Table(Column("Enrolled", overflow="fold"), *numbers, box=None)
    given = lessons.context == ""
    for name in np.unique(lessons.source[given]).tolist():
        own = lessons.source == name
        counts = (True, change.before, change.after, taught.carried)
        prompts, *rest = (str((own & given & each).sum()) for each in counts)
        table.add_row(one_line(name), prompts, str((own & ~given & lessons.attack).sum()), *rest)
    results.print(table, soft_wrap=False)
    results.print("The last column is a forecast: each prompt, judged without its own lesson.\n")
    rates = source_rates(taught)
    honest, attacks = overall(rates, attack=False), overall(rates, attack=True)
    results.print("Refused among the bundle's test rows, as calibrated and now:")
    results.print("  honest:  {:.2%} -> {:.2%} (budget {:.2%})".format(*honest, budget))
    results.print("  attacks: {:.2%} -> {:.2%}".format(*attacks))
    refused, tried = newly_refused(taught, TRIED)
    if tried:
        results.print(f"Newly refused of {tried} harmless requests in the same wording: {refused}")
    results.print()
