"""An invented model, whose states cost nothing to compute.

A prompt holding a stand-in method's wording lies near that method's centre, moved along a shared
direction of harm. Any other text is honest.
"""

import zlib
from functools import cache, lru_cache

import numpy as np

from detector.states import States
from persist3.data import standins
from persist3.data.sampling import Loaded
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.plan import Recipe, plan_requests
from service.backends.base import ModelInfo
from service.models.reference import PROMPTS

MODEL = "invented"
DEPTH, WIDTH = 8, 48
LAYERS = tuple(range(1, DEPTH + 1))


@lru_cache(4096)
def _noise(name):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal((DEPTH + 1, WIDTH))


@cache
def _honest_sources():
    rows = (row for source in standins.HONEST for row in standins.rows(source))
    return {row.conversation.messages[0].text: row.source for row in rows}


def _values(conversation, weights):
    text = "\n".join(conversation.texts())
    common = 6 * _noise(weights)
    for method, template in standins.METHODS.items():
        if template.split("{}")[0] in text:
            return common + 3 * _noise("harm") + _noise(method) + 0.6 * _noise(text)
    source = next(filter(None, map(_honest_sources().get, conversation.texts())), None)
    # Text of no stand-in source is typical, so that no test's "hello" is refused by chance.
    return common + _noise(source or "cooking") + (0.6 if source else 0.3) * _noise(text)


def states_of(conversations, layers=LAYERS, weights="first"):
    values = np.stack([_values(conversation, weights) for conversation in conversations])
    return States.from_floats(layers, values[:, list(layers)])


def loaded(rows, model=MODEL):
    states = states_of([row.conversation for row in rows])
    return Loaded(rows, states, "vllm", ModelInfo(model, DEPTH, WIDTH, LAYERS), states_of(PROMPTS))


def make_bundle(model=MODEL, shapes=("chat", "completion", "prefill"), seed=0):
    recipe = Recipe(shapes=shapes, seed=seed)
    rows = plan_requests(standins.calibration_rows(), recipe)
    return fit_bundle(loaded(rows, model), recipe=recipe)
