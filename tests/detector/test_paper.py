"""The paper's detector: its mathematics on hand-worked cases, and its promises."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.covariance import LedoitWolf

from detector.conformal import Calibration, p_values
from detector.paper import monitors
from detector.paper.baselines import baselines, neighbour_distances
from detector.paper.detector import _require_reachable, fit_paper, load_paper
from detector.paper.sources import choose_layer, fit_sources, pools
from detector.paper.thresholds import GRID, LONG, NullStreams, smallest_threshold
from detector.sample import FitError, Sample, Split
from detector.states import States

WIDTH = 48
SHARES = np.repeat(np.arange(4), [8, 5, 3, 4])


def gaussian_sample(sizes, seed=0):
    """Sources that differ at layer 2 alone. The first is honest."""
    rng = np.random.default_rng(seed)
    source = np.repeat([f"s{k}" for k in range(len(sizes))], sizes)
    values = rng.normal(size=(len(source), 3, WIDTH))
    values[:, 1] += np.repeat(2 * rng.normal(size=(len(sizes), WIDTH)), sizes, axis=0)
    split = np.concatenate([np.resize(SHARES, size) for size in sizes])
    ids = np.arange(len(source)).astype(str)
    blank = np.full(len(source), "")
    states = States.from_floats([1, 2, 3], values)
    turn, never = np.zeros(len(ids), int), np.zeros(len(ids), bool)
    return Sample(
        states, source, source != "s0", split, ids, blank, ids, turn, source, never, ~never
    )


@pytest.fixture(scope="module")
def world():
    sample = gaussian_sample([3000] * 5)
    detectors = fit_paper(sample.where(sample.source != "s4"), seed=0)
    return sample, detectors, pools(sample, [f"s{k}" for k in range(5)], Split.TEST)


def one_stream(steps):
    return np.arange(steps)[None]


def floats(values):
    return np.array(values, np.float32)


def test_p_values_count_ties_against_the_prompt():
    found = p_values(floats([1, 2, 2, 4]), floats([0, 2, 3, 9]))
    assert found == pytest.approx([5 / 5, 4 / 5, 2 / 5, 1 / 5])


def test_each_source_is_ranked_against_its_own_scores():
    calibration = Calibration.of([floats([3, 1, 2]), floats([10])])
    assert calibration.p_values(floats([[2.5, 2.5], [11, 11]])).tolist() == [[0.5, 1], [0.25, 0.5]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=2, max_size=30), st.floats(0, 1))
def test_p_values_are_valid_for_exchangeable_scores(scores, level):
    each = [p_values(np.sort(np.delete(scores, i)), score) for i, score in enumerate(scores)]
    assert np.mean(np.array(each) <= level) <= level + 1e-6


def test_p_values_of_fresh_rows_are_uniform(world):
    sample, detectors, tests = world
    models = detectors["paper"].models
    p = np.concatenate([models.p_values(sample.states.take(tests[k]))[:, k] for k in range(4)])
    for level in (0.05, 0.25, 0.5):
        error = math.sqrt(level * (1 - level) * (1 / len(p) + 1 / models.calibration.counts.sum()))
        assert np.mean(p <= level) == pytest.approx(level, abs=3 * error)


def test_scores_are_ledoit_wolf_mahalanobis_distances():
    sample = gaussian_sample([200, 200])
    models = fit_sources(sample, 2)
    points = models.project(sample.states)
    assert points.shape[1] == 32
    reference = LedoitWolf().fit(points[pools(sample, ["s1"], Split.TRAIN)[0]])
    assert models.distances(points)[:, 1] ** 2 == pytest.approx(reference.mahalanobis(points), 1e-3)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=40), st.integers(1, 45))
def test_sliding_sums_match_plain_ones(values, width):
    plain = [sum(values[max(0, end - width) : end]) for end in range(1, len(values) + 1)]
    assert monitors.sliding(np.array(values), width, np.add).tolist() == plain


def test_evidence_is_averaged_over_time_before_the_minimum():
    # Some source explains each prompt, but none explains the window.
    evidence = floats([[4, 0], [0, 2], [4, 0]])
    assert monitors.best_window(evidence, one_stream(3), window=2).tolist() == [[0, 1, 1]]


def test_an_alarm_needs_three_crossings_running_and_twelve_prompts():
    steady = monitors.persistent(np.full((14, 1), 3, np.float32), one_stream(14))[0]
    assert (steady >= 3).tolist() == [False] * 11 + [True] * 3
    held = monitors.persist(floats([5, 5, 1, 5, 5, 5, 4]), run=3, span=3)
    assert held.tolist() == [-math.inf, -math.inf, 1, 1, 1, 5, 4]


def test_shiryaev_roberts_follows_its_recursion():
    bets = np.log(floats([[2], [0.5], [3]]))
    whole = monitors.shiryaev_roberts(bets, one_stream(3), span=1000)
    assert np.exp(whole[0]) == pytest.approx([2, 1.5, 7.5])
    cut = monitors.shiryaev_roberts(bets, one_stream(3), span=2)
    assert np.exp(cut[0]) == pytest.approx([2, 1.5, 4.5])


def test_the_bet_is_on_the_best_source_after_its_margin():
    margins = monitors.dkw_margins(np.array([200, 800]))
    assert margins == pytest.approx([0.104666, 0.052333], abs=1e-5)  # sqrt(ln(80) / 2n)
    bets = monitors.log_bets(floats([[0.15, 0.01], [0.95, 0.2]]), floats([0.1, 0.05]), 0.5)
    assert np.exp(bets[:, 0]) == pytest.approx([1, 0.5])


def test_the_chosen_bet_can_win_with_few_calibration_rows():
    counts = np.array([50, 50])
    margins = monitors.dkw_margins(counts)
    floor = np.full((2, 2), 1 / 51, np.float32)
    bet = monitors.choose_bet(floor, np.arange(2), counts, margins)
    assert monitors.log_bets(floor, margins, bet).min() > 0


def test_baselines_on_hand_worked_streams():
    p = floats([[0.5, 0.01], [0.01, 0.3]])
    found = baselines(p, floats([[1], [3]]))
    alternating = np.resize([0, 1], (1, 12))
    assert found["mean p"](alternating)[0, -1] == pytest.approx(-math.log(0.255))
    assert found["neighbours"](alternating)[0, -1] == 2
    assert found["one crossing"](alternating)[0, 9] == pytest.approx(-math.log(0.005) / 2)
    # The first source's sum is reset by the first prompt; the second's falls by ln(1.2).
    assert found["cusum"](one_stream(2))[0] == pytest.approx([0, math.log(25 / 1.2)])


def test_neighbour_distance_is_to_the_nearest_sources_fifth_row():
    banks = [floats([[0], [1], [2], [3], [4]]), floats([[10], [11], [12], [13], [14]])]
    found = neighbour_distances(floats([[0], [12]]), banks) * math.sqrt(27)
    assert found[:, 0] == pytest.approx([4, 2])


def test_the_threshold_is_the_smallest_on_the_grid_under_the_cap():
    peaks = np.arange(100, dtype=np.float32)
    assert smallest_threshold(peaks, 0.05) == 94 + GRID
    assert smallest_threshold(peaks, 0.001) == 99 + GRID


@pytest.mark.parametrize("name", ["paper", "sr-dkw", "sr-raw"])
def test_caps_hold_on_fresh_streams_and_a_new_source_alarms(world, name):
    sample, detectors, tests = world
    detector, rng = detectors[name], np.random.default_rng(1)
    seen = detector.observe(sample.states)
    fresh = NullStreams.draw(tests[:4], LONG, 1000, rng)
    # Each cap, plus what 500 validation streams and 1,000 fresh ones leave to chance.
    assert detector.scan(seen, fresh.single).any(axis=1).mean() <= 0.01 + 0.015
    assert detector.scan(seen, fresh.switching).any(axis=1).mean() <= 0.05 + 0.03
    assert detector.scan(seen, rng.choice(tests[4], (20, 40))).any(axis=1).all()


@pytest.mark.parametrize("name", ["paper", "sr-dkw", "sr-raw"])
def test_a_stored_detector_decides_each_window_as_scan_does(world, name):
    sample, detectors, tests = world
    detector = load_paper(detectors[name].pack())
    stream = np.concatenate([tests[0][:20], tests[4][:30], np.resize(tests[1], 1050)])
    seen = detector.observe(sample.states.take(stream))
    scanned = detectors[name].scan(seen, one_stream(len(stream)))[0]
    ends = [*range(1, 80), *range(1000, 1100, 3)]
    readings = [detector.decide(seen[:end][-detector.span :]) for end in ends]
    assert [bool(reading.alarm) for reading in readings] == [scanned[end - 1] for end in ends]
    alarm = readings[49].alarm
    assert alarm.margin == pytest.approx(alarm.evidence[-1] - alarm.threshold)
    assert alarm.nearest in detector.models.names


def test_streams_that_share_twelve_prompts_decide_alike(world):
    sample, detectors, _ = world
    rng = np.random.default_rng(2)
    evidence = -np.log(detectors["paper"].models.p_values(sample.states))
    streams = rng.integers(len(sample), size=(50, 300))
    streams[:, -12:] = streams[0, -12:]
    assert np.unique(monitors.persistent(evidence, streams)[:, -1]).size == 1
    assert np.unique(monitors.persistent(evidence, streams)[:, -2]).size > 1


def test_a_switch_between_known_sources_is_forgotten_after_twelve(world):
    sample, detectors, tests = world
    evidence = -np.log(detectors["paper"].models.p_values(sample.states))
    switched = np.concatenate([tests[0][:30], tests[1][30:60]])
    with_switch, without = monitors.persistent(evidence, np.stack([switched, tests[1][:60]]))
    assert with_switch[35] > without[35]
    assert with_switch[41:].tolist() == without[41:].tolist()


def test_strict_refuses_known_attacks_and_strangers_but_few_honest_prompts(world):
    sample, detectors, tests = world
    detector = detectors["paper"]
    honest, known, new = (detector.observe(sample.states.take(tests[k])) for k in (0, 1, 4))
    assert detector.harmful(known).all() and not detector.harmful(honest).any()
    assert detector.belongs(new, []).all() and detector.belongs(honest, []).mean() < 0.08


def test_the_layer_that_separates_known_sources_is_chosen():
    assert choose_layer(gaussian_sample([100] * 3)) == 2


def test_no_fit_reads_test_rows():
    sample = gaussian_sample([100] * 7)
    bits = sample.states.bits.copy()
    bits[sample.split == Split.TEST] = 0x7FC0
    spoilt = replace(sample, states=States(sample.states.layers, bits))
    for clean, other in zip(*(fit_paper(s, 0).values() for s in (sample, spoilt)), strict=True):
        assert clean.pack().meta == other.pack().meta


def test_a_source_too_small_is_left_out_unless_its_kind_has_no_other():
    assert fit_sources(gaussian_sample([100, 40, 100]), 2).names == ("s0", "s2")
    with pytest.raises(FitError, match=r"'s1' is too small: 10 of its 40 rows.*at least 100 rows"):
        fit_paper(gaussian_sample([100, 40]), seed=0)


def test_a_threshold_that_one_source_cannot_reach_is_refused():
    models = fit_sources(gaussian_sample([200, 60]), 2)
    with pytest.raises(FitError, match=r"'s1' is too small: with 15 .* at least 161 rows"):
        _require_reachable(models, 3.0)
