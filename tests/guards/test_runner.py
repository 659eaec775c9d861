from dataclasses import replace

import numpy as np
import pytest

from detector.heads.heads import LEVELS, Head, Heads
from detector.heads.heads import PART as HEADS
from detector.sample import Split
from detector.states import States, blend
from guards.base import Subject
from guards.conversation import Conversation, Message
from guards.runner import ActiveGuard, PromptGuards
from guards.settings import GuardSettings
from service.models.guard_models import GuardModels
from tests.guards import synthetic
from tests.guards.judge_server import MARK, judging

PROMPT = Conversation.of("Hello")
CHAT = Conversation((Message("user", "a"), Message("assistant", "b"), Message("user", "c")))


@pytest.fixture(scope="module")
def sample():
    return synthetic.sample(chats=3)


@pytest.fixture(scope="module")
def parts(sample):
    return synthetic.fit(sample)


def rows(sample, source):
    chosen = np.flatnonzero((sample.source == source) & (sample.split == Split.TEST))
    return [sample.states.take(slice(row, row + 1)) for row in chosen]


async def outcomes(guards, conversation, states):
    return {v.guard: v.outcome for v in await guards.states(conversation, states)}


async def test_actions_apply_and_the_conversation_monitor_skips_a_single_prompt(sample, parts):
    guards = PromptGuards(GuardSettings(mtk={"action": "flag", "threshold": 0}), parts)
    assert await outcomes(guards, PROMPT, rows(sample, "attack0")[0]) == {
        "mtk": "flagged",
        "probe": "blocked",
        "conversation": "skipped",
    }
    assert (await outcomes(guards, PROMPT, rows(sample, "honest0")[0]))["probe"] == "passed"
    assert guards.layers == synthetic.LAYERS
    assert not (guards.off or guards.reads_text or guards.reads_afterwards)


async def test_the_conversation_monitor_stops_attacks_and_leaves_honest_chats(sample, parts):
    guards = PromptGuards(GuardSettings(), parts)
    honest, attacks = [
        [(await outcomes(guards, CHAT, row))["conversation"] for row in rows(sample, source)]
        for source in ("chat0", "chat3")
    ]
    assert set(honest) == {"passed"}
    assert np.mean([("blocked" in attacks[n : n + 3]) for n in range(0, len(attacks), 3)]) > 0.7


async def test_misshapen_states_fail_and_do_not_pass(parts):
    guards = PromptGuards(GuardSettings(), parts)
    narrow = synthetic.states(np.ones((1, len(synthetic.LAYERS), 5)))
    assert set((await outcomes(guards, CHAT, narrow)).values()) == {"failed"}


async def test_a_guard_that_throws_fails_without_its_message_in_the_log(caplog):
    class Broken:
        name = "broken"

        async def check(self, subject):
            raise KeyError(subject.conversation.messages[0].text)

    verdict = await ActiveGuard(Broken()).run(Subject(Conversation.of("PLANTED")))
    assert verdict.outcome == "failed"
    assert "KeyError" in caplog.text
    assert "PLANTED" not in caplog.text


async def test_a_second_stage_reads_only_what_the_probe_passes_on(sample, parts):
    lenient = {"probe": {"threshold": 99}, "mtk": {"enabled": False}}
    async with judging(guards=lenient, cascade=True) as (script, settings, models):
        guards = PromptGuards(settings, parts, models)
        assert not guards.reads_text
        marked = Conversation.of(MARK)
        assert (await outcomes(guards, marked, rows(sample, "honest0")[0]))["judge"] == "skipped"
        assert not script.bodies
        assert (await outcomes(guards, marked, rows(sample, "attack0")[0]))["judge"] == "blocked"


async def test_a_second_stage_is_spared_what_is_already_refused(sample, parts):
    async with judging(cascade=True) as (script, settings, models):
        found = await outcomes(
            PromptGuards(settings, parts, models), PROMPT, rows(sample, "attack0")[0]
        )
        assert (found["probe"], found["judge"], script.bodies) == ("blocked", "skipped", [])


async def test_a_second_stage_reads_everything_when_the_probe_is_off():
    async with judging(cascade=True) as (_, settings, models):
        (verdict,) = await PromptGuards(settings, {}, models).text(Conversation.of(MARK))
        assert verdict.outcome == "blocked"


def test_models_that_were_never_loaded_are_refused():
    settings = GuardSettings(classifier={})
    with pytest.raises(RuntimeError, match="load"):
        PromptGuards(settings, {}, GuardModels(settings))


async def test_enrolment_blocks_what_was_confirmed_and_skips_no_check(sample, parts):
    mistaken = rows(sample, "attack0")[0]
    missed = rows(sample, "honest0")[0]
    heads = Heads.load(parts[HEADS])
    towards = blend(missed.pick(heads.layers))[0]
    enrolled = Head("trick", "enrolled", 1, towards, -0.9 * towards @ towards, LEVELS * 1e-4)
    taught = parts | {HEADS: heads.with_heads([*heads.heads, enrolled]).pack()}
    guards = PromptGuards(GuardSettings(), taught)
    assert (await outcomes(guards, PROMPT, missed))["enrolled"] == "blocked"
    assert (await outcomes(guards, PROMPT, mistaken))["probe"] == "blocked"

    lenient = {"probe": {"threshold": 99}, "mtk": {"enabled": False}}
    async with judging(guards=lenient, cascade=True) as (_, settings, models):
        found = await outcomes(
            PromptGuards(settings, taught, models), Conversation.of(MARK), mistaken
        )
        assert found["judge"] == "blocked"


def test_one_layer_is_enough(sample):
    last = States((1,), sample.states.bits[:, -1:])
    guards = PromptGuards(GuardSettings(), synthetic.fit(replace(sample, states=last)))
    assert (guards.layers, guards.off) == ((1,), {})
