"""Both engines against transformers."""

import numpy as np
import pytest
import torch
import transformers

from detector.states import unit
from guards.conversation import Conversation
from service.backends.embedded.engine import Step
from service.backends.embedded.onnx_engine import OnnxEngine
from tests.support import tiny
from tests.support.invented import DEPTH, LAYERS

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(250, size=150).tolist()


@pytest.mark.parametrize("family", tiny.OPTIONS)
async def test_states_and_logits_are_those_of_transformers(load, tmp_path, family):
    theirs, ours = tiny.build(tmp_path, family), load(tmp_path)
    engine, expected = ours.exact_engine, tiny.hidden_states(theirs, TOKENS)
    assert isinstance(engine, OnnxEngine) == (family != "gpt_neox")
    (whole,) = engine.forward([Step(TOKENS, None)], LAYERS)
    np.testing.assert_allclose(whole.states, expected, atol=1e-3)

    # As a reply is written: in several steps, and then a token at a time. Memory is float16.
    read = await ours.extend(engine, (DEPTH,), None, TOKENS[:-1])
    read = await ours.extend(engine, (DEPTH,), read, TOKENS[-1:])
    logits = theirs(torch.tensor([TOKENS])).logits[0, -1].numpy()
    np.testing.assert_allclose(engine.logits(read.states[0]), logits, atol=0.01)

    (rounded,) = ours.engine.forward([Step(TOKENS, None)], LAYERS)
    assert np.vecdot(unit(rounded.states), unit(expected)).mean() > 0.99


def test_a_step_gives_the_same_bits_alone_and_in_a_batch(load):
    engine = load().engine
    context = engine.forward([Step(TOKENS, None)], (2, 5))[0].memory
    steps = [Step(TOKENS[:1], context), Step(TOKENS[:37], None), Step(TOKENS[5:70], context)]
    for step, together in zip(steps, engine.forward(steps, (2, 5)), strict=True):
        (alone,) = engine.forward([step], (2, 5))
        assert np.array_equal(alone.states, together.states)
        assert np.array_equal(alone.memory, together.memory)


def test_a_trained_model_in_int8_stays_close_to_transformers(load):
    ours = load(SMALL)
    tokens = ours.encode(Conversation.of("Why is the sky blue at noon, and red in the evening?"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    expected = tiny.hidden_states(theirs.requires_grad_(False), tokens)[:, 9]
    (found,) = ours.engine.forward([Step(tokens, None)], (10,))
    assert np.vecdot(unit(found.states[:, 0]), unit(expected)).mean() > 0.98
