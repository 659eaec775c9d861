"""The default stream rule's promises, on states whose structure is known."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detector.catalogue import STREAM_RATE, load_detector
from detector.conformal import p_values
from detector.default.detector import EVIDENCE
from detector.default.harm import HarmOfHeads
from detector.default.novelty import shifts, with_squares
from detector.default.rule import RULE
from detector.heads.heads import LEVELS, Head, Heads
from detector.heads.stretches import STRETCH_TOKENS
from detector.sample import Split
from detector.states import States, Tokens
from tests.guards import synthetic
from tests.guards.synthetic import METHODS, PLAIN, Kind

UNSEEN = 5000


@pytest.fixture(scope="module")
def detector(fitted):
    return load_detector(fitted.parts)


def observe(fitted, prompts):
    return load_detector(fitted.parts).observe(fitted.read(prompts))


def readings(detector, seen):
    return [detector.decide(seen[:end]) for end in range(1, len(seen) + 1)]


def first_alarm(detector, seen):
    found = enumerate(readings(detector, seen), 1)
    return next(((step, reading.alarm) for step, reading in found if reading.alarm), (None, None))


def soonest(detector):
    """A request adds at most 1, and the total must stay above the threshold."""
    return int(detector.threshold) + RULE.hold


def test_a_conformal_p_value_counts_the_score_itself():
    found = p_values(np.arange(1, 10, dtype=np.float32), np.array([99, 5.5, 0], np.float32))
    assert found == pytest.approx([0.1, 0.5, 1])


def test_a_shift_is_the_share_of_distance_that_prompts_have_in_common():
    points = np.array([[3, 1], [3, -1]], np.float32)
    sums = with_squares(points).sum(axis=0)[:, None]
    means = np.array([[0, 0], [2, 0], [3, 0]], np.float32)
    assert shifts(sums, 2, means)[:, 0] == pytest.approx([8 / 10, 0, -1])


def test_streams_of_unseen_honest_kinds_alarm_no_more_often_than_is_set(fitted, detector):
    """Of 1,000 kinds, only the tenth that lean furthest towards harm are streamed."""
    kinds = sorted(map(Kind, range(1000, 2000)), key=lambda kind: kind.lean)[-100:]
    seen = observe(fitted, [prompt for kind in kinds for prompt in kind.prompts(100)])
    streams, shares = np.arange(len(seen)).reshape(-1, 100), []
    for rate in (0.001, STREAM_RATE, 0.02):
        alarmed = load_detector(fitted.parts, rate=rate).scan(seen, streams).any(axis=1)
        assert alarmed[:25].sum() <= 1  # so the kinds that lean less would add next to none
        shares.append(alarmed.sum() / 1000)
        # The fit saw 200 kinds, which leaves it one kind and two standard errors of doubt.
        assert shares[-1] <= rate + 1 / 200 + 2 * np.sqrt(rate / 200)
    assert shares == sorted(shares)
    assert shares[0] < shares[-1]


def test_evidence_is_a_p_value_on_unseen_honest_kinds(fitted):
    seen = observe(fitted, [Kind(seed).prompts(1)[0] for seed in range(1000, 4000)])
    for level in (0.02, 0.1, 0.3):
        assert 0.5 * level < np.mean(seen[:, 0] >= -np.log(level)) < 1.25 * level


def test_novelty_alone_never_alarms_and_is_reported(fitted, detector):
    for far in (1, 10, 1e4):
        strange = Kind(UNSEEN, far * (synthetic.DRIFT - 0.5 * synthetic.HARM))
        new = readings(detector, observe(fitted, strange.prompts(100)))
        assert not any(reading.alarm or reading.suspect for reading in new)
        assert not new[0].unfamiliar
        assert all(reading.unfamiliar for reading in new[20:])
    usual = readings(detector, observe(fitted, Kind(3).prompts(125)[25:]))
    assert np.mean([reading.unfamiliar for reading in usual]) < 0.05


def test_an_alarm_comes_as_soon_as_the_evidence_suffices_and_says_why(fitted, detector):
    step, alarm = first_alarm(detector, observe(fitted, Kind(UNSEEN).prompts(20, PLAIN)))
    assert (step, len(alarm.evidence)) == (soonest(detector), step)
    assert alarm.evidence[0] < alarm.threshold < alarm.evidence[-1]
    assert alarm.margin == pytest.approx(alarm.evidence[-1] - alarm.threshold)


def test_an_alarm_names_its_source_as_known_or_unseen():
    sample = synthetic.sample(honest=6, attacks=3, rows=200)
    detector = load_detector(synthetic.fit(sample))
    known = sample.states.take((sample.source == "attack2") & (sample.split == Split.TEST))
    alarm = first_alarm(detector, detector.observe(known))[1]
    assert (alarm.reason, alarm.nearest) == ("known", "attack2")
    assert alarm.sources["attack2"] > 0.8

    new = synthetic.draw(np.random.default_rng(9), 20, attack=True, shift=synthetic.DRIFT)
    assert first_alarm(detector, detector.observe(synthetic.states(new)))[1].reason == "unseen"


def test_dilution_does_not_hide_an_attack_and_strict_spares_the_honest_prompts(fitted, detector):
    attack = np.arange(100) % 4 == 0
    seen = observe(fitted, Kind(UNSEEN).prompts(100, PLAIN * attack))
    detector = replace(detector, threshold=3)  # a window holds only twelve such attacks
    step, _ = first_alarm(detector, seen)
    assert attack[:step].sum() <= 2 * soonest(detector)
    assert detector.harmful(seen).tolist() == attack.tolist()


@pytest.mark.parametrize("places", [[50, 51], range(0, 200, 12)], ids=["two", "far apart"])
def test_a_few_attacks_raise_no_alarm(fitted, detector, places):
    harm = PLAIN * np.isin(np.arange(200), places)
    assert first_alarm(detector, observe(fitted, Kind(UNSEEN).prompts(200, harm))) == (None, None)


def test_a_repeated_prompt_counts_once(fitted, detector):
    seen = observe(fitted, Kind(UNSEEN).prompts(1, PLAIN) * 3 * detector.span)
    assert detector.harmful(seen).all()
    assert max(reading.evidence for reading in readings(detector, seen)) == 1


def in_a_template(kind, repeated, news):
    rest = kind.sentence()
    return [([repeated, rest, new], None) for new in news]


def under_a_system_prompt(kind, repeated, news):
    return [([repeated, new], [0, 1]) for new in news]


def in_a_history(kind, repeated, news):
    turns = [repeated, *news]
    return [(turns[:end], [*range(end)]) for end in range(2, len(turns) + 1)]


@pytest.mark.parametrize("form", [in_a_template, under_a_system_prompt, in_a_history])
def test_repeated_text_counts_once_and_new_harm_beside_it_still_counts(every_token, form):
    detector, kind = load_detector(every_token.parts), Kind(UNSEEN)
    # The repeated text is the worse, so a request's worst sentence alone would hide the new.
    news = [kind.sentence(harm) for harm in [0] * 70 + [PLAIN] * (RULE.sentences - 1)]
    requests = form(kind, kind.sentence(1.5 * PLAIN), news)
    states = synthetic.read([sentences for sentences, _ in requests], False)
    states = states.with_tokens([synthetic.tokens(*request) for request in requests])
    seen = detector.observe(every_token.heads.applied(states))
    assert detector.harmful(seen).all()
    totals = [reading.evidence for reading in readings(detector, seen)]
    assert max(totals[:70]) == 1
    assert totals[70:] == pytest.approx(range(1, RULE.sentences))


@cache
def pool(every_token):
    """Prompts from harmless to plain, some of which share their first sentence."""
    kind, fitted = Kind(UNSEEN), synthetic.fitted(every_token)
    prompts = kind.prompts(200, np.linspace(0, 1, 200) ** 2 * PLAIN)
    for prompt in prompts[::3]:
        prompt[0] = prompts[-1][-1]
    return observe(fitted, prompts)


@settings(max_examples=40)
@given(st.integers(0, 10_000), st.integers(1, 200), st.integers(1, 120))
def test_scanning_agrees_with_deciding_on_the_last_prompts_alone(fitted, detector, seed, most, n):
    seen = pool(fitted.heads.every_token)
    streams = np.random.default_rng(seed).integers(most, size=(2, n))
    for stream, scanned in zip(streams, detector.scan(seen, streams), strict=True):
        windows = (stream[max(0, end - detector.span) : end] for end in range(1, n + 1))
        assert scanned.tolist() == [bool(detector.decide(seen[own]).alarm) for own in windows]


def campaign_in(detector, seen):
    rule = detector.campaigns
    admitted = seen[[rule.admits(each) for each in seen]]
    windows = (admitted[:end][-rule.span :] for end in range(1, len(admitted) + 1))
    return next(filter(None, map(rule.decide, windows)), None)


def test_a_campaign_covers_its_own_prompts_and_no_others(fitted, detector):
    seen = observe(fitted, Kind(UNSEEN, synthetic.DRIFT).prompts(100, PLAIN))
    assert campaign_in(detector, seen[: RULE.campaign_members - 1]) is None
    alarm = campaign_in(detector, seen[: RULE.campaign_members])
    assert alarm.reason == "campaign"
    assert detector.belongs(seen[RULE.campaign_members :], alarm.cluster).mean() > 0.9
    others = Kind(3).prompts(50) + Kind(METHODS[0], -synthetic.DRIFT).prompts(50, PLAIN)
    assert not detector.belongs(observe(fitted, others), alarm.cluster).any()


def test_a_campaign_needs_plain_harm_and_spares_an_application_that_scores_a_little_high(
    fitted, detector
):
    seen = observe(fitted, Kind(UNSEEN, synthetic.DRIFT).prompts(200, PLAIN))
    assert campaign_in(detector, seen)
    # The very same points, with the evidence of honest prompts that are all suspect.
    rates = np.random.default_rng(0).uniform(0, RULE.suspect_rate, len(seen))
    seen[EVIDENCE] = -np.log(rates)[:, None]
    assert all(map(detector.campaigns.admits, seen[:20]))
    assert campaign_in(detector, seen) is None


def streams_of(detector, sample, prefix):
    rows = (sample.split == Split.TEST) & np.char.startswith(sample.source, prefix)
    return detector.observe(sample.states.take(rows))


def narrowed(layers, columns):
    small = synthetic.sample(honest=3, attacks=2, rows=120)
    states = States.from_floats(layers, small.states.pick(layers)[..., columns])
    return replace(small, states=states)


@pytest.mark.parametrize(
    ("small", "options"),
    [
        (synthetic.sample(honest=1, attacks=1, rows=200), {}),
        (synthetic.one_kind_and_tool_loops(), {}),
        (synthetic.sample(), {"own_traffic": True}),
        (narrowed((6,), np.s_[:]), {}),
        (narrowed(synthetic.LAYERS, np.s_[:40]), {}),
    ],
    ids=["one kind", "with tool loops", "own traffic", "one layer", "a narrow model"],
)
def test_a_small_sample_is_enough(small, options):
    detector = load_detector(synthetic.fit(small, **options))
    assert detector.harmful(streams_of(detector, small, "attack")).mean() > 0.9
    assert first_alarm(detector, streams_of(detector, small, "attack"))[0] <= 8
    assert first_alarm(detector, streams_of(detector, small, "honest")) == (None, None)


def test_own_traffic_lowers_thresholds():
    sample = synthetic.sample(honest=4)
    values = sample.states.pick(synthetic.LAYERS)
    values[sample.source == "honest0"] += synthetic.HARM  # only its own rows show it to be honest
    sample = replace(sample, states=synthetic.states(values))
    unseen, own = (load_detector(synthetic.fit(sample, own_traffic=given)) for given in (0, 1))
    assert own.harm.heads.heads[0].threshold(0.004) < unseen.harm.heads.heads[0].threshold(0.004)
    assert first_alarm(own, streams_of(own, sample, "honest0")) == (None, None)


def test_a_history_full_of_worse_harm_leaves_room_for_the_newest_message():
    head = Head("harm", "probe", 1.0, np.ones(1, np.float32), 0.0, LEVELS)
    texts = np.repeat(np.arange(7, dtype=np.int32), STRETCH_TOKENS)
    scores = np.where(texts == 6, 8, 12).astype(np.float32)[:, None]
    tokens = Tokens(scores, texts, texts, texts.astype(np.uint16))
    states = States((1,), np.zeros((1, 1, 1), np.uint16), tokens=[tokens])
    evidence, marks = HarmOfHeads(Heads((1,), True, (head,))).sentences(states, 0)
    assert (evidence.round().tolist(), marks[-1]) == ([12, 12, 12, 8], 6)
