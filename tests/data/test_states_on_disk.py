"""A set of states that is too large for memory gives the same results from disk."""

from dataclasses import replace

import numpy as np

from detector.states import StoredBits
from persist3.data import standins, state_cache
from persist3.data.sampling import Loaded
from persist3.fitting.bundle import fit_bundle
from service.backends.base import ModelInfo
from service.models.reference import PROMPTS
from tests.support import invented


def test_the_bundle_is_the_same(tmp_path, monkeypatch):
    rows = standins.calibration_rows()
    conversations = [row.conversation for row in rows]
    info = ModelInfo(invented.MODEL, invented.DEPTH, invented.WIDTH, invented.LAYERS)
    states, reference = invented.states_of(conversations), invented.states_of(PROMPTS)
    monkeypatch.setattr(state_cache, "MOST_IN_MEMORY", 0)
    with state_cache.StateCache(tmp_path, "vllm", info.name) as cache:
        cache.bind(info, reference)
        cache.put(conversations, states)
        stored, repeated = cache.get(conversations), cache.get(conversations[:3] * 2, (2, 7))
    assert isinstance(stored.bits, StoredBits)
    assert np.array_equal(repeated.take(slice(3, 6)).pick([7]), states.take(slice(3)).pick([7]))
    assert repeated.finite()
    loaded = Loaded(rows, states, "vllm", info, reference)
    assert fit_bundle(replace(loaded, states=stored)).id == fit_bundle(loaded).id
