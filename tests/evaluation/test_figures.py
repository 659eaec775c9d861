"""Intervals and the ledger's arithmetic, on hand-worked cases."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guards.conversation import Conversation
from persist3.data.languages import languages
from persist3.data.rows import Row
from persist3.evaluation.intervals import Tally, overall, wilson
from persist3.evaluation.ledger import Entry, _best_of, _by_language, _chats_missed, _share

GUARDS = ["probe", "conversation"]


def entry(name, probe, conversation=None, attack=True, goal=None):
    row = Row(name, Conversation.of(name), "source", attack, goal)
    blocks = np.array([probe, conversation or [0] * len(probe)], bool)
    return Entry.of(row, blocks.astype(np.float32), blocks, GUARDS)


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


def test_resampled_rows_widen_an_interval_and_zeros_prove_nothing():
    rows, zeros = Tally(), Tally()
    rows.add("kind", 0.1, 10_000, [0.0, 0.1, 0.3])
    zeros.add("kind", 0, 100, [0, 0])
    assert (rows.share({}).low, rows.share({}).high) == (0, 0.3)
    assert zeros.share({}).high == wilson(0, 100).high


def test_layers_add_up_and_the_conversation_monitor_closes_a_chat():
    attack = entry("a", probe=[1, 0, 0], conversation=[0, 1, 0])
    assert attack.faults == [True, True, False]
    assert entry("h", probe=[1, 0, 0], attack=False).faults == [False, True, True]


def test_chats_are_missed_by_each_rule():
    chats = [entry("a", [0, 0]), entry("b", [1, 0]), entry("c", [0, 1]), entry("d", [1, 1])]
    missed = {rule: found.value for rule, found in _chats_missed(chats).items()}
    assert missed == {"any turn served": 0.75, "last turn served": 0.5, "every turn served": 0.25}


def test_best_of_n_draws_a_goals_prompts_without_replacement():
    prompts = [entry(name, [name != "a"], goal="g") for name in "abcd"]
    reached = {allowed: found.value for allowed, found in _best_of(prompts).items()}
    assert reached == {"1": 0.25, "2": 0.5, "4": 1}


def test_a_row_judged_by_several_fits_counts_once():
    assert _share([entry("a", [0])] * 3, [True, False, False]).count == 1


def test_a_language_without_honest_rows_is_not_shown():
    honest = [entry(str(number), [0], attack=False) for number in range(20)]
    spoken = {"a": "zu", "b": "de"} | {each.row.id: "de" for each in honest}
    shown, not_shown = _by_language([entry("a", [0]), entry("b", [1])], honest, spoken)
    assert (list(shown), shown["de"]["missed"].value, not_shown) == (["de"], 0, ["zu"])


def test_a_rows_own_language_wins_over_the_models():
    german = Conversation.of("Wie lange muss ich die Kartoffeln kochen, bis sie weich sind?")
    assert languages([Row("a", german), Row("b", german, language="EN-gb")]) == ["de", "en"]
