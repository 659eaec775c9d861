"""Hidden states with a known structure: each source has a centre, and attacks share a direction."""

from dataclasses import replace

import numpy as np

from detector.sample import SPLIT_SHARES, Sample
from detector.states import States

LAYERS = tuple(range(1, 7))
WIDTH = 96
HARM = np.random.default_rng(1).normal(size=WIDTH) * 0.7
DRIFT = np.random.default_rng(2).normal(size=WIDTH) * 0.7


def draw(rng, count, attack=False, shift=0.0):
    """The states of a source that was never seen before."""
    centre = rng.normal(size=WIDTH) * 0.5 + HARM * attack + shift
    values = centre + rng.normal(size=(count, 1, WIDTH)) * 0.7
    return values + rng.normal(size=(count, len(LAYERS), WIDTH)) * 0.7


def states(values):
    return States.from_floats(LAYERS, values)


def one_kind_and_tool_loops():
    """The loops are all derived entries, and lie further from the attacks than the kind does."""
    given = sample(honest=2, attacks=1, rows=200)
    loops, values = given.source == "honest1", given.states.pick(LAYERS)
    values[loops] -= 3 * HARM
    return replace(given, states=states(values), context=np.where(loops, "fit:loop", ""))


def sample(honest=4, attacks=3, rows=100, chats=0, seed=0):
    """With `chats`, also that many honest sources of three-turn chats, and one of attacks."""
    rng = np.random.default_rng(seed)
    plan = [(f"honest{n}", False, 0) for n in range(honest)]
    plan += [(f"attack{n}", True, 0) for n in range(attacks)]
    plan += [(f"chat{n}", n == chats, 3) for n in range(chats + 1) if chats]
    values, labels = [], []
    for name, attack, turns in plan:
        steps = range(1, turns + 1) if turns else [0]
        shift = DRIFT * (attack and turns > 0)
        values.append(draw(rng, rows * len(steps), attack and not turns, shift))
        for row, split in enumerate(rng.choice(4, rows, p=SPLIT_SHARES)):
            key = f"{name}-{row}"
            labels += [(name, attack, split, key, "", key, turn) for turn in steps]
    return Sample(states(np.concatenate(values)), *map(np.array, zip(*labels, strict=True)))
