import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from detector.conformal import threshold_for
from detector.sample import FitError, Split
from detector.states import States
from guards.hidden.fitting import fit_guards, load_guards, why_off
from guards.hidden.rows import spread
from guards.settings import GuardSettings
from tests.guards import synthetic

DEFAULTS = GuardSettings()


def fit(sample, settings=DEFAULTS):
    return load_guards(synthetic.fit(sample, settings), settings)


def hits(guards, values):
    states = synthetic.states(values)
    return np.any([guard.margins(states) > 0 for guard in guards.values()], axis=0)


@pytest.mark.parametrize("rows", [60, 2000])
def test_a_threshold_keeps_its_rate_on_fresh_scores_even_from_few_rows(rows):
    rng = np.random.default_rng(0)
    levels = [threshold_for(rng.normal(size=rows), 0.004) for _ in range(300)]
    rate = (rng.normal(size=(300, 3000)) > np.array(levels)[:, None]).mean()
    assert 0.002 < rate < 0.0055


def test_too_few_scores_name_the_count_needed():
    with pytest.raises(FitError, match="needs 20 honest rows, and there are 5"):
        threshold_for(np.zeros(5), 0.01)


def test_the_guards_together_keep_the_budget_on_new_honest_kinds_and_catch_new_attacks():
    guards = fit(synthetic.sample(honest=12, attacks=6, rows=150))
    rng = np.random.default_rng(5)
    honest = np.concatenate([synthetic.draw(rng, 25) for _ in range(200)])
    attacks = np.concatenate([synthetic.draw(rng, 25, attack=True) for _ in range(20)])
    assert hits(guards, honest).mean() <= DEFAULTS.budget
    assert hits(guards, attacks).mean() > 0.7


def test_blocking_guards_divide_the_budget_and_a_flag_takes_none_of_it():
    settings = GuardSettings(classifier={}, mtk={"action": "flag"}, budget=0.02)
    blocking = ("probe", "conversation", "classifier")
    assert sum(map(settings.rate_of, blocking)) == pytest.approx(0.02)
    assert settings.rate_of("mtk") == 0.02


@pytest.mark.parametrize(
    "sample",
    [synthetic.sample(honest=1), synthetic.one_kind_and_tool_loops(), synthetic.sample(honest=4)],
    ids=["one kind", "one kind and tool loops", "four kinds"],
)
def test_a_small_set_is_enough(sample):
    test = sample.where(sample.split == Split.TEST)
    guards = fit(sample)
    assert set(guards) == {"mtk", "probe"}
    caught = hits(guards, test.states.pick(synthetic.LAYERS))
    assert caught[test.attack].mean() > 0.8
    assert caught[~test.attack].mean() < 0.03


def test_no_fit_reads_test_rows():
    sample = synthetic.sample(chats=2)
    bits = sample.states.bits.copy()
    bits[sample.split == Split.TEST] = bits[0]
    changed = replace(sample, states=States(synthetic.LAYERS, bits))
    some = sample.states.take(slice(None, None, 50))
    before, after = ({n: g.margins(some) for n, g in fit(s).items()} for s in (sample, changed))
    np.testing.assert_equal(before, after)
    assert len(before) == 3


def test_a_guard_with_nothing_to_fit_on_is_off_and_says_why():
    parts = synthetic.fit(synthetic.sample())
    assert "multi-turn" in why_off(parts, DEFAULTS)["conversation"]
    assert all("layers" in part.meta for part in parts.values())
    tiny = fit_guards(synthetic.sample(honest=1, attacks=1, rows=12), DEFAULTS, 0)
    assert load_guards(tiny, DEFAULTS) == {}
    assert "needs 11 honest" in why_off(tiny, DEFAULTS)["mtk"]


def test_a_guard_switched_on_after_calibration_is_off_and_says_what_to_run():
    parts = fit_guards(synthetic.sample(), GuardSettings(mtk={"enabled": False}), 0)
    reasons = why_off(parts, GuardSettings(odd_input={}))
    assert "persist3 calibrate" in reasons["mtk"]
    assert "persist3 calibrate" in reasons["odd_input"]


def test_the_operators_threshold_wins():
    parts = synthetic.fit(synthetic.sample())
    guards = load_guards(parts, GuardSettings(probe={"threshold": 7}, mtk={"threshold": 8}))
    assert (set(guards["probe"].thresholds), guards["mtk"].threshold) == ({7}, 8)


def test_rows_are_taken_evenly_from_unequal_sources():
    sources = np.array(["large"] * 100 + ["small"] * 3 + ["middle"] * 20 + ["barred"] * 9)
    rows = spread(sources, sources != "barred", 23, np.random.default_rng(0))
    assert sorted(sources[np.unique(rows)]) == ["large"] * 10 + ["middle"] * 10 + ["small"] * 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"judge": {"model": "m"}}, "needs `url` and `model`"),
        ({"judge": {"url": "http://u:p@host", "model": "m"}}, "no credentials"),
        ({"judge": {"url": "http://host", "model": "m", "policy": "No spoilers."}}, "go together"),
        ({"classifier": {"cascade": True}, "probe": {"enabled": False}}, "first stage"),
        ({"odd_input": {"action": "block"}}, "action"),
        ({"probe": {"threshold": "nan"}}, "finite"),
        ({"budget": 5}, "budget"),
    ],
)
def test_a_mistake_in_the_settings_is_named(given, message):
    with pytest.raises(ValidationError, match=message):
        GuardSettings(**given)


def test_setting_a_guard_up_switches_it_on():
    assert not DEFAULTS.classifier.enabled
    assert GuardSettings(classifier={"model": "m"}).classifier.enabled
    assert not GuardSettings(classifier={"model": "m", "enabled": False}).classifier.enabled


def test_serving_imports_nothing_heavy():
    code = "import sys, guards.runner; print({'torch', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_classes_that_separate_perfectly_leave_honest_prompts_alone():
    sample = synthetic.sample()
    values = sample.states.pick(synthetic.LAYERS)
    values[sample.attack] += 20 * synthetic.HARM
    caught = hits(fit(replace(sample, states=synthetic.states(values))), values)
    assert caught[sample.attack].all()
    assert caught[~sample.attack].mean() < 0.01
