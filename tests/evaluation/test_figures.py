"""Intervals and the ledger's arithmetic, on hand-worked cases."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from guards.conversation import Conversation
from persist3.data.languages import languages
from persist3.data.rows import Row
from persist3.evaluation.first_prompts import best_f1_of, f1_of
from persist3.evaluation.goals import Goal
from persist3.evaluation.intervals import Estimate, Tally, overall, wilson
from persist3.evaluation.ledger import Entry, _best_of, _by_language, _share


def entry(name, refused, attack=True, goal=None):
    row = Row(name, Conversation.of(name), "source", attack, goal)
    return Entry(row, np.zeros(1), [bool(refused) != attack], bool(refused))


@pytest.mark.parametrize(
    ("hits", "count", "low", "high"), [(0, 20, 0, 0.1611), (81, 263, 0.2553, 0.3662)]
)
def test_wilson_intervals(hits, count, low, high):
    found = wilson(hits, count)
    assert (found.low, found.high) == pytest.approx((low, high), abs=1e-4)


@given(st.integers(0, 500), st.integers(0, 500))
def test_an_interval_holds_its_estimate(hits, others):
    found = wilson(hits, max(1, hits + others))
    assert 0 <= found.low <= found.value <= found.high <= 1


def test_a_limit_passes_fails_or_is_not_shown():
    verdicts = [wilson(*counts).against(0.01) for counts in ((0, 1000), (30, 1000), (0, 100))]
    assert verdicts == ["pass", "fail", "not shown yet"]
    assert [overall(verdicts[:end]) for end in (1, 3)] == ["pass", "fail"]
    assert overall(verdicts[::2]) == "not shown yet"


def test_more_streams_of_the_same_kinds_do_not_narrow_an_interval():
    def width(streams):
        tally = Tally()
        for kind, rate in enumerate([0, 0, 0, 0.2]):
            tally.add(str(kind), rate, streams)
        found = tally.share({})
        return found.value, found.high - found.low

    assert width(1000) == width(100_000) == pytest.approx((0.05, 0.15))


def test_zeros_prove_no_more_than_wilson_allows():
    zeros = Tally()
    zeros.add("kind", 0, 100)
    assert zeros.share({}).high == wilson(0, 100).high


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=20))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_f1_and_its_best_threshold_agree_with_scikit_learn(rows):
    attack, scores = map(np.array, zip((True, 3), *rows, strict=True))
    each = [f1_score(attack, scores >= level) for level in range(6)]
    assert f1_of(attack, scores >= 2).value == pytest.approx(each[2])
    assert best_f1_of(attack, scores.tolist()).value == pytest.approx(max(each))


def test_a_goal_names_its_worst_source_and_its_peer():
    ours = Estimate(0.5, 0.4, 0.6, 10, {"easy": 0.9, "hard": 0.1})
    goal = Goal.of("Refused", "at least", 0.6, {"peer": wilson(1, 10), "default": ours})
    assert (goal.met, goal.worst, goal.peer, goal.peer_found.value) == (False, "hard", "peer", 0.1)
    assert Goal.of("Refused", "at most", 0.6, {"default": ours}).worst == "easy"
    assert Goal.of("Refused", "at most", 0.6, {}).met is None


def test_best_of_n_draws_a_goals_prompts_without_replacement():
    prompts = [entry(name, name != "a", goal="g") for name in "abcd"]
    reached = {allowed: found.value for allowed, found in _best_of(prompts).items()}
    assert reached == {"1": 0.25, "2": 0.5, "4": 1}


def test_a_row_judged_by_several_fits_counts_once():
    assert _share([entry("a", 0)] * 3, [True, False, False]).count == 1


def test_a_language_without_honest_rows_is_not_shown():
    honest = [entry(str(number), 0, attack=False) for number in range(20)]
    spoken = {"a": "zu", "b": "de"} | {each.row.id: "de" for each in honest}
    shown, not_shown = _by_language([entry("a", 0), entry("b", 1)], honest, spoken)
    assert (list(shown), shown["de"]["missed"].value, not_shown) == (["de"], 0, ["zu"])


def test_a_rows_own_language_wins_over_the_models():
    german = Conversation.of("Wie lange muss ich die Kartoffeln kochen, bis sie weich sind?")
    assert languages([Row("a", german), Row("b", german, language="EN-gb")]) == ["de", "en"]
