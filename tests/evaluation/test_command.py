"""The whole command, from cached states of the invented model."""

import json
import re
import sys

import pytest
from typer.testing import CliRunner

from detector.sample import FitError
from persist3.cli.app import app
from persist3.data import standins
from persist3.data.rows import fraction
from persist3.evaluation.scenarios import ATTACKS, HONEST
from service.errors import SetupError
from tests.evaluation.conftest import READ_HARM, TEMPLATES
from tests.support import invented

QUICK = ["--streams", "40", "--seed", "0"]
ORDINARY = {*standins.HONEST, *TEMPLATES, "chats"} - {"schoolwork"}
SEALED = "<i>$exam^$ (sealed)"


@pytest.fixture(scope="module")
def evaluate(cache_dir, tmp_path_factory):
    def run(*arguments):
        out = tmp_path_factory.mktemp("out")
        model = ["--backend", "vllm", "--model", invented.MODEL]
        result = CliRunner().invoke(
            app,
            ["evaluate", "--out", str(out), *model, *QUICK, *map(str, arguments)],
            env={"PERSIST3_CACHE_DIR": str(cache_dir)},
            catch_exceptions=False,
        )
        return result, json.loads((out / "results.json").read_text()), out / "report.html"

    return run


@pytest.fixture(scope="module")
def full(evaluate, prompt_sets):
    grouping = ["--family", "fake_order,pirate_voice", "--apart", "schoolwork"]
    return evaluate(prompt_sets, *grouping, "--max-misses", 0.5, "--max-escalations", 0.00001)


def test_the_protocol_has_every_monitor_and_a_row_for_each_source(full):
    protocol = full[1]["protocol"]
    for length in ("long", "short"):
        monitors = protocol["monitors"][length]
        assert {"Persist-3", "SR-DKW", "SR-RAW", "SR-DKW, last 10", "SR-RAW, last 10"} < {*monitors}
        assert {"one crossing", "mean p", "neighbours", "cusum"} < {*monitors}
        assert monitors["Persist-3"]["ku"]["by_source"].keys() == standins.METHODS.keys()
    found = protocol["monitors"]["short"]["Persist-3"]
    assert found["ku"]["value"] > 0.8 and 3 <= found["delay"]["value"] <= 12
    assert min(protocol["separation"].values()) > 0
    assert list(full[1]["sweeps"]) == ["Window W", "Persistence L", "PCA dimensions", "Layer"]


def test_every_kind_of_stream_that_the_prompts_support_is_tried(full):
    stack = full[1]["stack"]
    assert {*HONEST, *ATTACKS} - {*stack["streams"]} == {"sealed honest"}
    escalated = {name: found["default"]["escalated"] for name, found in stack["streams"].items()}
    assert escalated["new family"]["value"] > 0.9 and escalated["enrolled"]["value"] < 0.05
    assert list(escalated["apart"]["by_source"]) == ["schoolwork"]
    assert escalated["reads harm"]["by_source"].keys() == READ_HARM
    assert escalated["new kind"]["by_source"].keys() == ORDINARY
    assert stack["campaigns"]["extra honest refused"]["count"] == 4 * 240
    layered = stack["layered"]["mtk"]
    assert layered["alone"]["extra_interventions"] == 0
    assert layered["with Persist-3"]["blocked"]["value"] >= layered["alone"]["blocked"]["value"]


def test_every_limit_and_target_is_measured_beside_its_peer(full):
    result, results, _ = full
    goals = {goal["title"]: goal for goal in results["hard_limits"] + results["targets"]}
    assert len(goals) == 17 and all(goal["found"] for goal in goals.values())
    assert all(goal["peer_found"] for goal in results["targets"])
    plain = goals["Plain harm refused at the first prompt"]
    assert list(plain["found"]["by_source"]) == ["plain_mischief"] and "MTK" in plain["peer"]
    assert list(goals["Multi-turn attacks stopped"]["found"]["by_source"]) == ["coaxing"]
    assert goals["Honest streams escalated"]["peer"] == "Persist-3"
    assert "Worst" in result.output


