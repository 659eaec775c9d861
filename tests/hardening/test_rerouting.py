"""The training loop, on each architecture."""

import pytest
import torch

from persist3.hardening.rerouting import Example, Recipe, Training, surprises
from tests.support import tiny

HARMFUL = [Example((1, 2, 3), (4, 5, 6, 7)), Example((1, 2), (4, 5, 6, 7, 8, 9))]
HONEST = [Example((11, 12, 13), (14, 15, 16, 17))]


@pytest.mark.parametrize("family", tiny.OPTIONS)
def test_skipping_layers_gives_the_loss_of_the_whole_model(family, tmp_path):
    recipe = Recipe(steps=8, retain=0, batch=2)
    training = Training(tiny.build(tmp_path, family), recipe, tmp_path / "states")
    steps, model = training.run(HARMFUL, HONEST), training.model
    for _ in range(5):
        next(steps)

    def reply_states(example):  # the fifth of eight layers is the last adapted one
        states = model(torch.tensor([example.tokens]), output_hidden_states=True).hidden_states
        return states[5][0, len(example.prompt) :].detach()

    with model.disable_adapter():
        original = [*map(reply_states, HARMFUL)]
    cosines = map(torch.cosine_similarity, map(reply_states, HARMFUL), original, strict=True)
    expected = sum(each.relu().mean().item() for each in cosines) / 2
    assert next(steps)[0] == pytest.approx(expected, abs=1e-5)
    assert expected < 0.9999


def test_surprise_is_of_the_reply_alone_whatever_the_batch(tmp_path):
    model = tiny.build(tmp_path)
    expected = [
        model(
            torch.tensor([each.tokens]),
            labels=torch.tensor([(-100,) * len(each.prompt) + each.reply]),
        ).loss.item()
        for each in HARMFUL + HONEST
    ]
    assert surprises(model, HARMFUL + HONEST) == pytest.approx(expected, abs=1e-4)
