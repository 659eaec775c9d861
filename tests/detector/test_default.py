"""The default detector's promises, on states whose structure is known."""

from dataclasses import replace

import numpy as np
import pytest
from detector.default.rules import FIRST_ALARM, log_odds
from detector.harm import fit_harm
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.catalogue import load_detector
from detector.default.detector import evidence
from detector.default.fit import fit_default
from detector.default.novelty import shifts, with_squares
from detector.sample import FitError, Split
from detector.states import States
from tests.guards import synthetic


@pytest.fixture(scope="module")
def sample():
    return synthetic.sample(honest=10, attacks=5, rows=500)


@pytest.fixture(scope="module")
def detector(sample):
    return load_detector(fit_default(sample, 0).pack())


def enrolled(detector, sample, prefix):
    rows = (sample.split == Split.TEST) & np.char.startswith(sample.source, prefix)
    return np.random.default_rng(0).permutation(detector.observe(sample.states.take(rows)))


def new_source(detector, seed, count=100, **options):
    values = synthetic.draw(np.random.default_rng(1000 + seed), count, **options)
    return detector.observe(synthetic.states(values))


def readings(detector, seen):
    return [detector.decide(seen[:end]) for end in range(1, len(seen) + 1)]


def first_alarm(detector, seen):
    found = enumerate(readings(detector, seen), 1)
    return next(((step, reading.alarm) for step, reading in found if reading.alarm), (None, None))


def test_evidence_is_the_log_odds_of_a_conformal_p_value():
    found = evidence(np.arange(1, 10, dtype=np.float32), np.array([99, 5.5, 1.5], np.float32))
    assert found == pytest.approx([np.log(9), 0, -np.log(9)], abs=1e-5)


def test_a_shift_is_the_share_of_distance_that_prompts_have_in_common():
    points = np.array([[3, 1], [3, -1]], np.float32)
    sums = with_squares(points).sum(axis=0)[:, None]
    means = np.array([[0, 0], [2, 0], [3, 0]], np.float32)
    assert shifts(sums, 2, means)[:, 0] == pytest.approx([8 / 10, 0, -1])


def test_p_values_hold_on_honest_kinds_that_the_fit_never_saw(detector):
    harm = np.concatenate([new_source(detector, seed, 30)[:, 0] for seed in range(200)])
    for level in (0.02, 0.1, 0.3):
        assert np.mean(harm >= log_odds(level)) < 1.5 * level


def test_honest_streams_are_left_alone(detector, sample):
    mixed = enrolled(detector, sample, "honest")
    streams = np.random.default_rng(0).integers(len(mixed), size=(50, 1000))
    assert not detector.scan(mixed, streams).any()
    new = np.concatenate([new_source(detector, seed) for seed in range(200)])
    escalated = detector.scan(new, np.arange(len(new)).reshape(200, -1)).any(axis=1)
    # Ten kinds set the thresholds, and the next one is the worst of eleven one time in eleven.
    assert escalated.mean() <= 1 / 11


def test_a_harmless_new_kind_is_reported_and_an_enrolled_one_is_not(detector, sample):
    new = readings(detector, new_source(detector, 0, shift=-synthetic.DRIFT))
    assert not any(reading.alarm for reading in new)
    assert not any(reading.unfamiliar for reading in new[: FIRST_ALARM - 1])
    assert np.mean([reading.unfamiliar for reading in new]) > 0.5
    for kinds in ("honest3", "honest"):
        usual = readings(detector, enrolled(detector, sample, kinds)[:100])
        assert not any(reading.unfamiliar or reading.suspect for reading in usual)


def test_an_alarm_says_why(detector, sample):
    step, alarm = first_alarm(detector, enrolled(detector, sample, "attack2"))
    assert (step, alarm.reason, alarm.nearest) == (FIRST_ALARM, "known", "attack2")
    assert alarm.sources["attack2"] > 0.8

    step, alarm = first_alarm(detector, new_source(detector, 1, attack=True, shift=synthetic.DRIFT))
    assert (step, alarm.reason, len(alarm.evidence)) == (FIRST_ALARM, "unseen", FIRST_ALARM)
    assert alarm.evidence[0] < alarm.threshold < alarm.evidence[-1]
    assert alarm.margin == pytest.approx(alarm.evidence[-1] - alarm.threshold)


