from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from detector.states import States
from guards.hidden.forest import DEPTH, Forest
from guards.hidden.mtk import Bank, Mtk
from tests.guards import synthetic


def line_bank(attack):
    """Entries at 0, 1, 2 and so on, in one dimension of one layer."""
    values = np.arange(len(attack), dtype=np.float32).reshape(-1, 1, 1)
    return Bank.fit(values, np.array(attack), 1, np.random.default_rng(0))


def test_ranks_match_a_hand_worked_case():
    bank = line_bank([1, 1, 0, 1] + [0] * 11)
    # From the left the honest entries come 3rd, and 5th to 13th. From the right, 1st to 10th.
    assert bank.ranks(np.float32([[[-1]], [[20]]])).tolist() == [[3 + 81], [55]]


def test_a_member_does_not_count_itself():
    bank = line_bank([0, 1] + [0] * 11)
    assert bank.ranks(np.float32([[[0]]]), members=True).tolist() == [[sum(range(2, 12))]]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(2, 40))
def test_ranks_are_those_of_a_plain_argsort(seed, width):
    rng = np.random.default_rng(seed)
    attack = rng.permutation(40) < 18
    bank = Bank.fit(rng.normal(size=(40, 3, width)).astype(np.float32), attack, width, rng)
    query = rng.normal(size=(1, 3, width)).astype(np.float32)
    points = (bank.points * bank.step + bank.centre) * bank.signs
    order = np.linalg.norm(points - query[0, :, None], axis=2).argsort(axis=1)
    expected = [(np.flatnonzero(~attack[layer])[:10] + 1).sum() for layer in order]
    assert bank.ranks(query)[0].tolist() == expected


def typical(rows):
    if rows <= 2:
        return float(rows == 2)
    return 2 * (np.log(rows - 1) + 0.5772) - 2 * (rows - 1) / rows


def test_the_forest_scores_as_walking_each_tree_would():
    rng = np.random.default_rng(0)
    rows = rng.integers(55, 400, (60, 4)).astype(np.uint16)
    forest = Forest.fit(rows, rng)
    for query in np.uint16([[200, 220, 210, 230], [4000, 55, 4000, 55]]):
        lengths = []
        for features, cuts in zip(forest.features, forest.cuts, strict=True):
            node, depth, here = 1, 0, rows
            while depth < DEPTH and len(here) > 1:
                right = query[features[node]] > cuts[node]
                here = here[(here[:, features[node]] > cuts[node]) == right]
                node, depth = 2 * node + int(right), depth + 1
            lengths.append(depth + typical(len(here)) - 1)
        expected = 2 ** (-np.mean(lengths) / typical(len(rows)))
        assert forest.score(query[None])[0] == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def sample():
    return synthetic.sample()


def test_projecting_the_bank_keeps_its_power(sample):
    test = sample.where(sample.split == 3)
    exact, projected = (
        roc_auc_score(test.attack, Mtk.fit(sample, "", 0, size).score(test.states))
        for size in (synthetic.WIDTH, 64)
    )
    assert exact > 0.95
    assert projected > exact - 0.01


def test_a_prompt_scores_the_same_alone_in_a_batch_and_from_a_bundle(sample):
    mtk = Mtk.fit(sample, "", 0)
    loaded = Mtk.load(mtk.pack())
    alone = [loaded.score(sample.states.take(slice(n, n + 1)))[0] for n in range(0, 700, 50)]
    assert alone == pytest.approx(mtk.score(sample.states)[::50], abs=2e-3)


def test_the_bank_holds_the_named_attack_source_or_else_all(sample):
    training = sample.split == 0
    named, unnamed = (Mtk.fit(sample, name, 0).bank for name in ("attack1", "direct_request"))
    assert named.attack.sum() == (training & (sample.source == "attack1")).sum()
    assert unnamed.attack.sum() == (training & sample.attack).sum()


def test_a_deep_model_keeps_its_choice_of_layers_when_refitted_on_them(sample):
    bits = np.tile(sample.states.bits, (1, 13, 1))
    layers = Mtk.fit(replace(sample, states=States(tuple(range(1, 79)), bits)), "", 0).layers
    assert len(layers) == 8
    assert layers[-1] == 78
    fewer = replace(sample, states=States(layers, bits[:, np.array(layers) - 1]))
    assert Mtk.fit(fewer, "", 0).layers == layers