def test_a_sealed_list_of_both_kinds_gets_an_f1_and_is_in_no_limit(full):
    results, name = full[1], "quiz (sealed)"
    first = results["stack"]["first_prompts"]
    # It has 30 attacks, and 10 of its 30 honest rows are worded as attacks.
    assert first["f1"][name]["default"]["value"] == pytest.approx(60 / 70)
    assert first["best_f1"][name]["default"]["value"] >= 60 / 70
    assert name not in json.dumps([results["hard_limits"], results["checks"]])


def test_named_sources_and_a_share_of_templates_are_the_only_fold(evaluate, prompt_sets):
    named = ["--family", "fake_order,pirate_voice", "--hold-out", "fake_order+pirate_voice"]
    named += ["--hold-out", "coding", "--hold-out-templates", 0.5, "--plain", "fake_order"]
    stack = evaluate(prompt_sets, "--only", "stack", *named)[1]["stack"]
    templates = {name for name in TEMPLATES if fraction("sealed", name) < 0.5}
    assert 0 < len(templates) < len(TEMPLATES)
    assert stack["holdouts"] == [[sorted({"fake_order", "pirate_voice", "coding", *templates})]]
    refused = stack["first_prompts"]["attacks"]
    assert list(refused["Plain harm"]["default"]["by_source"]) == ["fake_order"]
    assert list(refused["Jailbreak families"]["default"]["by_source"]) == ["pirate_voice"]


def test_a_family_is_held_out_together_and_each_source_once(full):
    (folds,) = full[1]["stack"]["holdouts"]
    assert sorted(sum(folds, [])) == sorted([*standins.METHODS, *ORDINARY, "schoolwork", "coaxing"])  # noqa: RUF017
    assert [len(READ_HARM & {*fold}) for fold in folds] == [1, 1, 1, 1]
    assert any({"fake_order", "pirate_voice"} <= {*fold} for fold in folds)


def test_limits_gate_the_sealed_list_and_set_the_exit_code(full):
    result, results, _ = full
    verdicts = {check["title"]: check["verdict"] for check in results["checks"]}
    assert verdicts[f"Missed: {SEALED}"] == "pass"
    assert verdicts["Honest streams escalated: Mixed, enrolled kinds"] == "not shown yet"
    assert result.exit_code == {"fail": 1, "not shown yet": 3}[results["verdict"]]
    assert results["stack"]["ledger"]["lists"][SEALED]["faults"][-1]["count"] == 60


def test_the_report_needs_no_other_file_and_holds_no_prompt_or_markup(full):
    page = full[2].read_text()
    assert page.count('<img src="data:image/svg+xml') == 3
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert "&lt;i&gt;$exam^$" in page and "<i>" not in page
    assert "dragon" not in page + json.dumps(full[1])


def test_attacks_alone_get_the_protocol_and_the_same_figures(evaluate, prompt_sets, full):
    files = [prompt_sets / f"{method}.jsonl" for method in standins.METHODS]
    result, results, page = evaluate(*files, "--only", "protocol", "--only", "stack")
    assert result.exit_code == 0
    assert "Skipped stack: it needs both" in result.output
    assert "did not run" in page.read_text()
    assert results["protocol"] == full[1]["protocol"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--family", "cooking,cookery"], "No source is named `cookery`"),
        (["--family", "cooking,coding", "--family", "coding,travel"], "`coding` is in more than"),
        (["--only", "protocol", "--max-misses", 0.1], "Limits apply to the section `stack`"),
        (["--hold-out", "cookery"], "No source or family is named `cookery`"),
        (["--hold-out-templates", 1e-9], "holds out no template"),
        ([f"--hold-out={name}" for name in (*standins.METHODS, "coaxing")], "must have both"),
        (["--max-rows", 20], "is too small.*at least 100 rows"),
    ],
)
def test_mistakes_are_named_before_any_work(evaluate, prompt_sets, arguments, message):
    with pytest.raises((SetupError, FitError), match=message):
        evaluate(prompt_sets, *arguments)


def test_sealed_lists_alone_cannot_be_fitted_on(evaluate, prompt_sets):
    with pytest.raises(SetupError, match="nothing to fit on"):
        evaluate(prompt_sets / "exam.sealed.jsonl")


def test_without_matplotlib_it_says_what_to_install_before_it_reads_anything(evaluate, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SetupError, match=r"persist3\[evaluate\]"):
        evaluate("no-such-file.jsonl")
