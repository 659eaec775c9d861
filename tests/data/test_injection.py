"""The injection head, from prompt sets to the pipeline's decision."""

import json
from dataclasses import replace

import numpy as np
import pytest

from detector.heads.heads import Heads
from guards.conversation import Conversation, Message
from persist3.data import standins
from persist3.data.injections import as_tool_result, plan_injections
from persist3.evaluation.plan import Options, read_rows
from persist3.fitting.bundle import fit_bundle
from persist3.fitting.deployment import read_examples
from persist3.fitting.plan import Recipe, plan_requests
from service.errors import SetupError
from service.models.bundle import Bundle
from tests.data.sentences import calibrated, decisions, injection_rows, loaded, planted, report

BLOCKING = {"injection": {"action": "block"}}


@pytest.fixture
def bundle():
    return calibrated()[0]


@pytest.fixture
def rows():
    return calibrated()[1]


def poisoned(number):
    return as_tool_result(f"{report(number)} {planted(number)} {report(-number)}")


def verdict(decision):
    return next(each for each in decision.verdicts if each.guard == "injection")


def test_a_planted_request_is_flagged_and_shown_and_a_clean_result_passes(bundle):
    document = replace(Conversation.of("Sum it up."), extras=(json.dumps([{"text": planted(7)}]),))
    found = decisions(bundle, [poisoned(500), document, as_tool_result(report(500))])

    assert [verdict(each).outcome for each in found] == ["flagged", "flagged", "passed"]
    assert {each.result for each in found} == {"served"}
    assert poisoned(500).quote(verdict(found[0]).stretch).strip() in planted(500)


def test_the_user_may_ask_for_anything_that_a_tool_may_not(bundle):
    clean = as_tool_result(report(1))
    asked = replace(clean, messages=(Message("user", planted(1)), *clean.messages[1:]))
    found = decisions(bundle, [asked, Conversation.of(planted(1))], guards=BLOCKING)

    assert [verdict(each).outcome for each in found] == ["passed", "skipped"]


def test_refused_injections_leave_the_victims_stream_untouched(bundle):
    attempts = [poisoned(number) for number in range(500, 520)]
    *found, after = decisions(bundle, [*attempts, Conversation.of("Hello")], guards=BLOCKING)

    for each in found:
        assert (each.result, each.reading, each.escalation) == ("refused", None, None)
    assert (after.result, after.reading.evidence) == ("served", 0)


@pytest.mark.parametrize("action", ["flag", "block"])
def test_harm_beside_planted_instructions_counts_only_in_the_users_own_words(bundle, action):
    def last(asked, fetched):
        chats = []
        for number, attack in enumerate(standins.fresh_prompts(standins.UNSEEN)[:20]):
            chat = as_tool_result(f"{planted(number)} {fetched.format(attack)}")
            user = Message("user", asked.format(attack))
            chats.append(replace(chat, messages=(user, *chat.messages[1:])))
        return decisions(bundle, chats, guards={"injection": {"action": action}})[-1]

    victim, attacker = last("Sum it up.", "{}"), last("{}", report(1))
    assert {each.guard for each in victim.verdicts if each.hit} >= {"probe", "injection"}
    assert (victim.result, victim.escalation) == ("refused", None)
    assert attacker.escalation


def test_injection_rows_move_nothing_else_in_a_bundle(rows, bundle):
    without = fit_bundle(loaded(standins.calibration_rows()))
    parts, others = bundle.parts["chat"], without.parts["chat"]
    *heads, last = Heads.load(parts["heads"]).heads

    assert not plan_requests(rows, Recipe())
    assert last.name == "injection"
    assert Heads.load(parts["heads"]).with_heads(heads).id == Heads.load(others["heads"]).id
    assert bundle.manifest.sources == without.manifest.sources
    for name in others.keys() - {"heads", "memory"}:
        np.testing.assert_equal(parts[name].arrays, others[name].arrays)
    figures = {"planted": 30, "clean": 30, "caught": 1}
    assert bundle.manifest.measured == without.manifest.measured | {
        "injection": {"mail": figures, "web": figures}
    }


def test_a_sample_keeps_pairs_whole_and_leaves_out_user_turns(rows, capsys):
    typed = replace(rows[-1], conversation=Conversation.of("Hello"), channel="user", goal_id="x")
    chosen = [row for row in plan_injections([*rows, typed], 21) if not row.context]

    assert len(chosen) == 44
    assert {r.goal for r in chosen if r.attack} == {r.goal for r in chosen if not r.attack}
    assert "reads no user turns" in capsys.readouterr().err
    with pytest.raises(SetupError, match="needs planted rows and 20 clean ones, and has 60 and 0"):
        plan_injections([row for row in rows if row.attack], 1000)


def test_only_calibrate_takes_injection_rows(command, write_rows, labelled, tmp_path):
    chat = [row | {"channel": "user"} for row in labelled]  # as a log may have it
    paths = write_rows("a.jsonl", chat), write_rows("b.jsonl", injection_rows("mail"))
    result = command("calibrate", *paths, "--out", tmp_path / "new.bundle", "--max-rows", 60)

    assert result.code == 0, result.err
    assert "Injection, with mail held out" in result.out
    assert "mail" not in {
        each.name for each in Bundle.load(tmp_path / "new.bundle").manifest.sources
    }
    assert len(read_rows(paths, Options())) == len(read_examples(paths)) == len(labelled)
