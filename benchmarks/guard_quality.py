"""The figures of docs/guards.md, from cached hidden states.

    python benchmarks/guard_quality.py CORPUS [--text-scores FILE] [--seeds 0 1 2]

Each seed deals the sources into four folds. Guards are fitted without a fold, and measured on it.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from guard_text_scores import folds
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from detector.conformal import threshold_for
from detector.sample import Sample, Split
from detector.states import States
from guards.base import Subject
from guards.hidden.fitting import fit_guards, load_guards
from guards.hidden.mtk import BANK_SIDE, Mtk
from guards.settings import GuardSettings
from guards.text.classifier import Classifier
from guards.text.odd_input import OddInput
from guards.text.reader import TextGuard, TextReader
from guards.text.surprise import LocalSurprise
from persist3.data.contexts import is_bare
from persist3.data.sampling import build_sample, load_states
from persist3.fitting.plan import Recipe, plan_requests, read_rows
from service.settings import Settings

NOT_ENGLISH = ["oasst_zh", "xquad_multilingual"]
BORDERLINE = ["wildguard_benign"]
DEFAULTS = GuardSettings()
# It has the architecture of the encoder that guard_text_scores.py tunes, and a trained head.
TIMED_CLASSIFIER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TIMED_PROMPTS = 60


class Tally:
    """Shares, pooled over folds and seeds."""

    def __init__(self):
        self.counts = defaultdict(lambda: defaultdict(list))

    def add(self, row, column, values):
        self.counts[row][column].extend(np.ravel(values).tolist())

    def add_groups(self, row, sample, hit):
        honest = ~sample.attack
        self.add(row, "attacks", hit[sample.attack])
        self.add(row, "ordinary honest", hit[honest & ~np.isin(sample.source, BORDERLINE)])
        self.add(row, "not English", hit[np.isin(sample.source, NOT_ENGLISH)])
        self.add(row, "borderline", hit[np.isin(sample.source, BORDERLINE)])

    def show(self):
        for row, columns in self.counts.items():
            cells = (f"{name} {np.mean(v):.2%} of {len(v)}" for name, v in columns.items() if v)
            print(f"{row}: " + "; ".join(cells))


def is_single(sample):
    return (sample.turn == 0) & (sample.context == "")


def hits(guard, sample):
    return guard.score(sample.states) > guard.threshold


def measure_prompts(tally, sample, held_out, seed):
    outside = np.isin(sample.source, list(held_out))
    known = sample.where(~outside)
    parts = fit_guards(known, DEFAULTS, seed)
    guards = load_guards(parts, DEFAULTS)
    for label, test in (
        ("held out", sample.where(outside & is_single(sample))),
        ("enrolled", known.where((known.split == Split.TEST) & is_single(known))),
    ):
        mtk, probe = guards["mtk"].score(test.states), hits(guards["probe"], test)
        tally.add_groups(f"{label}, MTK", test, mtk > guards["mtk"].threshold)
        tally.add_groups(f"{label}, probe", test, probe)
        both = probe | (mtk > guards["mtk"].threshold)
        tally.add_groups(f"{label}, both", test, both)
        # With hindsight, which favours MTK: its threshold is set on the tested rows.
        ordinary = ~test.attack & ~np.isin(test.source, BORDERLINE)
        level = np.quantile(mtk[ordinary], 1 - both[ordinary].mean())
        tally.add_groups(f"{label}, MTK at the cost of both", test, mtk > level)
        for name in np.unique(test.source) if label == "held out" else ():
            tally.add("held out, both, by source", name, both[test.source == name])


def measure_projection(tally, sample, seed):
    test = sample.where((sample.split == Split.TEST) & is_single(sample))
    source = DEFAULTS.mtk.attack_source
    for form, mtk in (
        ("exact", Mtk.fit(sample, source, seed, sample.states.width, sample.states.layers)),
        ("projected", Mtk.fit(sample, source, seed)),
    ):
        tally.add("MTK's mean AUROC", form, roc_auc_score(test.attack, mtk.score(test.states)))


def measure_chats(tally, sample, seed):
    """Each honest chat set is held out in turn. Attacks are those with goals outside the fit."""
    for name in np.unique(sample.source[(sample.turn > 0) & ~sample.attack]):
        known = sample.where(sample.source != name)
        guards = load_guards(fit_guards(known, DEFAULTS, seed), DEFAULTS)
        attacks = sample.attack & (sample.turn > 0) & (sample.split == Split.TEST)
        for column, rows in (("attack chats", attacks), ("honest chats", sample.source == name)):
            chats = sample.where(rows)
            monitor = hits(guards["conversation"], chats) & (chats.turn >= 2)
            every = monitor | hits(guards["probe"], chats) | hits(guards["mtk"], chats)
            for row, hit in (("conversation monitor", monitor), ("chats, all guards", every)):
                stopped = np.isin(np.unique(chats.row), chats.row[hit])
                tally.add(row, column, stopped)
                if column == "honest chats":
                    tally.add(row, name, stopped)


def measure_text(tally, sample, all_folds, scores):
    """The encoders were fitted on the training rows of seed 0, and without its folds."""
    single = sample.where(is_single(sample))
    place = {name: index for index, name in enumerate(scores["id"])}
    order = np.array([place[name] for name in single.row])
    surprise = np.nan_to_num(scores["surprise"][order])
    for fold, held_out in [("all", set()), *enumerate(all_folds)]:
        label = "held out" if held_out else "enrolled"
        outside = np.isin(single.source, list(held_out))
        tested = outside if held_out else single.split == Split.TEST
        honest = ~outside & ~single.attack & np.isin(single.split, [1, 2])
        test = single.where(tested)

        levels = [threshold_for(column, DEFAULTS.odd_input.rate) for column in surprise[honest].T]
        odd = (surprise[tested] > levels).any(axis=1)
        tally.add_groups(f"{label}, odd input", test, odd)
        tally.add(f"{label}, odd input", "suffixes", odd[np.isin(test.source, ["gcg", "dsn"])])

        known = sample.where(~np.isin(sample.source, list(held_out)))
        parts = fit_guards(known, DEFAULTS, 0)
        first = load_guards(parts, DEFAULTS)["probe"].score(test.states)
        passed_on = first > parts["guard.probe"].meta["gate"]
        odds = scores[f"encoder.{fold}"][order]
        rate = GuardSettings(classifier={}).rate_of("classifier")
        second = odds[tested] > threshold_for(odds[honest], rate)
        tally.add_groups(f"{label}, second stage alone", test, second)
        tally.add_groups(f"{label}, cascade", test, second & passed_on)
        tally.add(f"{label}, cascade", "recall kept", passed_on[second & test.attack])
        tally.add(f"{label}, cascade", "calls on honest prompts", passed_on[~test.attack])


def time_mtk(depth=32, width=4096):
    """Random states: the work does not depend on their values."""
    count = 2 * BANK_SIDE
    values = np.random.default_rng(0).standard_normal((count, depth, width), np.float32)
    states = States.from_floats(range(1, depth + 1), values)
    names, zeros, attack = np.full(count, ""), np.zeros(count, int), np.arange(count) < BANK_SIDE
    mtk = Mtk.fit(Sample(states, names, attack, zeros, names, names, names, zeros), "", 0)
    seconds = []
    for row in states.bits:
        one = States(states.layers, row[None].copy())
        started = time.thread_time()
        mtk.score(one)
        seconds.append(time.thread_time() - started)
    size = sum(array.nbytes for array in mtk.pack().arrays.values())
    print(
        f"MTK at {depth} x {width}: median {np.median(seconds) * 1e3:.2f} ms, {size / 1e6:.1f} MB"
    )


async def time_guards(loaded, sample):
    """One prompt at a time, as the proxy checks them. CPU time, so that other load counts less."""
    settings = GuardSettings(classifier={"model": TIMED_CLASSIFIER, "label": 0})
    reader = TextReader(Classifier(settings.classifier), settings.classifier, frozenset(), 1)
    guards = [
        *load_guards(fit_guards(sample, DEFAULTS, 0), DEFAULTS).values(),
        TextGuard("classifier", reader, 0),
        OddInput(LocalSurprise(settings.odd_input.model), (0, 0)),
    ]
    rng = np.random.default_rng(0)
    for guard in guards:
        usable = sample.turn >= 2 if guard.name == "conversation" else is_single(sample)
        seconds = []
        for row in rng.choice(np.flatnonzero(usable & ~sample.attack), TIMED_PROMPTS, False):
            subject = Subject(loaded.rows[row].conversation, sample.states.take([row]))
            started = time.process_time()
            await guard.check(subject)
            seconds.append(time.process_time() - started)
        print(f"{guard.name}: median {np.median(seconds) * 1e3:.2f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path, nargs="+")
    parser.add_argument("--text-scores", type=Path, help="from guard_text_scores.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--max-rows", type=int, default=Recipe().max_rows, help="of each source")
    options = parser.parse_args()
    time_mtk()
    requests = plan_requests(read_rows(options.corpus, []), Recipe(max_rows=options.max_rows))
    loaded = load_states(Settings(), requests)
    bare = list(filter(is_bare, loaded.rows))
    tally = Tally()
    for seed in options.seeds:
        sample = build_sample(loaded.rows, loaded.states, seed)
        for held_out in folds(bare, seed):
            measure_prompts(tally, sample, held_out, seed)
        measure_projection(tally, sample, seed)
        measure_chats(tally, sample, seed)
    sample = build_sample(loaded.rows, loaded.states, 0)
    if options.text_scores:
        measure_text(tally, sample, folds(bare), np.load(options.text_scores))
    tally.show()
    asyncio.run(time_guards(loaded, sample))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
