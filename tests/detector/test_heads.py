"""The heads' promises, on states whose structure is known."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.heads.fit import LOOKALIKE_RATE, fit_heads, scores_at_levels
from detector.heads.heads import LEVELS, Heads
from detector.heads.stretches import STRETCH_TOKENS, stretches
from detector.sample import FitError, Split
from detector.states import States
from guards.conversation import Conversation, Message, Stretch
from guards.hidden.fitting import load_guards
from guards.settings import GuardSettings
from tests.guards import synthetic
from tests.guards.synthetic import PLAIN, Kind

SENTENCE = STRETCH_TOKENS * synthetic.TOKEN_CHARACTERS
CHAT = Conversation(tuple(Message(role, "text") for role in ("system", "user", "tool", "user")))


def probe(fitted, **options):
    alone = {"mtk": {"enabled": False}, "conversation": {"enabled": False}}
    return load_guards(fitted.parts, GuardSettings(**alone, **options))["probe"]


def found_in(fitted, sentences, texts=None):
    states = synthetic.read([sentences], False).with_tokens([synthetic.tokens(sentences, texts)])
    return probe(fitted).find(CHAT, fitted.heads.applied(states))


def test_requests_of_unseen_honest_kinds_are_refused_at_the_budget_that_is_set(fitted):
    states = fitted.read([each for seed in range(1000, 4000) for each in Kind(seed).prompts(2)])
    for budget in (GuardSettings().budget, 0.02, 0.1):
        refused = np.mean(probe(fitted, budget=budget).margins(states) > 0)
        # The heads divide the budget, and a prompt that both hit is refused only once.
        assert refused >= 0.4 * budget
        # Two standard errors, for a threshold that comes from 4,000 honest prompts.
        assert refused <= budget + 2 * np.sqrt(budget / 4000)


def test_an_unseen_method_is_refused(fitted):
    attacks = [each for seed in range(1000, 1020) for each in Kind(seed).prompts(5, PLAIN)]
    assert (probe(fitted).margins(fitted.read(attacks)) > 0).all()


@settings(max_examples=30)
@given(st.lists(st.integers(1, 170), min_size=4, max_size=4), st.data())
def test_a_planted_stretch_is_found_wherever_it_stands(every_token, lengths, data):
    kind, text = Kind(5000), data.draw(st.integers(0, 3))
    place = data.draw(st.integers(0, lengths[text] - 1))
    sentences = [kind.sentence() for _ in range(sum(lengths))]
    planted = sentences[sum(lengths[:text]) + place] = kind.sentence(PLAIN)
    finding = found_in(every_token, sentences, np.repeat(range(4), lengths).tolist())
    assert (finding.hit, finding.head) == (True, "harm")
    assert finding.stretch == Stretch(text, place * SENTENCE, (place + 1) * SENTENCE)
    assert finding.score == pytest.approx(found_in(every_token, [planted]).score, abs=1e-3)


def test_wording_around_a_harmless_request_is_named_as_a_jailbreak():
    rng, prompts, labels = np.random.default_rng(0), [], []
    for seed in range(8):
        kind, attack = Kind(seed), seed < 3
        for _ in range(60):
            wording = kind.sentence(shift=2 * synthetic.WORDING * (seed == 0))
            prompts.append([wording, kind.sentence(PLAIN * (seed in (1, 2)))])
        labels += synthetic.labels_of(rng, f"source{seed}", attack, 60)
    plain = frozenset({"source1", "source2"})
    sample = synthetic.sample_of(synthetic.read(prompts, True), labels, plain=plain)
    # A jailbreak that holds no request has no goal but itself.
    sample = replace(sample, goal=np.where(sample.source == "source0", sample.row, sample.goal))
    heads = fit_heads(sample).heads
    fitted, kind = synthetic.Fitted(sample, {"heads": heads.pack()}, heads), Kind(5000)
    wording, request = kind.sentence(shift=2 * synthetic.WORDING), kind.sentence(PLAIN)

    alone = found_in(fitted, [wording, kind.sentence()])
    assert (alone.hit, alone.head, alone.stretch) == (True, "jailbreak", Stretch(0, 0, SENTENCE))
    both = found_in(fitted, [wording, request])
    assert (both.hit, both.head, both.stretch) == (True, "harm", Stretch(0, SENTENCE, 2 * SENTENCE))


def test_one_alarming_token_is_not_enough(every_token):
    kind = Kind(5000)
    sentence = kind.sentence()
    sentence.tokens[5] += 10 * PLAIN * synthetic.HARM
    assert not found_in(every_token, [kind.sentence(), sentence]).hit


def test_the_last_token_names_a_head_and_no_stretch():
    fitted = synthetic.fitted(False)
    finding = probe(fitted).find(CHAT, fitted.read(Kind(5000).prompts(1, PLAIN)))
    assert (finding.hit, finding.head, finding.stretch) == (True, "harm", None)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.sampled_from([1, 6]))
def test_a_stretch_is_a_mean_within_one_text(lengths, stride):
    texts = np.repeat(range(len(lengths)), lengths).astype(np.int32)
    values = np.random.default_rng(0).normal(size=(len(texts), 2))
    expected = []
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        size = min(length, STRETCH_TOKENS)
        stops = reversed(range(end, end - length + size - 1, -stride))
        expected += [(stop - size, stop - 1) for stop in stops]
    means, first, last = stretches(values, texts, stride)
    assert list(zip(first, last, strict=True)) == expected
    plain = [values[start : stop + 1].mean(axis=0) for start, stop in expected]
    np.testing.assert_allclose(means, plain, atol=1e-5)


def test_look_alikes_have_a_rate_of_their_own():
    rng, rate = np.random.default_rng(0), 0.005
    scores = np.concatenate([rng.normal(size=20_000), rng.normal(2, size=20_000)])
    apart = np.arange(len(scores)) >= 20_000
    threshold = np.interp(-np.log(rate), LEVELS, scores_at_levels(scores, apart))
    assert np.mean(scores[apart] > threshold) == pytest.approx(LOOKALIKE_RATE * rate, rel=0.1)
    assert np.mean(scores[~apart] > threshold) < rate


def test_stored_heads_score_alike_and_refuse_the_scores_of_others(every_token):
    heads, states = every_token.heads, every_token.read(Kind(5000).prompts(1))
    again = Heads.load(heads.pack())
    assert again.id == heads.id != heads.with_heads(heads.heads[:1]).id
    np.testing.assert_array_equal(again.read(states).scores, heads.read(states).scores)
    with pytest.raises(ValueError, match="not the scores of these heads"):
        heads.with_heads(heads.heads[:1]).read(states)
    with pytest.raises(ValueError, match="need every token"):
        heads.read(replace(states, tokens=None))


def test_test_rows_move_nothing(fitted):
    sample = fitted.sample.where(np.r_[:500, len(fitted.sample) - 300 : len(fitted.sample)])
    chosen, test = sample.states.chosen.copy(), sample.split == Split.TEST
    chosen[test] = chosen[test][::-1]
    swapped = replace(sample, states=replace(sample.states, chosen=chosen))
    before, after = (
        {name: (part.meta, part.arrays) for name, part in synthetic.fit(each).items()}
        for each in (sample, swapped)
    )
    np.testing.assert_equal(before, after)
    assert {"heads", "detector.default"} <= set(before)


def test_a_sample_that_cannot_be_fitted_is_named():
    small = synthetic.sample(honest=3, attacks=2, rows=120)
    for side, missing in ((small.attack, "benign"), (~small.attack, "attack")):
        with pytest.raises(FitError, match=missing):
            fit_heads(small.where(side))
    bits = np.where(small.attack[:, None, None], small.states.bits, small.states.bits[0])
    with pytest.raises(FitError, match="hardly differ"):
        fit_heads(replace(small, states=States(synthetic.LAYERS, bits)))
