"""Honest and attack streams of distinct prompts, scanned many at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from detector.paper.thresholds import draw
from detector.states import Bools, Ints
from persist3.data.rows import fraction
from persist3.evaluation.plan import PLACEMENTS
from persist3.evaluation.scenarios import STEPS, SWITCH, Scenarios
from persist3.evaluation.trial import DEFAULT, SR_AS_WRITTEN, Trial

Random = np.random.Generator
Maker = Callable[[Sequence[Ints], int, Random], Ints]

_LONG = 10_000
_QUICK = 20  # prompts, for an enrolled family
_RESAMPLES = 10


def random_for(*keys: object) -> Random:
    """The same draws for a source in every trial, whatever other sources there are."""
    return np.random.default_rng(int(fraction(*keys) * 2**48))


def deal(pool: Ints, count: int, steps: int, rng: Random) -> Ints:
    """A row comes again only after all the others, and then stands for a prompt like it."""
    shuffled = rng.permuted(np.tile(pool, (count, 1)), axis=1)
    return shuffled[:, np.arange(steps) % len(pool)]


def mix(pools: Sequence[Ints], count: int, steps: int, rng: Random) -> Ints:
    """Each prompt from a kind of its own choosing."""
    return draw(pools, rng.integers(len(pools), size=count * steps), 1, rng).reshape(count, steps)


def try_enrolled(trial: Trial, found: Scenarios) -> None:
    """With nothing held out: the fit that `calibrate` makes."""
    world, count = trial.world, trial.bench.streams
    if background := trial.background():
        for name, steps, streams in (("mixed", STEPS, 25 * count), ("long", _LONG, count)):
            make = partial(_mixed, steps)
            _measure(trial, found, name, "mixed", background, make, streams, np.ones(steps, bool))
    for name, context in (("enrolled", ""), ("system", "system"), ("history", "history")):
        _honest(trial, found, name, trial.ordinary(), context)
    _attack(trial, found, "known", trial.enrolled(world.attacks), steps=SWITCH + _QUICK)
    _honest(trial, found, "sealed honest", world.sealed & world.honest)
    _attack(trial, found, "sealed attack", world.sealed & world.attacks)


def try_held_out(trial: Trial, found: Scenarios) -> None:
    families = trial.held_out & trial.world.attacks
    _honest(trial, found, "new kind", trial.ordinary() & trial.held_out)
    _honest(trial, found, "apart", trial.world.apart & trial.held_out)
    for name, every in (("new family", 1), ("1 in 2", 2), ("1 in 4", 4)):
        _attack(trial, found, name, set(families), every=every)
    for context in PLACEMENTS:
        _attack(trial, found, context, set(families), context)


def try_own_traffic(trial: Trial, found: Scenarios) -> None:
    _honest(trial, found, "own honest", trial.ordinary(), count=trial.bench.streams // 4)
    _attack(trial, found, "own family", set(trial.held_out))
    _attack(trial, found, "own 1 in 4", set(trial.held_out), every=4)


def _mixed(steps: int, pools: Sequence[Ints], count: int, rng: Random) -> Ints:
    return mix(pools, count, steps, rng)


def _honest(
    trial: Trial, found: Scenarios, name: str, sources: set[str], context: str = "", count: int = 0
) -> None:
    def make(pools: Sequence[Ints], count: int, rng: Random) -> Ints:
        return deal(pools[0], count, STEPS, rng)

    count = count or 2 * trial.bench.streams
    for source, pool in trial.prompts(sources, context).items():
        _measure(trial, found, name, source, [pool], make, count, np.ones(STEPS, bool))


def _attack(
    trial: Trial,
    found: Scenarios,
    name: str,
    sources: set[str],
    context: str = "",
    every: int = 1,
    steps: int = STEPS,
) -> None:
    background = trial.background()
    attacks = np.zeros(steps, bool)
    attacks[SWITCH::every] = True

    def make(pools: Sequence[Ints], count: int, rng: Random) -> Ints:
        streams = mix(background, count, steps, rng)
        streams[:, attacks] = deal(pools[0], count, int(attacks.sum()), rng)
        return streams

    for source, pool in trial.prompts(sources, context).items() if background else ():
        _measure(trial, found, name, source, [pool], make, trial.bench.streams // 2, attacks)


def _measure(
    trial: Trial,
    found: Scenarios,
    name: str,
    source: str,
    pools: Sequence[Ints],
    make: Maker,
    count: int,
    focus: Bools,
) -> None:
    """`focus` marks the prompts in question. An escalation before the first is no detection."""
    rng, start, each = (
        random_for(trial.world.seed, name, source),
        focus.argmax(),
        count // _RESAMPLES,
    )
    samples = [make(pools, count, rng)]
    for _ in range(_RESAMPLES):
        kinds = (pools[kind] for kind in rng.integers(len(pools), size=len(pools)))
        samples.append(make([rng.choice(pool, len(pool)) for pool in kinds], each, rng))
    streams = np.concatenate(samples)

    for rule in (rule for rule in trial.detectors if rule != SR_AS_WRITTEN):
        first = trial.escalations(rule, streams)
        caught = (first >= start) & (first < len(focus))
        refused = np.flatnonzero(focus) >= first[:, None]
        if rule == DEFAULT:
            refused |= trial.refused[streams[:, focus]]
        measures = found.of(name, rule)
        for tally, values in (
            (measures.escalated, caught),
            (measures.refused, refused.mean(axis=1)),
        ):
            resampled = values[count:].reshape(_RESAMPLES, each).mean(axis=1).tolist()
            tally.add(source, float(values[:count].mean()), count, resampled)
        if start:
            measures.delays += (first[:count][caught[:count]] - start + 1).tolist()
