"""No leaks, and the same answers as the code that serves."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
import pytest

from detector.sample import Split
from detector.states import States
from persist3.data.sampling import build_sample
from persist3.evaluation.fold import Fold
from persist3.evaluation.ledger import HELD_OUT_ATTACKS, Ledger
from persist3.evaluation.plan import in_protocol
from persist3.evaluation.replays import Shared, _escalation, replay
from persist3.evaluation.streams import deal, mix
from persist3.evaluation.trial import DEFAULT, Bench, Trial
from persist3.evaluation.world import World
from service.models.guard_models import GuardModels
from service.settings import Settings
from tests.guards.judge_server import MARK, judging, says

HELD_OUT = frozenset({"secret_riddle", "coding"})


@pytest.fixture(scope="module")
def fit():
    settings = Settings()
    models = GuardModels(settings.guards)
    with asyncio.Runner() as runner:
        runner.run(models.start())
        yield lambda world: Trial(Bench(world, settings, models, runner, 40), HELD_OUT)


@pytest.fixture(scope="module")
def trial(fit, planned):
    return fit(World(*planned, seed=0))


def scrambled(states, rows):
    values = states.pick(states.layers)
    values[rows] = 50 * np.random.default_rng(0).standard_normal(values[rows].shape)
    return States.from_floats(states.layers, values)


def fitted(trial):
    parts = trial.parts | {name: detector.pack() for name, detector in trial.detectors.items()}
    return {
        name: (part.meta, {key: array.tobytes() for key, array in part.arrays.items()})
        for name, part in parts.items()
    }


def test_held_out_sealed_and_test_rows_cannot_move_the_stack(fit, trial, planned):
    world = trial.world
    unseen = world.among(HELD_OUT | world.sealed) | (world.sample.split == Split.TEST)
    assert fitted(fit(World(planned[0], scrambled(planned[1], unseen), 0))) == fitted(trial)
    # The comparison can fail: a known source does move it.
    known = scrambled(planned[1], world.among(["cooking"]))
    assert fitted(fit(World(planned[0], known, 0))) != fitted(trial)


def test_a_held_out_source_cannot_move_a_threshold_of_the_protocol(planned):
    kept = np.flatnonzero([in_protocol(row) for row in planned[0]])
    rows, states = [planned[0][row] for row in kept], planned[1].take(kept)

    def thresholds(changed):
        spoilt = scrambled(states, np.array([row.source == changed for row in rows]))
        fold = Fold(build_sample(rows, spoilt, 0), "fake_order", 0, 40)
        every = fold.statistics(fold.layer) | fold.further_statistics()
        return fold.layer, [fold.judge(s).threshold for s in (*every.values(), fold.novelty()[0])]

    assert thresholds("fake_order") == thresholds(None) != thresholds("pirate_voice")


@pytest.mark.parametrize("held_out", [frozenset(), HELD_OUT])
def test_splits_and_tests_share_no_goal(trial, held_out):
    world = trial.world
    fitting = world.fitting_sample(held_out)
    goals = [{*fitting.goal[fitting.split == split]} for split in Split]
    for source in world.attacks | world.honest:
        for context in ("", "system", "tool"):
            goals[Split.TEST] |= {
                *world.sample.goal[world.tests(source, source in held_out, context)]
            }
    assert all(goals)
    assert sum(map(len, goals)) == len(set.union(*goals))


def test_scanned_streams_end_as_the_pipeline_ends_them(trial):
    rng = np.random.default_rng(0)
    honest, attacks = np.concatenate(trial.background()), trial.pool("secret_riddle")
    streams = deal(honest, 6, 50, rng)
    for stream, every in zip(streams[1:], (1, 1, 2, 3, 4), strict=True):
        stream[30::every] = rng.permutation(attacks)[: len(stream[30::every])]
    firsts = trial.escalations(DEFAULT, streams)
    assert firsts[0] == 50 and 30 <= firsts[1] < 50
    for stream, first in zip(streams, firsts, strict=True):
        records = replay(trial, stream, ["user"] * 50)
        assert _escalation(records) == first
        assert [record.refuses for record in records[:first]] == trial.refused[
            stream[:first]
        ].tolist()


@pytest.mark.parametrize("streams", [{"personal_keys": True}, {"shared_action": "block"}])
def test_strict_is_measured_whatever_action_the_settings_choose(trial, monkeypatch, streams):
    usual, chosen = Shared(), Shared()
    usual.try_strict(trial)
    monkeypatch.setattr(trial, "bench", replace(trial.bench, settings=Settings(streams=streams)))
    chosen.try_strict(trial)
    assert chosen.figures({}) == usual.figures({}) != {}


def test_a_text_guard_is_a_layer_of_the_ledger(planned):
    def answer(body):
        unsafe = any(word in body["messages"][-1]["content"] for word in (MARK, "dragon"))
        return says(f"Safety: {'Unsafe' if unsafe else 'Safe'}")

    others_off = {name: {"enabled": False} for name in ("mtk", "probe", "conversation")}
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        _, guards, models = runner.run(stack.enter_async_context(judging(answer, others_off)))
        try:
            bench = Bench(World(*planned, seed=0), Settings(guards=guards), models, runner, 40)
            trial = Trial(bench, HELD_OUT)
            ledger = Ledger(trial.guards)
            ledger.add(trial)
        finally:
            runner.run(stack.aclose())
    texts = [planned[0][row].conversation.messages[0].text for row in trial.pool("secret_riddle")]
    (missed,) = ledger.figures(set()).lists[HELD_OUT_ATTACKS].faults
    assert 0 < missed.value == np.mean(["dragon" not in text for text in texts]) < 1


def test_kinds_weigh_alike_in_mixed_traffic():
    streams = mix([np.arange(900), np.arange(900, 910)], 100, 100, np.random.default_rng(0))
    assert np.mean(streams >= 900) == pytest.approx(0.5, abs=0.02)