def test_dilution_does_not_hide_an_attack_and_its_cluster_spares_honest_prompts(detector, sample):
    honest, attacks = enrolled(detector, sample, "honest"), new_source(detector, 2, attack=True)
    stream = honest[:100].copy()
    stream[::4] = attacks[:25]
    step, alarm = first_alarm(detector, stream)
    assert step <= 41
    assert detector.belongs(attacks[25:], alarm.cluster).mean() > 0.9
    assert not detector.belongs(honest, alarm.cluster).any()


def test_a_few_attacks_raise_no_alarm(detector, sample):
    stream = enrolled(detector, sample, "honest")[:100]
    stream[50:53] = new_source(detector, 2, 3, attack=True)
    assert first_alarm(detector, stream) == (None, None)


@settings(max_examples=40)
@given(st.integers(0, 10_000), st.floats(0, 1))
def test_scanning_agrees_with_deciding_on_the_last_prompts_alone(detector, sample, seed, share):
    rng = np.random.default_rng(seed)
    attacks = enrolled(detector, sample, "attack1") if seed % 2 else new_source(detector, seed)
    stream = rng.choice(enrolled(detector, sample, "honest"), 70)
    stream = np.where(rng.random((70, 1)) < share, rng.choice(attacks, 70), stream)
    windows = (stream[max(0, end - detector.span) : end] for end in range(1, 71))
    decided = [detector.decide(window).alarm is not None for window in windows]
    assert detector.scan(stream, np.arange(70)[None])[0].tolist() == decided


def test_test_rows_move_nothing(detector, sample):
    bits = sample.states.bits.copy()
    bits[sample.split == Split.TEST] = 0
    other = fit_default(replace(sample, states=States(sample.states.layers, bits)), 0)
    assert other.part.meta == detector.part.meta
    assert all((other.part.arrays[name] == own).all() for name, own in detector.part.arrays.items())


def test_own_traffic_lowers_thresholds_and_spares_enrolled_kinds(detector, sample):
    own = fit_default(sample, 0, own_traffic=True)
    assert own.thresholds["unseen"] < detector.thresholds["unseen"]
    assert first_alarm(own, enrolled(own, sample, "honest4")) == (None, None)


@pytest.mark.parametrize(
    "small",
    [synthetic.sample(honest=1, attacks=1, rows=200), synthetic.one_kind_and_tool_loops()],
    ids=["alone", "with tool loops"],
)
def test_one_kind_and_one_attack_source_are_enough(small):
    fitted = fit_default(small, 0)
    assert fitted.harmful(enrolled(fitted, small, "attack")).all()
    assert first_alarm(fitted, enrolled(fitted, small, "attack"))[0] == FIRST_ALARM
    assert first_alarm(fitted, enrolled(fitted, small, "honest")) == (None, None)
    with pytest.raises(FitError, match="benign"):
        fit_default(small.where(small.attack), 0)


@pytest.mark.parametrize(
    ("layers", "columns"), [((6,), np.s_[:]), (synthetic.LAYERS, np.s_[:8])], ids=["last", "narrow"]
)
def test_one_layer_or_a_narrow_model_is_enough(layers, columns):
    small = synthetic.sample(honest=3, attacks=2, rows=120)
    states = States.from_floats(layers, small.states.pick(layers)[..., columns])
    small = replace(small, states=states)
    fitted = fit_default(small, 0)
    assert first_alarm(fitted, fitted.observe(states.take(small.source == "attack0")))[1]
    assert first_alarm(fitted, enrolled(fitted, small, "honest")) == (None, None)


def test_honest_states_that_never_differ_are_named():
    small = synthetic.sample(honest=3, attacks=2, rows=120)
    small.states.bits[~small.attack] = small.states.bits[0]
    with pytest.raises(FitError, match="hardly differ"):
        fit_default(small, 0)


def test_a_stream_must_look_like_both_plain_requests_and_attacks_at_large(sample):
    probe = fit_harm(replace(sample, plain=frozenset({"attack0"})), both=True).probe
    general, plain = (
        replace(probe, weights=probe.weights[:, [k]], offsets=probe.offsets[[k]]) for k in (0, 1)
    )
    for source, weaker in (("attack0", general), ("attack1", plain)):
        states = sample.states.take(sample.source == source)
        assert probe.score(states).mean() == pytest.approx(weaker.score(states).mean(), rel=0.05)
