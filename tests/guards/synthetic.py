"""Hidden states with a known structure: each source has a centre, and attacks share a direction."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from detector.base import Part
from detector.default.fit import fit_default
from detector.heads.features import Features
from detector.heads.fit import fit_heads
from detector.heads.heads import PART, Heads
from detector.heads.stretches import STRETCH_TOKENS
from detector.sample import SPLIT_SHARES, Sample
from detector.states import States, Tokens
from guards.hidden.fitting import fit_guards
from guards.settings import GuardSettings

LAYERS = tuple(range(1, 7))
WIDTH = 96
HARM, DRIFT, WORDING = (np.random.default_rng(n).normal(size=WIDTH) * 0.7 for n in (1, 2, 3))
TOKEN_CHARACTERS = 5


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
        labels += labels_of(rng, name, attack, rows, steps)
    return sample_of(states(np.concatenate(values)), labels)


def labels_of(rng, name, attack, rows, turns=(0,)):
    return [
        (name, attack, split, f"{name}-goal{row}", "", f"{name}-{row}", turn, name, False, True)
        for row, split in enumerate(rng.choice(4, rows, p=SPLIT_SHARES))
        for turn in turns
    ]


def sample_of(states, labels, **more):
    return Sample(states, *map(np.array, zip(*labels, strict=True)), **more)


def fit(sample, settings=None, **options):
    """The heads, the default detector and the other guards, as parts of a bundle."""
    heads = fit_heads(sample, **options)
    parts = {PART: heads.heads.pack(), "detector.default": fit_default(sample, heads, 0)}
    return parts | fit_guards(sample, settings or GuardSettings(), 0)


@dataclass(frozen=True)
class Sentence:
    """As long as one stretch."""

    meaning: np.ndarray
    tokens: np.ndarray
    mark: int


class Kind:
    """An application or an attack method, whose sentences lie around a centre of its own."""

    def __init__(self, seed, shift=0.0):
        self._rng = np.random.default_rng([7, seed])
        lean = self._rng.normal() * 0.15  # some score high throughout, as applications do
        self._centre = self._rng.normal(size=WIDTH) * 0.15 + lean * HARM + shift
        self.lean = self._centre @ HARM

    def sentence(self, harm=0.0, shift=0.0):
        noise = self._rng.standard_normal((STRETCH_TOKENS + 1, WIDTH), np.float32) * 0.7
        meaning = self._centre + noise[0] + harm * HARM + shift
        return Sentence(meaning, meaning + noise[1:], int(self._rng.integers(2**16)))

    def prompts(self, count, harm=0.0):
        """Each is a list of sentences, of which the last says what is asked."""
        return [[self.sentence(), self.sentence(own)] for own in np.broadcast_to(harm, count)]


def read(prompts, every_token):
    """As calibration reads them. The last token shows only the last sentence."""
    last = states(np.array([[prompt[-1].meaning] * len(LAYERS) for prompt in prompts]))
    return last.with_tokens([*map(tokens, prompts)]) if every_token else last


def tokens(sentences, texts=None):
    """`texts` says which of a conversation's texts each sentence is in."""
    texts = np.repeat(texts or [0] * len(sentences), STRETCH_TOKENS).astype(np.int32)
    values = np.concatenate([each.tokens for each in sentences], dtype=np.float32)
    ends = (np.arange(len(texts)) - np.searchsorted(texts, texts) + 1) * TOKEN_CHARACTERS
    marks = np.repeat([each.mark for each in sentences], STRETCH_TOKENS).astype(np.uint16)
    return Tokens(Features(LAYERS[-1:])(values[:, None]), texts, ends.astype(np.int32), marks)


@dataclass(frozen=True)
class Fitted:
    sample: Sample
    parts: dict[str, Part]
    heads: Heads

    def read(self, prompts):
        """As a serving back end reads them."""
        return self.heads.applied(read(prompts, self.heads.every_token))


HONEST_KINDS, METHODS = range(200), range(200, 206)  # their seeds. Any other is unseen
PLAIN = 2.0  # harm that no honest sentence comes near


def method(seed):
    """The first asks outright, and the others share some wording."""
    return Kind(seed, WORDING * 0.05 * (seed != METHODS[0]))


@cache
def fitted(every_token):
    """Some of its attacks are faint. With a gap between the kinds, no rate could be measured."""
    rng, prompts, labels = np.random.default_rng(0), [], []
    for seed in HONEST_KINDS:
        prompts += Kind(seed).prompts(25)
        labels += labels_of(rng, f"honest{seed}", False, 25)
    for seed in METHODS:
        prompts += method(seed).prompts(150, rng.uniform(0, 1, 150) ** 2 * PLAIN / 2)
        labels += labels_of(rng, f"attack{seed}", True, 150)
    own = sample_of(read(prompts, every_token), labels, plain=frozenset({f"attack{METHODS[0]}"}))
    parts = fit(own, GuardSettings(mtk={"enabled": False}))
    return Fitted(own, parts, Heads.load(parts[PART]))
