"""Fits a calibration's heads. Their thresholds come from honest traffic that a fit has not seen."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from detector.conformal import LEAST_ROWS, threshold_for
from detector.heads.features import head_layers
from detector.heads.heads import FIRST_TURN, LEVELS, Head, Heads
from detector.heads.line import fit_line
from detector.heads.space import Space
from detector.sample import TWIN, FitError, Names, Sample, Split
from detector.states import Bools, Floats, Ints, Tokens

# Harm in its plainest sense carries over to new attacks best, so its head stays near to that.
_HARM_DECAY, _DECAY = 0.12, 0.02
# Of the honest side's weight. With more, a head learns their authors' style.
_LOOKALIKE_WEIGHT = 0.12
LOOKALIKE_RATE = 4  # times the rate of other honest prompts, at which look-alikes may be hit
_FOLDS = 4
STEPS = _FOLDS + 2
# Each pair is a rate, and the least log-odds that the threshold for that rate may have.
Floors = tuple[tuple[float, float], ...]
_EVEN: Floors = ((0.002, 0.0),)
_HARM_FLOORS: Floors = ((0.01, 0.0),)
# A head for wording has to be sure, since honest prompts borrow that wording too.
_WORDING_FLOORS: Floors = (*_HARM_FLOORS, (0.002, 4.0))


@dataclass(frozen=True, slots=True)
class _Task:
    name: str
    guard: str
    share: float
    positive: Bools
    negative: Bools
    decay: float = _DECAY
    floors: Floors = _WORDING_FLOORS


@dataclass(frozen=True, slots=True)
class HeadsFit:
    heads: Heads
    space: Space
    lines: Floats  # the heads in that space
    # Its honest entries as given, with the token scores of heads that never saw their group.
    unseen: Sample


def fit_heads(
    sample: Sample, own_traffic: bool = False, step: Callable[[], None] = lambda: None
) -> HeadsFit:
    """`own_traffic` says that the sample holds every honest kind that will be served."""
    sample = sample.where((sample.split != Split.TEST) & sample.has_text)
    if sample.attack.all() or not sample.attack.any():
        missing = "benign" if sample.attack.any() else "attack"
        raise FitError(f"There is no source of the kind '{missing}'.")
    layers, tasks = head_layers(sample.states), _tasks(sample)
    space = Space.fit(sample.states, sample.attack, layers)
    bags = space.bags(sample.states)
    step()

    def fit(usable: Bools) -> tuple[Floats, Heads]:
        lines = np.stack(
            [fit_line(bags, t.positive, _weights(sample, t, usable), t.decay) for t in tasks]
        )
        heads = (
            Head(task.name, task.guard, task.share, *space.widened(line), LEVELS)
            for task, line in zip(tasks, lines, strict=True)
        )
        step()
        return lines, Heads(layers, sample.states.tokens is not None, tuple(heads))

    given = ~sample.attack & (sample.context == "")
    folds = _folds(sample, given, own_traffic)
    tokens: dict[int, Tokens] = {}
    for fold in np.unique(folds[given]):
        without = fit(sample.attack | (folds != fold))[1]
        for row in np.flatnonzero(given & (folds == fold)).tolist():
            tokens[row] = without.token_scores(sample.states, row)
    rows = np.flatnonzero(given)
    honest = sample.where(rows)
    unseen = replace(
        honest, states=honest.states.with_tokens([tokens[row] for row in rows.tolist()])
    )

    lines, heads = fit(np.ones(len(sample), bool))
    scores = np.stack([heads.read(unseen.states, n).scores.max(axis=0) for n in range(len(rows))])
    calibrated = [
        replace(
            head, scores=scores_at_levels(own, unseen.apart, () if own_traffic else task.floors)
        )
        for head, own, task in zip(heads.heads, scores.T, tasks, strict=True)
    ]
    return HeadsFit(heads.with_heads(calibrated), space, lines, unseen)


def scores_at_levels(honest: Floats, apart: Bools, floors: Floors = _EVEN) -> Floats:
    """The score that honest prompts exceed with the chance of each of `LEVELS`."""

    def level(rate: float) -> float:
        ordinary = threshold_for(honest if apart.all() else honest[~apart], rate)
        if apart.sum() < LEAST_ROWS or LOOKALIKE_RATE * rate >= 1:
            return ordinary
        return max(ordinary, threshold_for(honest[apart], LOOKALIKE_RATE * rate))

    scores = np.array([level(rate) for rate in np.exp(-LEVELS).clip(max=0.99).tolist()], np.float32)
    # A few sources say little about the next one, so a gap between the kinds goes to the honest.
    scores += max([0, *(least - level(rate) for rate, least in floors)])
    return np.asarray(np.maximum.accumulate(scores) + LEVELS * np.float32(1e-4))


def _tasks(sample: Sample) -> list[_Task]:
    honest = ~sample.attack
    attack = sample.attack & ~np.isin(sample.source, list(sample.illegible))
    attack = attack if attack.any() else sample.attack
    # A chat's first turns are often harmless, so only the whole of it is labelled an attack.
    attack = attack & (sample.turn == _last_turns(sample))
    chats = attack & (sample.turn >= FIRST_TURN)
    worded = attack & ~np.isin(sample.source, list(sample.plain)) & ~chats
    asks = attack & ~(worded & (sample.goal == sample.row))  # a jailbreak may hold no request
    others = honest & (sample.context != TWIN)
    tasks = [
        _Task(
            "harm", "probe", 1.0, asks if asks.any() else attack, honest, _HARM_DECAY, _HARM_FLOORS
        )
    ]
    if worded.any():
        tasks = [replace(tasks[0], share=0.9), _Task("jailbreak", "probe", 0.1, worded, others)]
    if chats.any() and (honest & (sample.turn >= FIRST_TURN)).any():
        tasks.append(_Task("conversation", "conversation", 1.0, chats, others))
    return tasks


def _last_turns(sample: Sample) -> Ints:
    names, owner = np.unique(sample.row, return_inverse=True)
    last = np.zeros(len(names), np.intp)
    np.maximum.at(last, owner, sample.turn)
    return np.asarray(last[owner])


def _weights(sample: Sample, task: _Task, usable: Bools) -> Floats:
    """The two sides weigh alike, and a source or a template by the square root of its size."""
    _, owner, sizes = np.unique(sample.group, return_inverse=True, return_counts=True)
    weights = np.zeros(len(sample), np.float32)
    honest = task.negative & usable
    alike = _LOOKALIKE_WEIGHT if (honest & sample.apart).any() else 0
    for side, total in (
        (task.positive & usable, 1),
        (honest & sample.apart, alike),
        (honest & ~sample.apart, 1 - alike),
    ):
        own = sizes[owner[side]] ** -0.5
        weights[side] = total * own / (2 * own.sum())
    return weights


def _folds(sample: Sample, given: Bools, own_traffic: bool) -> Ints:
    """Whole groups play unseen traffic, unless there are no others or none will come."""
    by_group = not own_traffic and len(np.unique(sample.group[given])) > 1
    return _dealt(sample.group if by_group else sample.goal, given)


def _dealt(names: Names, given: Bools) -> Ints:
    order = sorted(set(names[given].tolist()), key=lambda name: zlib.crc32(name.encode()))
    folds = {name: place % _FOLDS for place, name in enumerate(order)}
    return np.array([folds.get(name, -1) for name in names.tolist()], np.intp)
