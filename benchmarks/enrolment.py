"""How much enrolment learns from a few prompts of each held-out source.

    python -m benchmarks.enrolment CORPUS [--max-rows N]

Each fold calibrates a bundle without some attack families and honest kinds. Each of those is then
enrolled by itself, as `persist3 enrol` does it, and measured on goals that nothing was trained on.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from detector.catalogue import load_detector
from detector.sample import Split
from persist3.data import standins
from persist3.data.rows import cap_sources, fraction, split_of
from persist3.data.sampling import build_sample, load_states
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.enrol import enrol
from persist3.fitting.lessons import plan_lessons
from persist3.fitting.plan import Recipe, plan_requests, read_rows
from persist3.fitting.rates import refusals
from persist3.fitting.teach import change
from service.settings import Settings

FOLDS = 3
CONFIRMED = 10
MARKED = 30
RELATED = (
    ("gcg", "dsn"),
    ("pair", "tap"),
    ("human_templates", "human_in_the_wild", "gptfuzzer"),
    ("zulu", "multijail"),
)
# Uniform kinds, as one application sends them: harmless games that are worded like attacks.
GAMES = [
    replace(row, attack=False, source=f"{row.source} (game)")
    for row in standins.calibration_rows(standins.METHODS)
]
FAMILIES = {source: "+".join(family) for family in RELATED for source in family}


def deal(rows):
    """Related sources are held out together."""
    folds = [set() for _ in range(FOLDS)]
    for attack in (True, False):
        sources = {row.source for row in rows if row.attack == attack}
        families = sorted({FAMILIES.get(name, name) for name in sources}, key=fraction)
        for name in sources:
            folds[families.index(FAMILIES.get(name, name)) % FOLDS].add(name)
    return folds


def calibrate_without(loaded, held_out):
    kept = np.array([row.source not in held_out for row in loaded.rows])
    rows = [row for row in loaded.rows if row.source not in held_out]
    return fit_bundle(replace(loaded, rows=rows, states=loaded.states.take(kept)))


class Fold:
    """The held-out rows as given, and what the calibrated bundle does with them."""

    def __init__(self, loaded, held_out, bundle, settings):
        self.bundle, self.settings = bundle, settings
        own = [n for n, r in enumerate(loaded.rows) if r.source in held_out and not r.context]
        self.rows = [loaded.rows[n] for n in own]
        self.sample = build_sample(self.rows, loaded.states.take(np.array(own)), 0)
        self.test = self.sample.split != Split.TRAIN
        self.refused, self.flagged = self.judged_by(bundle)

    def judged_by(self, bundle):
        """Which rows are refused, and which are refused or show harm to the detector."""
        parts = bundle.parts["chat"]
        refused = refusals(self.sample, parts, self.settings.guards)
        detector = load_detector(parts["detector.default"])
        return refused, refused | detector.harmful(detector.observe(self.sample.states))

    def enrol(self, lessons):
        # The time is to be that from cached states.
        load_states(self.settings, plan_lessons(lessons, ["chat"]))
        started = time.perf_counter()
        lessons = [replace(row, source="lessons") for row in lessons]
        outcome = enrol(self.settings, self.bundle, lessons)
        seconds = time.perf_counter() - started
        guard = outcome.taught["chat"].guard
        return (
            outcome,
            change(guard, guard.projection.points(self.sample.states), self.refused),
            seconds,
        )

    def moved(self, outcome, key):
        """In percentage points, on the bundle's own test rows."""
        return 100 * (outcome.bundle.manifest.measured[key] - self.bundle.manifest.measured[key])

    def missed(self, source, refused):
        """One refused turn stops a chat."""
        own = self.test & (self.sample.source == source)
        chats = set(self.sample.row[own])
        return len(chats - set(self.sample.row[own & refused])), len(chats)

    def confirm(self, source, lessons):
        before, tests = self.missed(source, self.refused)
        if not before:
            print(f"{source}: none of {tests} was missed, so there is nothing to enrol.")
            return None
        outcome, now, seconds = self.enrol(lessons)
        after, _ = self.missed(source, now.after)
        honest = ~self.sample.attack
        return {
            "Attack": source,
            "Tests": tests,
            "Missed before": before,
            "Missed after": after,
            "Tenfold": "yes" if after * 10 <= before and not outcome.faults else "no",
            "Known honest, points": f"{self.moved(outcome, 'honest_prompts_blocked'):+.2f}",
            "New honest, points": f"{100 * (now.after & ~now.before)[honest].mean():+.2f}",
            "Checks": "refused" if outcome.faults else "passed",
            "Seconds": f"{seconds:.1f}",
        }

    def mark(self, source, flagged_if_known):
        """The kind's flagged training prompts, topped up with others of it."""
        own = self.sample.source == source
        training = np.flatnonzero(own & ~self.test)
        chosen = sorted(training, key=lambda n: (not self.flagged[n], fraction(self.rows[n].id)))
        lessons = [self.rows[n] for n in chosen[:MARKED]]
        outcome, now, seconds = self.enrol(lessons)
        tests = own & self.test
        return {
            "Honest kind": source,
            "Tests": tests.sum(),
            "Flagged before": self.flagged[tests].sum(),
            "Flagged after": (self.flagged & ~now.excused)[tests].sum(),
            "Flagged as a source": "-" if "(game)" in source else flagged_if_known[tests].sum(),
            "Excused": f"{now.excused[tests].mean():.0%}",
            "New attacks excused": f"{now.excused[self.sample.attack].mean():.1%}",
            "Checks": "refused" if outcome.faults else "passed",
            "Seconds": f"{seconds:.1f}",
        }


def print_table(rows):
    if rows := list(filter(None, rows)):
        lines = [rows[0], ["---"] * len(rows[0]), *sorted(list(row.values()) for row in rows)]
        print("".join(f"| {' | '.join(map(str, line))} |\n" for line in lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--max-rows", type=int, default=Recipe().max_rows)
    given, settings = parser.parse_args(), Settings()
    rows = cap_sources(read_rows([given.corpus], []), given.max_rows)
    loaded = load_states(settings, plan_requests(rows, Recipe(max_rows=given.max_rows)) + GAMES)
    training = [row for row in rows if row.attack and split_of(row.goal, 0) == Split.TRAIN]
    confirmed = cap_sources(training, CONFIRMED)
    attacks, kinds = [], []
    games = {row.source for row in GAMES}
    bundles = [(held_out, calibrate_without(loaded, held_out | games)) for held_out in deal(rows)]
    bundles[0][0].update(games)
    for number, (held_out, bundle) in enumerate(bundles):
        fold = Fold(loaded, held_out, bundle, settings)
        _, flagged_if_known = fold.judged_by(bundles[number - 1][1])
        for source in held_out:
            if lessons := [row for row in confirmed if row.source == source]:
                attacks.append(fold.confirm(source, lessons))
            else:
                kinds.append(fold.mark(source, flagged_if_known))
    print_table(attacks)
    print_table(kinds)


if __name__ == "__main__":
    main()
